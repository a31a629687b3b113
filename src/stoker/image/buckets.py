"""The column `bucket` that `AspectBuckets` adds. It follows from each image's header alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from stoker.core.errors import ConfigError
from stoker.image.decode import Decoder
from stoker.image.fused import Fused, rows_of, value_at
from stoker.image.geometry import fixed_size, nearest_bucket
from stoker.image.headers import header_of, known_headers
from stoker.image.primitives import leaves
from stoker.image.stages import Stage
from stoker.image.steps import AspectBuckets
from stoker.protocols.transform import Context, Names, Transform, Wanted
from stoker.table.columns import Columns, get_column, with_column

BUCKET = "bucket"
#: No step gives this size, so only the steps that keep any size leave it as it is.
_ANY_SIZE = (-1, -1)


def buckets_among(asker: str, stages: Sequence[Stage]) -> AspectBuckets | None:
    """Returns the `AspectBuckets` of some stages. It must see every image at the size in its header."""
    steps = (step for stage in stages if isinstance(stage, Fused) for step in leaves(stage.steps))
    if not (found := [step for step in steps if isinstance(step, AspectBuckets)]):
        return None
    first = stages[0].steps if isinstance(stages[0], Fused) else ()
    place = next((at for at, step in enumerate(first) if step is found[0]), None)
    if len(found) > 1 or place is None or fixed_size(first[:place], _ANY_SIZE) != _ANY_SIZE:
        raise ConfigError(
            f"{asker}: AspectBuckets chooses by the size in each image's header, so it must come once, for "
            "every row, and before any function, Views or step that changes the size. Put it first."
        )
    return found[0]


@dataclass(kw_only=True)
class AddBucket(Transform):
    """Adds the column `bucket`, and decodes nothing."""

    name: str
    column: str
    step: AspectBuckets
    decoder: Decoder
    stage: Literal["storage", "decode", "transform"] = "decode"
    keeps_its_number: bool = False
    writes = (BUCKET,)

    def __call__(self, columns: Columns, context: Context) -> Columns:
        return context.survivors(self.added_to(columns, context))

    def added_to(self, columns: Columns, context: Context) -> Columns:
        """Returns all rows, those that it has given up included."""
        images = rows_of(get_column(columns, self.column, self.name))
        numbers = np.zeros(len(context), np.int64)
        for row, known in enumerate(known_headers(images, len(context), self.decoder)):
            try:
                header = known or header_of(value_at(images, row), self.decoder)
                numbers[row] = nearest_bucket(self.step, header.upright)
            except Exception as error:
                context.fail(row, error)
        return with_column(columns, BUCKET, numbers)

    def names_after(self, before: Names) -> Names:
        return before if before is None or BUCKET in before else (*before, BUCKET)

    def needs(self, wanted: Wanted) -> Wanted:
        return None if wanted is None else wanted - {BUCKET} | {self.column}
