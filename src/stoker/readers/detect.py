"""`read`: tells a format from names and first bytes."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from stoker.core.errors import ConfigError, DataError, is_outage, quoted
from stoker.dataset import Dataset, with_doubts
from stoker.readers.folders import files_or_recordings
from stoker.readers.text_kinds import text_format
from stoker.sources import array_folders, suffixes
from stoker.sources.contents import Contents, codec_of
from stoker.sources.conventions.cards import ChosenSplit, chosen_by_card
from stoker.sources.suffixes import COMPRESSED, IMAGE_SUFFIXES
from stoker.sources.tokens.headers import LLMC_START
from stoker.sources.tokens.opening import holds_tokens
from stoker.storage import File, Listing, Paths, StorageOptions, call_name, list_files
from stoker.storage.addresses import address_of
from stoker.storage.options import at_one_commit


@dataclass(frozen=True)
class FileFormat:
    #: Its reader is `read_<name>` in `stoker.readers.<module>`.
    name: str
    module: str
    #: Regular expressions for its extensions, and for the start of a file once it is decompressed.
    extensions: str
    start: bytes = b"(?!)"
    #: Whether such a file is the data, whatever lies beside it. A CSV may be only a list of labels.
    container: bool = False


_IMAGE_START = (
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|II\*\0|MM\0\*|BM....\0\0\0\0|....ftypavi[fs]|....jP  "
)
FORMATS = (
    FileFormat("parquet", "tables", suffixes.PARQUET, b"PAR1\x15", container=True),
    FileFormat("arrow", "tables", suffixes.ARROW, rb"ARROW1\0|\xff{4}...\0", container=True),
    FileFormat("lance", "tables", "lance", container=True),
    FileFormat("zarr", "custom", "zarr", container=True),
    FileFormat("hdf5", "custom", suffixes.HDF5, rb"\x89HDF\r\n"),
    FileFormat("tar", "shards", suffixes.TAR, rb".{257}ustar[\0 ]", container=True),
    FileFormat("tfrecord", "shards", suffixes.TFRECORD, container=True),
    FileFormat("recordio", "shards", suffixes.RECORDIO, b"\x0a\x23\xd7\xce", container=True),
    FileFormat("numpy", "tables", "np[yz]", rb"\x93NUMPY|PK\x03\x04.{26}[^\0]{1,255}\.npy"),
    FileFormat("tokens", "tokens", "(?!)", LLMC_START),
    FileFormat("csv", "text", suffixes.CSV),
    FileFormat("jsonl", "text", suffixes.JSONL),
    # Other formats go by these two extensions too, so it takes a look at the text to tell them.
    FileFormat("json", "text", "(?!)"),
    FileFormat("text", "text", "(?!)"),
    FileFormat("images", "folders", "|".join(suffix[1:] for suffix in IMAGE_SUFFIXES), _IMAGE_START),
    # These two are told among the files that no other format claims.
    FileFormat("audio", "folders", "(?!)"),
    FileFormat("videos", "folders", "(?!)"),
    FileFormat("files", "folders", "(?!)"),
)
_BY_NAME = {one.name: one for one in FORMATS}
_KNOWN = "|".join(f"(?P<{one.name}>{one.extensions})" for one in FORMATS)
_EXTENSION = re.compile(rf"\.(?:{_KNOWN}|(?P<notes>txt|json)){COMPRESSED}")
_TEXT = re.compile(rf"((^|/)[^./]*|\.(json|{suffixes.TEXT}|{suffixes.OTHER_TEXT})){COMPRESSED}")
_INDEX = re.compile(r"\.(idx|index|lst|md5|sha\d+|ya?ml|md|py|ipynb|log|lock)$|(^|/)stoker\.json$")
_SIDECAR = re.compile(
    r"(^|/)(meta(data)?|labels?|annotations?|index|classes|captions?|manifest|stats)\.[^/]*$"
)
_LANCE = re.compile(r"(^|/)_versions/[^/]*\.manifest$")
#: So many images settle the matter, and a folder of millions is not listed twice.
_PLENTY = 2000
#: Fewer images than this beside shards are a dataset card's figures.
_FIGURES = 16


@at_one_commit()
def read(path: Paths, **options: Any) -> Dataset:
    """Tells the format from the files' names and first bytes, and calls its reader with `options`.

    Where a folder holds two formats that could each be the data, it is refused: use a glob or a reader. In a
    copy of a dataset from Hugging Face's Hub, `name` and `split` choose among those that its README declares.
    """
    if choice := declared_by_readme(path, options):
        path, options = choice.path, choice.with_options(options)
    kind, chosen = detect(path, **options)
    found = _BY_NAME[kind]
    reader = getattr(importlib.import_module(f"stoker.readers.{found.module}"), f"read_{found.name}")
    known = list(inspect.signature(reader).parameters)[1:]
    if unknown := [option for option in options if option not in known]:
        raise ConfigError(
            f"{call_name('read', path)}: this is data for read_{found.name}, which has no option "
            f"{quoted(unknown)}. Its options are {quoted(known)}."
        )
    is_recordings = kind in ("audio", "videos")
    dataset = files_or_recordings(kind, chosen, options) if is_recordings else reader(chosen, **options)
    return with_doubts(dataset, choice.doubts) if choice else dataset


def storage_among(options: Mapping[str, Any]) -> StorageOptions:
    """Picks the options for remote data out of all that a reader was given."""
    return StorageOptions(options.get("storage_options"), options.get("cache_dir"), options.get("cache_size"))


def declared_by_readme(path: Paths, options: Mapping[str, Any]) -> ChosenSplit | None:
    """In a copy of a dataset from Hugging Face's Hub, returns the files and options of a config's split."""
    name, split = options.get("name"), options.get("split")
    storage = storage_among(options)
    choice = chosen_by_card(call_name("read", path), path, name, split, storage)
    # A folder of images has classes and labels of its own, which a list of its files would lose.
    return None if choice and choice.holds_images and name is None and split is None else choice


def detect(path: Paths, **options: Any) -> tuple[str, Paths]:
    """The name of the reader that `read` calls, without its `read_`, and the path that it gives that reader.

    For a folder of files under a suffix that their reader would pass over, the path is a glob for them.

    A single file is told by its first bytes, also inside compression, and then by its extension. In a folder,
    indexes and tables of labels count only if nothing else is there. Binary tables and shards win over text
    files and a few images, and other files win over tables that they outnumber.
    """
    if isinstance(path, str | os.PathLike) and (found := array_folders.format_by_path(path)):
        return found, path
    storage = storage_among(options)
    images = 0

    def keep(name: str) -> bool:
        nonlocal images
        images += name.lower().endswith(IMAGE_SUFFIXES)
        if images > _PLENTY:
            raise _PlentyOfImages
        return True

    with contextlib.suppress(_PlentyOfImages):
        listing = list_files(path, storage, keep)
        try:
            kind = _format_of_listing(call_name("read", path), listing, options)
            is_whole = _BY_NAME[kind].module == "folders" or kind in ("lance", "zarr", "tokens")
            return kind, path if is_whole else _with_suffix(path, listing)
        finally:
            listing.release()
    return "images", path


def _with_suffix(path: Paths, listing: Listing) -> Paths:
    names = [name for name in listing.names() if not _INDEX.search(name.lower())]
    if not names or any(_EXTENSION.search(name) or _TEXT.search(name) for name in map(str.lower, names)):
        return path
    if not isinstance(path, str | os.PathLike) or address_of(path).rstrip("/") + "/" != listing.prefix:
        return path
    suffix = Counter(os.path.splitext(name)[1] for name in names).most_common(1)[0][0]
    return f"{os.fspath(path).rstrip('/')}/**/*{suffix}"


class _PlentyOfImages(Exception):
    pass


def _format_of_listing(asker: str, listing: Listing, options: Mapping[str, Any]) -> str:
    names = [name.lower() for name in listing.names()]
    if not names:
        raise ConfigError(f"{asker}: there are no files there, apart from hidden ones, READMEs and licences.")
    kinds: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        match = _EXTENSION.search(name)
        kind = "lance" if "_versions/" in name and _LANCE.search(name) else match and match.lastgroup
        kinds.setdefault("indexes" if _INDEX.search(name) else kind or "files", []).append(index)
    if "lance" in kinds:
        return "lance"
    if array_folders.is_zarr(listing):
        return "zarr"
    if holds_tokens(listing, options):
        return "tokens"
    if len(kinds) > 1:
        kinds.pop("indexes", None)
    kind = _main_kind(asker, kinds, names)
    if kind == "images" and len(names) > 1:
        return kind
    if kind == "files" and (found := _recordings([names[index] for index in kinds[kind]], options)):
        return found

    files = (listing.file(index) for index in kinds[kind][:8])
    file = next((file for file in files if file.size), None) or listing.file(kinds[kind][0])
    head = _head(file)
    if found := format_of_bytes(head):
        # Only an extension makes a file an image to `read_images`, unless the user names the file.
        return "files" if found == "images" and len(names) > 1 else found
    if kind in _BY_NAME and kind != "files":
        return kind
    text = head.replace(b"\0", b"") if head.startswith((b"\xff\xfe", b"\xfe\xff")) else head
    # Texts in class folders are rows, as in the IMDB reviews.
    documents = len({names[index].rpartition("/")[0] for index in kinds[kind]}) > 1
    is_text = bool(_TEXT.search(file.name.lower()))
    if b"\0" not in text and not documents:
        found = text_format(file.name, text, options, alone=is_text and len(kinds[kind]) == 1)
        if found and (is_text or len(names) == 1):
            return found
    if len(names) > 1:
        return "files"
    advice = "read_files reads any file as bytes" + ", and read_text reads its lines" * (b"\0" not in text)
    if names[0].endswith((".xlsx", ".xlsm", ".xls", ".ods")):
        advice = "Save the sheet as CSV"
    elif names[0].endswith((".pt", ".pth", ".pkl", ".pickle")):
        advice = "Stoker never unpickles data: load it yourself, and use from_table"
    elif names[0].endswith(".bin"):
        advice += ". If it holds tokens, pass length= and dtype="
    elif head.startswith(b"PK\x03\x04"):
        advice = "If it is a ZIP archive of data, give it the suffix .zip"
    raise ConfigError(
        f"{asker}: {quoted([file.name])} is in none of the formats {quoted(list(_BY_NAME)[:-1])}. {advice}."
    )


def _recordings(names: Sequence[str], options: Mapping[str, Any]) -> str | None:
    """Returns "audio" or "videos" for files of one of those kinds, each with a few annotations at most."""
    by_kind = {"audio": suffixes.AUDIO_SUFFIXES, "videos": suffixes.VIDEO_SUFFIXES}
    counts = {kind: sum(name.endswith(own) for name in names) for kind, own in by_kind.items()}
    most = max(counts, key=counts.__getitem__)
    is_clear = counts[most] == sum(counts.values()) and 4 * counts[most] >= len(names)
    # Only `read_files` has the column "bytes".
    return most if is_clear and "bytes" not in (options.get("columns") or ()) else None


def _main_kind(asker: str, kinds: dict[str, list[int]], names: Sequence[str]) -> str:
    """Which of the kinds of file in a folder is the data."""

    def stems(kind: str) -> set[str]:
        return {names[index].partition(".")[0] for index in kinds[kind]}

    tables = [kind for kind in kinds if kind in _BY_NAME and _BY_NAME[kind].module != "folders"]
    sidecars = [kind for kind in tables if all(_SIDECAR.search(names[index]) for index in kinds[kind])]
    tables = [kind for kind in tables if kind not in sidecars]
    containers = [kind for kind in tables if _BY_NAME[kind].container]
    # img2dataset writes a Parquet file of captions beside each shard.
    if {"tar", "parquet"} <= set(containers) and stems("parquet") <= stems("tar"):
        containers.remove("parquet")
    tables = containers or tables

    beaten = max(sum(len(kinds[kind]) for kind in tables), _FIGURES if containers else 0)
    images, others = len(kinds.get("images", ())), len(kinds.get("files", ()))
    # Each image may have its own annotations, in files of several kinds.
    if images and 4 * images >= others and (images > beaten or images == beaten > 1):
        return "images"
    if others > (4 * beaten if tables else len(sidecars)):
        return "files"
    tables = tables or sidecars
    if len(tables) > 1:
        examples = [names[kinds[kind][0]] for kind in tables]
        raise ConfigError(
            f"{asker}: the folder holds several formats, such as {quoted(examples)}. Choose with a glob, or "
            f"call {' or '.join(f'read_{kind}' for kind in tables)}."
        )
    return tables[0] if tables else max(kinds, key=lambda kind: len(kinds[kind]))


def _head(file: File) -> bytes:
    head = file.read(0, 4096)
    if not (codec := codec_of(head)):
        return head
    chunks, head = Contents(file, codec).decompressed(), b""
    try:
        while len(head) < 4096 and (chunk := next(chunks, b"")):
            head += chunk
    except DataError as error:
        # Where the name tells the format, its reader deals with the damage, and a stream can skip it.
        if is_outage(error) or not _EXTENSION.search(file.name.lower()):
            raise
    return head[:4096]


def format_of_bytes(head: bytes) -> str | None:
    from stoker.sources.shards.tfrecord import starts_a_record

    found: Iterable[str] = (one.name for one in FORMATS if re.match(one.start, head, re.DOTALL))
    return "tfrecord" if starts_a_record(head) else next(iter(found), None)
