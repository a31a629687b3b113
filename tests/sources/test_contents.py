import bz2
import gzip
import lzma
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from stoker.core.errors import DataError
from stoker.readers.text import read_csv, read_jsonl
from stoker.sources import contents
from stoker.sources.text import lines
from stoker.storage import unpacked
from tests.sources.reading import rows_of, source_of

CODECS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}
ROWS = 3000
TEXT = ("n\n" + "".join(f"{n}\n" for n in range(ROWS))).encode()


@pytest.fixture(autouse=True)
def passes(monkeypatch):
    """Makes frames and blocks small, and counts how often a file is decompressed from its start."""
    for module in (contents, unpacked):
        monkeypatch.setattr(module, "FRAME", 256)
    monkeypatch.setattr(unpacked, "_unwritable", set())
    monkeypatch.setattr(lines, "BLOCK_BYTES", 700)
    calls, real = [], contents.Contents.decompressed
    monkeypatch.setattr(contents.Contents, "decompressed", lambda *args: calls.append(1) or real(*args))
    return calls


def numbers_read_backwards(source):
    def read(block):
        return source.read(block, np.arange(source.blocks[block]), ["n"]).columns["n"].to_pylist()

    with ThreadPoolExecutor(4) as pool:
        blocks = list(pool.map(read, reversed(range(len(source.blocks)))))
    return [n for block in reversed(blocks) for n in block]


@pytest.fixture
def zipped(tmp_path):
    path = tmp_path / "data.csv.gz"
    path.write_bytes(gzip.compress(TEXT))
    return path


@pytest.mark.parametrize("codec", CODECS)
def test_compressed_blocks_are_read_in_any_order_without_decompressing_again(tmp_path, passes, codec):
    # Two streams end to end, as parallel compressors write.
    (tmp_path / f"data.csv.{codec}").write_bytes(CODECS[codec](TEXT[:999]) + CODECS[codec](TEXT[999:]))
    source = source_of(read_csv, tmp_path)
    passes.clear()
    assert len(source.blocks) > 10
    assert numbers_read_backwards(source) == list(range(ROWS))
    assert not passes


def test_compression_changes_neither_blocks_nor_fingerprint(tmp_path, zipped):
    (tmp_path / "plain.csv").write_bytes(TEXT)
    assert source_of(read_csv, zipped).fingerprint == source_of(read_csv, tmp_path / "plain.csv").fingerprint


@pytest.mark.parametrize("codec", CODECS)
def test_a_stream_cut_short_is_refused(tmp_path, codec):
    path = tmp_path / f"data.jsonl.{codec}"
    whole = CODECS[codec](b"".join(b'{"n": %d}\n' % n for n in range(50)))
    path.write_bytes(whole)
    assert len(rows_of(read_jsonl, path)) == 50
    path.write_bytes(whole[:-3])
    with pytest.raises(DataError, match="cut short"):
        read_jsonl(path)


@pytest.mark.parametrize("harm", ["deleted", "cut", "flipped"])
def test_a_harmed_copy_is_made_again_once(zipped, cache_home, passes, harm):
    source = source_of(read_csv, zipped)
    (copy,) = (path for path in (cache_home / "unpacked").iterdir() if not path.suffix)
    data = copy.read_bytes()
    copy.unlink()
    if harm != "deleted":
        copy.write_bytes(data[:-100] if harm == "cut" else data[:500] + bytes([data[500] ^ 1]) + data[501:])
    passes.clear()
    assert numbers_read_backwards(source) == list(range(ROWS))
    assert len(passes) == 1


@pytest.mark.parametrize("scratch_too", [False, True])
def test_reading_goes_on_when_the_cache_cannot_be_written(
    zipped, cache_home, monkeypatch, passes, scratch_too
):
    (cache_home / "unpacked").write_text("in the way")
    if scratch_too:
        monkeypatch.setattr(unpacked, "_unwritable", {unpacked.Path(unpacked._scratch().name)})
    with pytest.warns(RuntimeWarning, match="STOKER_CACHE_DIR"):
        source = source_of(read_csv, zipped)
    passes.clear()
    assert numbers_read_backwards(source) == list(range(ROWS))
    assert scratch_too or len(passes) < len(source.blocks) / 2


def test_a_line_that_never_ends_is_refused_before_it_is_all_unpacked(tmp_path, monkeypatch, cache_home):
    monkeypatch.setattr(lines, "LONGEST_RECORD", 4096)
    path = tmp_path / "bomb.jsonl.gz"
    path.write_bytes(gzip.compress(b"x" * (1 << 20)) * 2000)
    with pytest.raises(DataError, match="line 1: the row is longer than the limit"):
        read_jsonl(path)
    assert not any(path.stat().st_size for path in (cache_home / "unpacked").iterdir())
