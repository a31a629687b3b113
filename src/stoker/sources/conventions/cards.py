"""The configs and splits that the README of a Hugging Face dataset declares, as `load_dataset` reads them."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any

from stoker.core.doubts import Doubt
from stoker.core.errors import ConfigError, DataError, describe, printable, quoted
from stoker.sources.file_sets import shard_doubts
from stoker.sources.suffixes import IMAGE_SUFFIXES
from stoker.sources.tables.huggingface import SPLITS, STATE
from stoker.storage import File, Listing, Paths, StorageOptions, is_remote, list_files, open_file
from stoker.storage.addresses import address_of, is_http, is_hub
from stoker.storage.patterns import Glob, is_glob

#: The Hub refuses a larger header.
_MOST_HEADER_BYTES = 4 << 20
_HEADER = re.compile(rb"(?:\xef\xbb\xbf)?\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_SHARD = re.compile(r"data/(\w+(?:\.\w+)*)-\d{5}-of-\d{5}[^/]*\.[^/]*")
_SPLIT_WORDS = {
    "train": "train|training",
    "validation": "validation|valid|dev|val",
    "test": "test|testing|eval|evaluation",
}
_NOT_DATA = re.compile(r"(^|/)(config|dataset_infos?)\.json$|\.(py|md)$")
#: The settings of a config that a reader of ours has too, and their names here.
_READER_OPTIONS = {"sep": "delimiter", "delimiter": "delimiter", "field": "field", "column_names": "names"}


@dataclass(frozen=True)
class ChosenSplit:
    """What to read in the place of a folder."""

    path: Paths
    options: Mapping[str, Any] = field(default_factory=dict)
    doubts: tuple[Doubt, ...] = ()
    holds_images: bool = False

    def with_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the README's options, overridden by the user's. `name` and `split` have done their work."""
        own = {option: value for option, value in given.items() if option not in ("name", "split")}
        return {**self.options, **own}


@dataclass(frozen=True)
class _Config:
    is_default: bool
    folder: str
    #: The patterns of each split's files. Without any, the files' names tell the splits.
    patterns: Mapping[str, Sequence[str]]
    options: Mapping[str, Any]


def chosen_by_card(
    asker: str, path: Paths, name: str | None, split: str | None, options: StorageOptions
) -> ChosenSplit | None:
    """Returns None if `path` is no folder whose README declares configs."""
    card = _card_in(path, options)
    if not card or not (configs := _configs(card)):
        return None
    listing = list_files(path, options, lambda one: not _NOT_DATA.search(one))
    names = listing.names()
    if STATE in names or SPLITS in names:
        # `save_to_disk` wrote it, and its own lists of files hold.
        return None
    config = _chosen_config(asker, configs, name, split)
    splits = _splits(config, names) if config else {}
    if name is None and split is None and not any(splits.values()):
        assumed = f"it declares the configs {quoted(configs)}, and all files in the folder are read as one."
        remedy = "Choose a config with name=; if all files are meant, pass a glob."
        return ChosenSplit(path, doubts=(Doubt(card.location, assumed, remedy),))
    if split is not None and split not in splits:
        raise ConfigError(f"{asker}: there is no split {quoted([split])}. Pass one of {quoted(splits)}.")
    present = [key for key, files in splits.items() if files and split in (key, None)]
    if not config or not present:
        raise DataError(f"{asker}: the folder has none of the files that README.md names. Download them.")
    chosen = splits[present[0]] if len(present) == 1 else sorted({at for k in present for at in splits[k]})
    files = (
        _path_of(address_of(path), listing, chosen)
        if len(present) == 1
        else list(map(listing.address, chosen))
    )
    # The reader looks for missing shards itself, unless it is given a list.
    doubts = shard_doubts(asker, [names[at] for at in chosen]) if isinstance(files, list) else ()
    if len(present) > 1:
        assumed = f"it declares the splits {quoted(present)}, which are read as one dataset."
        doubts += (Doubt(card.location, assumed, "Choose one with split=; if all are meant, pass a glob."),)
    images = sum(names[at].lower().endswith(IMAGE_SUFFIXES) for at in chosen)
    return ChosenSplit(files, config.options, doubts, holds_images=2 * images >= len(chosen))


def without_card(asker: str, path: Paths, name: str | None, split: str | None) -> ChosenSplit:
    if name is not None or split is not None:
        raise ConfigError(
            f"{asker}: name= and split= need a folder whose README.md declares configs, as those of Hugging "
            'Face do. Choose files with a glob such as "data/train-*".'
        )
    return ChosenSplit(path)


def _chosen_config(
    asker: str, configs: Mapping[str, _Config], name: str | None, split: str | None
) -> _Config | None:
    if name is not None:
        if name not in configs:
            raise ConfigError(f"{asker}: there is no config {quoted([name])}. Pass one of {quoted(configs)}.")
        return configs[name]
    default = next((one for one in configs.values() if one.is_default or len(configs) == 1), None)
    if not default and split is not None:
        raise ConfigError(f"{asker}: there are several configs. Choose one of {quoted(configs)} with name=.")
    return default


def _path_of(root: str, listing: Listing, chosen: list[int]) -> Paths:
    """Returns the files' folder if they are all that it holds, since a folder of images has classes."""
    names = listing.names()
    folder = posixpath.commonpath([posixpath.dirname(names[at]) for at in chosen])
    inside = [at for at, one in enumerate(names) if not folder or one.startswith(f"{folder}/")]
    return posixpath.join(root, folder) if chosen == inside else list(map(listing.address, chosen))


def _card_in(path: Paths, options: StorageOptions) -> File | None:
    if not isinstance(path, str | os.PathLike):
        return None
    address = address_of(path)
    readme = posixpath.join(address, "README.md")
    if not is_remote(address):
        return open_file(readme, options) if os.path.isfile(readme) else None
    # Each look in a store is a request, so only what is named like a folder gets one.
    is_named_as_file = bool(posixpath.splitext(address)[1]) and not (
        is_hub(address) and address.count("/") == 4
    )
    if is_http(address) or is_glob(address) or "{" in address or is_named_as_file:
        return None
    try:
        return open_file(readme, options)
    except (FileNotFoundError, PermissionError):
        return None


def _configs(card: File) -> dict[str, _Config]:
    header = _HEADER.match(card.read(0, _MOST_HEADER_BYTES))
    if not header or not re.search(rb"^configs:", header[1], re.MULTILINE):
        return {}
    import yaml

    try:
        entries = yaml.load(header[1], getattr(yaml, "CSafeLoader", yaml.SafeLoader))["configs"] or []
        # Old cards list only the names of the configs that a script made.
        return {str(one["config_name"]): _config(one) for one in entries if isinstance(one, dict)}
    except (yaml.YAMLError, LookupError, TypeError, RecursionError) as error:
        raise DataError(
            f"{card.location}: its configs cannot be read ({printable(describe(error))}). Mend them, or "
            "choose the files with a glob."
        ) from None


def _config(entry: Mapping[str, Any]) -> _Config:
    patterns: dict[str, list[str]] = {}
    for one in _as_list(entry.get("data_files") or []):
        split, paths = (str(one["split"]), one["path"]) if isinstance(one, dict) else ("train", one)
        patterns.setdefault(split, []).extend(map(os.fspath, _as_list(paths)))
    return _Config(
        is_default=entry["config_name"] == "default" or bool(entry.get("default")),
        folder=str(entry.get("data_dir") or ""),
        patterns=patterns,
        options={ours: entry[theirs] for theirs, ours in _READER_OPTIONS.items() if theirs in entry},
    )


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _splits(config: _Config, names: Sequence[str]) -> dict[str, list[int]]:
    """Returns the numbers of each split's files, in the order in which `load_dataset` reads them."""
    if config.patterns:
        return {
            split: [at for one in patterns for at in _matches(posixpath.join(config.folder, one), names)]
            for split, patterns in config.patterns.items()
        }
    inside = _matches(posixpath.join(config.folder, "**"), names)
    paths = {at: posixpath.relpath(names[at], config.folder or ".") for at in inside}
    shards: dict[str, list[int]] = {}
    for at, one in paths.items():
        if match := _SHARD.fullmatch(one):
            shards.setdefault(match[1], []).append(at)
    by_folder = _by_word({at: posixpath.dirname(one) + "/" for at, one in paths.items()})
    by_name = _by_word({at: posixpath.basename(one) for at, one in paths.items()})
    return shards or by_folder or by_name or {"train": inside}


def _by_word(texts: Mapping[int, str]) -> dict[str, list[int]]:
    found = {
        split: [at for at, text in texts.items() if re.search(rf"(^|[-._ /\d])({words})[-._ /\d]", text)]
        for split, words in _SPLIT_WORDS.items()
    }
    return {split: files for split, files in found.items() if files}


def _matches(pattern: str, names: Sequence[str]) -> list[int]:
    parts = posixpath.normpath(pattern).split("/")
    glob = Glob(parts)
    # Our own globs take all that is in a folder which matches. These do not, so the last part must fit too.
    return [
        at
        for at, name in enumerate(names)
        if fnmatchcase(posixpath.basename(name), parts[-1])
        and glob.done(reduce(glob.step, name.split("/"), glob.start))
    ]
