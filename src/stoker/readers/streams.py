"""`stream` and `from_iterable`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from stoker.core.doubts import warn_of
from stoker.core.errors import ConfigError, quoted
from stoker.graph.chain import Leaf
from stoker.readers import shards, tables, text
from stoker.readers.detect import declared_by_readme, detect, storage_among
from stoker.sources.conventions.cards import without_card
from stoker.sources.file_sets import file_set_doubts
from stoker.sources.indexed import files_with
from stoker.sources.streamed.files import FileInputs
from stoker.sources.tables.arrow import arrow_files
from stoker.sources.tables.parquet import parquet_files
from stoker.storage import Paths, StorageOptions, call_name, list_files
from stoker.storage.options import at_one_commit
from stoker.streaming import Stream
from stoker.streams.iterables import IterableInputs
from stoker.streams.nodes import InputNode

#: A stream takes the options of its format's reader.
_READERS: dict[str, Callable[..., Any]] = {
    "jsonl": text.read_jsonl,
    "csv": text.read_csv,
    "text": text.read_text,
    "parquet": tables.read_parquet,
    "arrow": tables.read_arrow,
    "tar": shards.read_tar,
    "tfrecord": shards.read_tfrecord,
}


@at_one_commit()
def stream(path: Paths, **options: Any) -> Stream:
    """As `read`, but it only lists the files, and looks at the start of the first for columns and types.

    It reads JSON Lines, CSV, text, Parquet, Arrow, tar and TFRecord. Nothing is scanned or unpacked to disk.

    To read a JSON key that first occurs after that start, name it in both `columns` and `types`. Other keys,
    CSV columns and tar members that first occur later are left out. In a tar, the members of a sample must
    lie together, and links are not followed. Text must be UTF-8, UTF-16 or UTF-32 unless `encoding` is
    passed. A `.txt` file that `read` takes for a table or for JSON is read as one: for its lines, use
    `read_text(path).stream()`.
    """
    call = call_name("stream", path)
    if choice := declared_by_readme(path, options):
        path, options = choice.path, choice.with_options(options)
    storage = storage_among(options)
    kind, path = detect(path, **options)
    if kind == "files" and len(list_files(path, storage, text.TEXT_FILES[0])):
        kind = "text"
    if kind not in _READERS:
        raise ConfigError(
            f"{call}: this is data for read_{kind}, and only {quoted(_READERS)} can be streamed as they lie. "
            "Use stoker.read(...).stream()."
        )
    defaults = {name: one.default for name, one in inspect.signature(_READERS[kind]).parameters.items()}
    if unknown := [option for option in options if option not in defaults]:
        raise ConfigError(
            f"{call}: this is data for read_{kind}, which has no option {quoted(unknown)}. Its options are "
            f"{quoted(list(defaults)[1:])}."
        )
    inputs = _inputs(call, kind, path, storage, defaults | options)
    doubts = (*(choice.doubts if choice else ()), *file_set_doubts(call, path, inputs.files))
    warn_of((*doubts, *inputs.sample.doubts))
    return Stream(InputNode(inputs, Leaf(inputs.sample)))


def _inputs(
    call: str, kind: str, path: Paths, storage: StorageOptions, given: Mapping[str, Any]
) -> FileInputs:
    # Parsers take a while to import, and `import stoker` should not.
    from stoker.sources.streamed.shards import TarInputs, TfRecordInputs
    from stoker.sources.streamed.tables import TableInputs, open_arrow_file, open_parquet_file
    from stoker.sources.streamed.text import CsvInputs, JsonlInputs, PlainTextInputs
    from stoker.sources.text.encoding import check_encoding

    def files(*kinds: Callable[[str], bool]) -> Any:
        return files_with(path, storage, call, f".{kind}", *kinds)

    chosen, encoding = (given["columns"], given.get("types")), check_encoding(given.get("encoding"), call)
    match kind:
        case "jsonl":
            return JsonlInputs(call, files(*text.JSONL_FILES), *chosen, encoding)
        case "text":
            return PlainTextInputs(call, files(*text.TEXT_FILES), *chosen, encoding)
        case "csv":
            if given["keep_total_row"] is not None and not given["keep_total_row"]:
                raise ConfigError(f"{call}: a stream cannot leave out a total row. Use .filter() for it.")
            return CsvInputs(call, files(*text.CSV_FILES), text.csv_options(call, given))
        case "parquet":
            without_card(call, path, given["name"], given["split"])
            return TableInputs(call, parquet_files(call, path, storage), *chosen, open_parquet_file)
        case "arrow":
            return TableInputs(
                call, arrow_files(call, path, given["split"], storage), *chosen, open_arrow_file
            )
        case "tar":
            return TarInputs(call, files(shards.TAR_FILES), *chosen)
    return TfRecordInputs(call, files(shards.TFRECORD_FILES), *chosen)


def from_iterable(obj: Iterable[Any] | Callable[[], Iterable[Any]]) -> Stream:
    """Wraps a torch or Hugging Face `IterableDataset`, or a function that returns an iterator of rows.

    Each rank takes all that the object yields there, as in torch, except that Hugging Face's datasets are
    divided among the ranks. It resumes on the same world size only: by the object's own `state_dict` if it
    has one, and else by making its rows again up to that place.

    A resume is only as exact as that state. Hugging Face's `.shuffle()` leaves its buffer out, so a resume
    loses and repeats rows, with a warning. The loader's `shuffle=True` resumes exactly.
    """
    return Stream(InputNode(IterableInputs(obj), None))
