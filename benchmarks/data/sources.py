"""Real text with no document twice: the source files of the installed packages, as `.jsonl.zst`."""

from __future__ import annotations

import hashlib
import json
import random
import shutil
from pathlib import Path

from benchmarks.data.folder import made
from benchmarks.harness.workload import Settings, Unavailable

FILES = 16
#: Longer files are mostly generated tables.
_MOST_BYTES = 128 << 10


def _downloaded() -> Path:
    """Benchmarks reach only loopback, so the tokenizer must have been downloaded."""
    try:
        from huggingface_hub import try_to_load_from_cache
    except ModuleNotFoundError:
        raise Unavailable("huggingface_hub is not installed") from None
    if not isinstance(found := try_to_load_from_cache("openai-community/gpt2", "tokenizer.json"), str):
        raise Unavailable("GPT-2's tokenizer has not been downloaded. .ci/run shows how")
    return Path(found)


def gpt2(folder: Path):
    """Returns the tokenizer that lies beside the corpus."""
    from tokenizers import Tokenizer

    return Tokenizer.from_file(str(folder.parent / "tokenizer.json"))


def corpus(settings: Settings) -> tuple[Path, dict[str, int]]:
    """Returns the folder, and the numbers of its documents, bytes and tokens."""
    folder = made(settings, "corpus", _write, settings.rows(200_000_000, 4_000_000), _downloaded())
    return folder / "text", json.loads((folder / "counts.json").read_text())


def _write(folder: Path, size: int, tokenizer_file: Path) -> None:
    import pyarrow as pa

    shutil.copy(tokenizer_file, folder)
    (folder := folder / "text").mkdir()
    paths = sorted(Path(pa.__file__).parents[1].rglob("*.py"))
    random.Random(0).shuffle(paths)
    texts, seen, total = [], set(), 0
    for path in paths:
        if total >= size or not 0 < path.stat().st_size <= _MOST_BYTES:
            continue
        if (mark := hashlib.sha256(data := path.read_bytes()).digest()) not in seen:
            seen.add(mark)
            texts.append(data.decode(errors="replace"))
            total += len(data)
    if total < size:
        raise Unavailable(f"the installed packages have only {total / 1e6:.0f} MB of sources. Lower --scale")
    tokenizer, tokens = gpt2(folder), len(texts)
    # Dealing them in order of size gives the files equal shares.
    texts.sort(key=len)
    for index in range(FILES):
        random.Random(index).shuffle(own := texts[index::FILES])
        tokens += sum(map(len, tokenizer.encode_batch_fast(own)))
        lines = "".join(json.dumps({"text": text}) + "\n" for text in own).encode()
        (folder / f"part-{index:02}.jsonl.zst").write_bytes(pa.Codec("zstd", 3).compress(lines))
    counts = {"documents": len(texts), "bytes": total, "tokens": tokens}
    (folder.parent / "counts.json").write_text(json.dumps(counts))
