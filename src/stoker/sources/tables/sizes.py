"""The decoded size of a row, from the stored data alone, since a shuffle's window depends on it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

import pyarrow as pa

from stoker.core.keys import Ints
from stoker.sources.tables.arrays import evenly_spaced, fixed_size, whole
from stoker.sources.tables.files import DamageError
from stoker.sources.tables.huggingface import Features
from stoker.storage import File, cached_index, parallel_map

SIZES_VERSION = 1
#: Samples come in steps of this many rows, so that huge rows end the sampling early.
SAMPLE_STEP = 32
_PLACES, _MOST_ROWS, _MOST_BYTES = 4, 256, 2 << 20

#: From the number of a place and some names: steps of those stored columns, from the place's start on.
Sampler = Callable[[int, Sequence[str]], Iterator[Mapping[str, pa.Array]]]


def sampled_places(places: int) -> Ints:
    """The places, out of so many, at which `column_sizes` takes its samples."""
    return evenly_spaced(places, _PLACES)


def column_sizes(
    features: Features,
    stored: Mapping[str, float],
    encoded: Iterable[str],
    places: int,
    sampler: Sampler,
    files: Sequence[File] = (),
) -> dict[str, float]:
    """The mean bytes a row of each column.

    `stored` is what the metadata says. That understates the `encoded` columns (dictionaries, run lengths,
    compression) and images that are only named, so those are sampled at a few of the `places` as well.
    """
    fixed = {field.name: fixed_size(field.type) for field in features.stored}
    names = sorted(name for name in {*encoded, *features.images} if fixed[name] is None)
    remote = any(file.remote for file in files)

    def sample(place: int) -> tuple[int, dict[str, int]]:
        rows, totals = 0, dict.fromkeys(names, 0)
        # Damage is reported when its rows are read, where `on_error` applies.
        with suppress(DamageError):
            for step in sampler(place, names):
                rows += len(step[names[0]])
                for name in names:
                    totals[name] += features.sample_bytes(name, whole(step[name]))
                if rows >= _MOST_ROWS or sum(totals.values()) >= _MOST_BYTES:
                    break
        return rows, totals

    def measure() -> dict[str, list[float]]:
        samples = parallel_map(sample, sampled_places(places).tolist(), _PLACES if remote else 1)
        samples = [(rows, totals) for rows, totals in samples if rows]
        means = [
            sum(totals[name] / rows for rows, totals in samples) / max(len(samples), 1) for name in names
        ]
        return {"sizes": means}

    sampled = {}
    if names:
        index = cached_index("row-sizes", SIZES_VERSION, files, measure, names) if remote else measure()
        sampled = dict(zip(names, index["sizes"], strict=True))
    return {
        name: max(stored.get(name, 0.0), sampled.get(name, 0.0)) if size is None else size
        for name, size in fixed.items()
    }
