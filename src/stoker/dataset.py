"""`stoker.Dataset`."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from numpy.typing import ArrayLike, DTypeLike

from stoker import queries
from stoker.core.doubts import Doubt, warn_of
from stoker.core.errors import ConfigError, quoted
from stoker.core.extras import require_extra
from stoker.graph import subset
from stoker.graph.chain import Leaf, Numbered, Step, refuse_random
from stoker.graph.node import Node
from stoker.protocols.source import Source
from stoker.protocols.transform import Transform
from stoker.storage import StorageOptions
from stoker.tabular import notes
from stoker.tabular.drop import Drop
from stoker.tabular.sequences import sequences
from stoker.tabular.splits import split_by
from stoker.transforms.encode import Encode
from stoker.transforms.functions import Keep, Map
from stoker.transforms.lengths import MakeRagged, Pad
from stoker.transforms.load_files import LoadFiles
from stoker.transforms.map_batches import MapBatches
from stoker.transforms.names import Rename, Select
from stoker.transforms.nulls import FillNull
from stoker.transforms.stack import Stack
from stoker.transforms.where import Where

if TYPE_CHECKING:
    from PIL.Image import Image


class Dataset:
    """Rows, and the steps that will be applied to them. Open one with `stoker.read` or its like.

    A dataset is lazy and immutable: each method returns a new one and reads no rows.
    """

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise ConfigError(
                "Open a dataset with stoker.read(), stoker.from_table() or stoker.from_dataset()."
            )
        self._node = node

    def __len__(self) -> int:
        """The number of rows, counting those that a `map` will drop. After a `filter`, this runs it."""
        return len(self._node)

    def __getitem__(self, index: int) -> Any:
        """One finished row, as epoch 0 with seed 0 gives it, or None if it is dropped. Meant for a look."""
        try:
            row, count = operator.index(index), len(self)
        except TypeError:
            raise TypeError(
                f"A dataset is indexed by a row number, not by {index!r}. Use .take() or .select()."
            ) from None
        if not -count <= row < count:
            raise IndexError(f"There is no row {row}: the dataset has {count:,} rows.")
        return queries.look_at(self._node, row % count)

    def __iter__(self) -> Iterator[Any]:
        """The rows one by one, slowly. A `Loader` is the quick way."""
        return (row for index in range(len(self)) if (row := self[index]) is not None)

    def __repr__(self) -> str:
        facts = [f"{len(self):,} rows" if self._node.length_is_known() else "rows not counted yet"]
        if (columns := self.columns) is not None:
            facts.append(f"columns {quoted(columns)}")
        if self.classes is not None:
            facts.append(f"{len(self.classes):,} classes")
        return f"<Dataset {self._node.describe()}: {'; '.join(facts)}>"

    @property
    def columns(self) -> list[str] | None:
        """The names of the columns, or None after a user's function."""
        names = self._node.names
        return None if names is None else list(names)

    @property
    def classes(self) -> list[str] | None:
        """The names that `label` numbers, if the data has them."""
        classes = self._node.classes
        return None if classes is None else list(classes)

    def show(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        rows: int = 24,
        columns: str | Sequence[str] | None = None,
        shuffle: bool = True,
        seed: int = 0,
        size: int = 160,
    ) -> Image:
        """A labelled contact sheet of some finished rows, with `Normalize` undone. A notebook displays it.

        Boxes, key points and objects' masks are drawn on their images. Rows without images make a table.

        Args:
            path: A file to save it to, such as "grid.png".
            columns: Those to draw, side by side. By default, the first four that hold images or masks.
            shuffle: Random rows, chosen by `seed`, rather than the first ones.
            size: The longer side of each picture, in pixels.
        """
        from stoker.showing.show import show

        return show(self._node, path, rows, columns, shuffle, seed, size)

    def explain(self) -> str:
        """Returns a few lines on where each step runs, and why any image step is not on the kernel.

        A step that runs as written is marked "Python". No row is read.
        """
        from stoker.showing.explain import explain

        return explain(self._node)

    def _then(self, step: Transform) -> Dataset:
        return Dataset(notes.with_own_classes(Step(self._node, step)))

    def select(self, *names: str) -> Dataset:
        """Keeps these columns, in this order. The others are not read."""
        if len(names) == 1 and isinstance(names[0], list | tuple):
            names = tuple(names[0])
        return self._then(Select(names))

    def drop(self, *names: str) -> Dataset:
        """Leaves out these columns, which are then not read."""
        if len(names) == 1 and isinstance(names[0], list | tuple):
            names = tuple(names[0])
        return self._then(Drop(names, self._node.names))

    def rename(self, names: Mapping[str, str]) -> Dataset:
        """Renames columns: `rename({"jpg": "image"})`."""
        return self._then(Rename(names))

    def with_row_index(self, name: str = "row") -> Dataset:
        """Adds an int64 column with each row's position in this dataset."""
        return Dataset(Numbered(self._node, name))

    def take(self, n_or_indices: int | ArrayLike) -> Dataset:
        """The first `n` rows, or the rows at some indices, in their order."""
        return Dataset(subset.take(self._node, n_or_indices))

    def split(
        self, *fractions: float, seed: int = 0, stratify: str | None = None, group: str | None = None
    ) -> tuple[Dataset, ...]:
        """Random parts that are disjoint, complete and the same on every machine: `split(0.9, 0.1)`.

        Args:
            stratify: A column whose every value is shared out by `fractions`, such as a rare label.
            group: A column whose equal values stay in one part, such as a patient.
        """
        subset.check_split(self._node, fractions, seed)
        if stratify is None and group is None:
            return tuple(map(Dataset, subset.split(self._node, fractions, seed)))
        return tuple(map(Dataset, split_by(self._node, fractions, seed, stratify, group)))

    def sequences(self, length: int, stride: int = 1, by: str | None = None) -> Dataset:
        """Makes a row of every `length` consecutive rows, `stride` apart. Each column gains a first axis.

        No sequence crosses a change in the column `by`. Rows at the end that fill no sequence are left out.
        """
        return Dataset(sequences(self._node, length, stride, by))

    def filter(self, predicate: Any) -> Dataset:
        """Keeps the rows for which a `pyarrow.compute` expression, or a function of a row, is true.

        It runs once over every row when a length is first needed, so `len` is exact and batches are full.
        To drop rows as they come, return None from `map`.
        """
        node = self._node
        refuse_random(node, "filter()")
        test: Transform
        if type(predicate).__name__ == "Expression" and type(predicate).__module__.startswith("pyarrow"):
            test = Where(predicate, node.names, node.types)
        elif callable(predicate):
            test = Keep("filter", predicate)
        else:
            raise ConfigError(
                'filter() needs a function of a row, or an expression such as pc.field("a") > 0.'
            )
        tested = notes.before_filtering(node, predicate) if isinstance(test, Where) else node
        return Dataset(
            subset.Subset(node, test.name, partial(queries.passing_rows, tested, test), scans=True)
        )

    def map(self, fn: Callable[[Any], Any], merge: bool = False) -> Dataset:
        """Replaces each row by `fn(row)`, or with `merge` adds that to it. None drops the row.

        Python floats become float32, unless the input column of that name was float64.
        """
        return self._then(Map("map", fn, merge))

    def map_batches(self, fn: Callable[[dict[str, Any]], Any], merge: bool = False) -> Dataset:
        """Like `map`, for the rows of one batch: `fn` gets and returns a dict of NumPy arrays and lists."""
        return self._then(MapBatches("map_batches", fn, merge))

    def map_image(
        self,
        *steps: Any,
        column: str | Sequence[str] = "image",
        output: str | Sequence[str] | None = None,
        masks: Sequence[str] = (),
        boxes: str | None = None,
        box_format: str = "xyxy",
        per_box: Sequence[str] = (),
        keypoints: str | None = None,
        mask_fill: int = 0,
        exif: bool = True,
        mode: str = "RGB",
        max_pixels: int = 250_000_000,
        device: Any = None,
    ) -> Dataset:
        """Decodes a column of images and applies the steps, giving CHW uint8 unless a step converts it.

        Args:
            steps: Those of `stoker.image`, torchvision, timm, Transformers or Albumentations, or functions
                of a PIL image.
            column: The images. Several columns get one draw for each row, as an input and its target need.
            output: Writes a new column and keeps the input.
            masks: Columns that get the same crops and flips, with nearest resampling, as HW int64. A mask for
                each object, NHW, stays uint8.
            boxes: A column of N x 4. They leave as float32, clipped to the image.
            box_format: "xyxy", "xywh", "cxcywh", or "yolo", which is "cxcywh" from 0 to 1.
            per_box: Columns with an entry for each box. A box that is left under one pixel wide or high is
                dropped with its entries.
            keypoints: A column whose last axis is (x, y), or (x, y, visibility). Visibility becomes 0 outside
                the image. Flips do not swap left and right.
            mask_fill: What padding and rotation put into masks.
            exif: Turns images upright first, by their EXIF orientation.
            mode: "RGB", or "L" for one grey channel.
            max_pixels: An image that claims more is an error.
            device: "cuda" decodes JPEGs on the GPU.
        """
        from stoker.image.label_columns import LabelColumns
        from stoker.image.map_image import MapImage, column_names

        noted = notes.per_box_columns(self._node, boxes) if boxes or masks else ()
        placed = notes.placed_columns(self._node, next(iter(column_names(column)), None))
        labels = LabelColumns(
            (), boxes, box_format, column_names(per_box), keypoints, mask_fill, noted, placed
        )
        step = MapImage(steps, column, output, masks, exif, mode, max_pixels, labels)
        if device is not None:
            from stoker.device.encoded import DeviceImage

            step = DeviceImage(step, device)
        return self._then(step)

    def map_audio(
        self,
        *steps: Any,
        column: str = "audio",
        sample_rate: int = 16000,
        mono: bool = True,
        start: str | None = None,
        duration: str | None = None,
    ) -> Dataset:
        """Decodes a column of sounds to float32 samples, and applies the steps. Needs the `audio` extra.

        Args:
            steps: Those of `stoker.audio`, or functions of an array.
            sample_rate: Every sound is resampled to this rate.
            mono: Averages the channels. Otherwise a row is channels x samples.
            start: A column of seconds, at which each row's segment begins.
            duration: A column of seconds, for which each row's segment lasts.
        """
        require_extra("map_audio", "audio")
        from stoker.audio.map_audio import MapAudio
        from stoker.references import referring

        step = MapAudio(steps, column, sample_rate, mono=mono, start=start, duration=duration)
        return Dataset(referring(self._node, step) if start else self._node)._then(step)

    def map_video(
        self,
        *steps: Any,
        column: str = "video",
        frames: int = 16,
        stride: int = 1,
        fps: float | None = None,
        clip: str = "random",
        start: str | None = None,
    ) -> Dataset:
        """Decodes a clip of each video, as frames x channels x height x width. Needs the `video` extra.

        A video that is too short repeats its last frame.

        Args:
            steps: Those that `map_image` takes. All frames of a clip get the same draws.
            stride: Takes every so many frames.
            fps: Takes frames as if the video had this rate.
            clip: Where the clip lies: "random", "center", or "uniform" for frames spread over the whole.
            start: A column of seconds, at which each row's clip begins.
        """
        require_extra("map_video", "video")
        from stoker.references import referring
        from stoker.video.map_video import MapVideo

        step = MapVideo(steps, column, frames, stride, fps, clip, start)
        return Dataset(referring(self._node, step))._then(step)

    def load_files(
        self,
        name: str,
        template: str,
        *,
        missing: str = "error",
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Any = None,
        cache_size: int | str | None = None,
    ) -> Dataset:
        """Adds a bytes column, read from the path or URL that each row fills in: `"train/{id}.jpg"`.

        `{stem}` is the row's `path` without its suffix. With `missing="none"`, an absent file gives None.
        """
        storage = StorageOptions(storage_options, cache_dir, cache_size)
        return self._then(LoadFiles(name, template, storage, missing))

    def unique(self, column: str) -> list[Any]:
        """Reads a column and returns its distinct values, sorted, without nulls. Lists give their items."""
        return notes.in_category_order(self._node, column, queries.distinct_values(self._node, column))

    def encode(
        self, values: Mapping[str, Iterable[Any]], unknown: int | Mapping[str, int] | None = None
    ) -> Dataset:
        """Replaces each column by int64 positions in its list of values.

        An unlisted value is a `DataError`, unless `unknown` gives its code: one for all, or a dict by column.
        """
        return self._then(Encode(values, unknown))

    def stack(self, name: str, columns: Sequence[str], dtype: DTypeLike | None = None) -> Dataset:
        """Replaces numeric columns by one 2-D column: float32 if any is floating, else int64."""
        return self._then(Stack(name, columns, dtype))

    def fill_null(self, value_or_dict: Any) -> Dataset:
        """Replaces nulls: by column with a dict, or with one value in every column of that value's kind."""
        return Dataset(notes.before_filling(self._node, value_or_dict))._then(FillNull(value_or_dict))

    def pad(
        self,
        column: str | Sequence[str],
        length: int | Sequence[int] | None = None,
        value: float = 0,
        axis: int | Sequence[int] = 0,
        side: str = "right",
    ) -> Dataset:
        """Pads to the batch's longest row, or pads and cuts to `length`. Adds `<column>_length`.

        Args:
            column: One column, or a list of columns that are each padded so.
            axis: An axis of a row, or several. `<column>_length` is then rows x axes, and `length` may have a
                number for each.
            side: "left" pads at the start. A row that is too long always loses its end.
        """
        return self._on_sequences(column, lambda name: Pad(name, length, value, axis, side))

    def ragged(self, column: str | Sequence[str]) -> Dataset:
        """Delivers a column of varying length, or each of a list, as `stoker.Ragged(values, offsets)`."""
        return self._on_sequences(column, MakeRagged)

    def _on_sequences(self, columns: Any, step_for: Callable[[str], Transform]) -> Dataset:
        data = self
        for name in columns if isinstance(columns, list | tuple) and columns else [columns]:
            data = Dataset(notes.before_padding(data._node, name))._then(step_for(name))
        return data

    def cache(self, path: str | os.PathLike[str] | None = None, key: str | int | None = None) -> Dataset:
        """Keeps each row as it is at this point, on disk, the first time that it is computed.

        Dropped rows are remembered and errors are not. Ranks and later runs share the cache, and a change to
        the data or to the steps before it starts a new one.

        Args:
            path: The folder that caches go in. By default, one in the user's cache folder.
            key: Stands for the objects that the steps' functions have captured, where those cannot be
                hashed. Change it whenever they change.
        """
        from stoker.caching.node import Cache

        return Dataset(Cache(self._node, path, key))

    def tokenize(
        self, tokenizer: Any, column: str = "text", bos: bool | int = False, eos: bool | int = True
    ) -> Dataset:
        """Replaces a column of text by `input_ids`: the tokenizer's own ids, with no other special token.

        A column of chat messages goes through the tokenizer's chat template instead, and also gives `labels`,
        which are -100 outside the assistant's turns. The `tokens` extra makes most tokenizers much faster.

        Args:
            tokenizer: One of Transformers, `tokenizers` or tiktoken.
            bos: Whether each text starts with the tokenizer's token for that, or the id to start it with.
            eos: The same for its end.
        """
        from stoker.tokens.tokenize import Tokenize

        return self._then(Tokenize(self._node, tokenizer, column, bos, eos))

    def pack_tokens(
        self,
        column: str | Sequence[str],
        length: int,
        pad_value: float | Mapping[str, float] = 0,
        overlong: str = "split",
        method: str = "best_fit",
        style: str | None = None,
    ) -> Dataset:
        """Packs lists of tokens into rows of `length`, leaving out all other columns.

        It adds `segment_ids`, which numbers a row's documents from 1 and is 0 for padding, and `positions`,
        which counts from 0 in each. Every document's length is read once, when a length is first needed.

        Args:
            column: The tokens, or several columns that are packed alike: `["input_ids", "labels"]`.
            pad_value: One value for all columns, or a dict by column, in which the default is 0.
            overlong: What becomes of a document longer than a row: "split", "truncate" or "drop".
            method: "best_fit" cuts no document that fits a row. "concat" joins them all, and then cuts.
            style: "transformers" gives int64 `input_ids`, `position_ids` and `labels` instead. The labels are
                -100 on padding and on each document's first token.
        """
        from stoker.tokens.node import pack_tokens
        from stoker.tokens.options import PackOptions

        node = self._node
        options = PackOptions.of(node.names, node.types, column, length, pad_value, overlong, method, style)
        return Dataset(pack_tokens(node, options))


def dataset_of(source: Source, doubts: Iterable[Doubt] = ()) -> Dataset:
    """Wraps a newly opened source, and warns of its own doubts and of the reader's `doubts`."""
    source.doubts = (*doubts, *source.doubts)
    warn_of(source.doubts)
    return Dataset(Leaf(source))


def with_doubts(dataset: Dataset, doubts: Sequence[Doubt]) -> Dataset:
    """Adds to the doubts of a dataset that a reader has just returned, and warns of the new ones."""
    source = next(node.source for node in dataset._node.walk() if isinstance(node, Leaf))
    source.doubts += tuple(doubts)
    warn_of(doubts)
    return dataset


def node_of(dataset: object, asker: str) -> Node:
    if not isinstance(dataset, Dataset):
        raise ConfigError(
            f"{asker} needs a stoker.Dataset, not {type(dataset).__name__}. Open a path with stoker.read(), "
            "a table with stoker.from_table(), or a torch-style dataset with stoker.from_dataset()."
        )
    return dataset._node
