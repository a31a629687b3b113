"""The steps that datasets and streams share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import DTypeLike

from stoker.core.errors import ConfigError, quoted
from stoker.core.extras import require_extra
from stoker.core.names import one_name, several_names
from stoker.graph.chain import Step
from stoker.graph.node import Node
from stoker.protocols.transform import Transform
from stoker.storage import StorageOptions
from stoker.tabular import notes
from stoker.tabular.drop import Drop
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
    from typing_extensions import Self


class Rows:
    """A tree of sources and steps. It is lazy and immutable: each method returns a new one."""

    def __init__(self, node: Node) -> None:
        if not isinstance(node, Node):
            raise ConfigError(
                "Open data with stoker.read(), stoker.stream(), stoker.from_table() or stoker.from_dataset()."
            )
        self._node = node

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

    def explain(self) -> str:
        """Returns a few lines on where each step runs, and why any image step is not on the kernel.

        A step that runs as written is marked "Python". No row is read.
        """
        from stoker.showing.explain import explain

        return explain(self._node)

    def _then(self, step: Transform) -> Self:
        return type(self)(notes.with_own_classes(Step(self._node, step)))

    def select(self, *names: str) -> Self:
        """Keeps these columns, in this order. The others are not read."""
        return self._then(Select(several_names("select()", *names)))

    def drop(self, *names: str) -> Self:
        """Leaves out these columns, which are then not read."""
        return self._then(Drop(several_names("drop()", *names), self._node.names))

    def rename(self, names: Mapping[str, str]) -> Self:
        """Renames columns: `rename({"jpg": "image"})`."""
        return self._then(Rename(names))

    def map(self, fn: Callable[[Any], Any], merge: bool = False) -> Self:
        """Replaces each row by `fn(row)`, or with `merge` adds that to it. None drops the row.

        Python floats become float32, unless the input column of that name was float64.

        A batch's types follow from its own rows alone. A key that some rows lack is None for them, or NaN
        among floats, and integers beside floats become floats. `fn` may be called twice for a row: when rows
        outgrow the memory reserved for them, when they differ in their keys or types, and when a worker is
        replaced.
        """
        return self._then(Map("map", fn, merge))

    def map_batches(self, fn: Callable[[dict[str, Any]], Any], merge: bool = False) -> Self:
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
    ) -> Self:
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
            mode: "RGB", "RGBA", or "L" for one grey channel.
            max_pixels: An image that claims more is an error.
            device: "cuda" decodes JPEGs on the GPU.
        """
        from stoker.image.label_columns import LabelColumns
        from stoker.image.map_image import MapImage, column_names

        column = column if isinstance(column, str) else several_names("map_image(): column=", column)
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
    ) -> Self:
        """Decodes a column of sounds to float32 samples, and applies the steps. Needs the `audio` extra.

        If the first step is a crop, only that part is decoded. A segment that starts after its recording, or
        ends more than half a second after it, is a bad row.

        Args:
            steps: Those of `stoker.audio`, or functions of an array.
            sample_rate: Every sound is resampled to this rate.
            mono: Averages the channels. Otherwise a row is channels x samples.
            start: A column of seconds, at which each row's segment begins.
            duration: A column of seconds, for which each row's segment lasts.
        """
        require_extra("map_audio", "audio")
        from stoker.audio.map_audio import MapAudio
        from stoker.references import referring, with_recordings

        step = MapAudio(steps, column, sample_rate, mono=mono, start=start, duration=duration)
        node = with_recordings(self._node, column, "audio")
        return type(self)(referring(node, step) if start else node)._then(step)

    def map_video(
        self,
        *steps: Any,
        column: str = "video",
        frames: int = 16,
        stride: int = 1,
        fps: float | None = None,
        clip: str = "random",
        start: str | None = None,
    ) -> Self:
        """Decodes a clip of each video, as frames x channels x height x width. Needs the `video` extra.

        A video that is too short repeats its last frame.

        Only MP4 has an index of all frames. In other files above 1 MiB whose frame rate varies, "center" and
        "uniform" go by time. Files without reliable timestamps, such as AVI with B-frames, are decoded from
        their start. A function or a `cache()` before this step needs the whole file, unless the rows come
        from `read_videos`. With `load_files`, begin the template with the store's address, so that many clips
        are fetched at once.

        Args:
            steps: Those that `map_image` takes. All frames of a clip get the same draws.
            stride: Takes every so many frames.
            fps: Takes frames as if the video had this rate.
            clip: Where the clip lies: "random", "center", or "uniform" for frames spread over the whole.
            start: A column of seconds, at which each row's clip begins.
        """
        require_extra("map_video", "video")
        from stoker.references import referring, with_recordings
        from stoker.video.map_video import MapVideo

        step = MapVideo(steps, column, frames, stride, fps, clip, start)
        return type(self)(referring(with_recordings(self._node, column, "video"), step))._then(step)

    def load_files(
        self,
        name: str,
        template: str,
        *,
        missing: str = "error",
        storage_options: Mapping[str, Any] | None = None,
        cache_dir: Any = None,
        cache_size: int | str | None = None,
    ) -> Self:
        """Adds a bytes column, read from the path or URL that each row fills in: `"train/{id}.jpg"`.

        `{stem}` is the row's `path` without its suffix. With `missing="none"`, an absent file gives None.
        """
        storage = StorageOptions(storage_options, cache_dir, cache_size)
        return self._then(LoadFiles(name, template, storage, missing))

    def encode(
        self, values: Mapping[str, Iterable[Any]], unknown: int | Mapping[str, int] | None = None
    ) -> Self:
        """Replaces each column by int64 positions in its list of values.

        An unlisted value is a `DataError`, unless `unknown` gives its code: one for all, or a dict by column.
        """
        _check_keys("encode()", values)
        return self._then(Encode(values, unknown))

    def stack(self, name: str, columns: Sequence[str], dtype: DTypeLike | None = None) -> Self:
        """Replaces numeric columns by one 2-D column: float32 if any is floating, else int64."""
        name = one_name("stack()'s first argument", name)
        columns = columns if isinstance(columns, str) else several_names("stack(): columns=", columns)
        return self._then(Stack(name, columns, dtype))

    def fill_null(self, value_or_dict: Any) -> Self:
        """Replaces nulls: by column with a dict, or with one value in every column of that value's kind."""
        _check_keys("fill_null()", value_or_dict)
        if isinstance(value_or_dict, list | tuple) and self._are_columns(value_or_dict):
            raise ConfigError(
                "fill_null() takes the value to fill with, not the columns. To fill only these, pass a dict, "
                f"as in fill_null({{{quoted(value_or_dict[:1])}: 0}})."
            )
        return type(self)(notes.before_filling(self._node, value_or_dict))._then(FillNull(value_or_dict))

    def _are_columns(self, values: Sequence[Any]) -> bool:
        names = self._node.names or ()
        return bool(values) and all(isinstance(value, str) and value in names for value in values)

    def pad(
        self,
        column: str | Sequence[str],
        length: int | Sequence[int] | None = None,
        value: float = 0,
        axis: int | Sequence[int] = 0,
        side: str = "right",
    ) -> Self:
        """Pads to the batch's longest row, or pads and cuts to `length`. Adds `<column>_length`.

        Args:
            column: One column, or a list of columns that are each padded so.
            axis: An axis of a row, or several. `<column>_length` is then rows x axes, and `length` may have a
                number for each.
            side: "left" pads at the start. A row that is too long always loses its end.
        """
        return self._on_sequences("pad()", column, lambda name: Pad(name, length, value, axis, side))

    def ragged(self, column: str | Sequence[str]) -> Self:
        """Delivers a column of varying length, or each of a list, as `stoker.Ragged(values, offsets)`."""
        return self._on_sequences("ragged()", column, MakeRagged)

    def _on_sequences(self, asker: str, columns: Any, step_for: Callable[[str], Transform]) -> Self:
        data = self
        for name in dict.fromkeys(several_names(asker, columns)):
            data = type(self)(notes.before_padding(data._node, name))._then(step_for(name))
        return data

    def tokenize(
        self, tokenizer: Any, column: str = "text", bos: bool | int = False, eos: bool | int = True
    ) -> Self:
        """Replaces a column of text by `input_ids`: the tokenizer's own ids, with no other special token.

        A column of chat messages goes through the tokenizer's chat template instead, and also gives `labels`,
        which are -100 outside the assistant's turns. The `tokens` extra makes most tokenizers much faster.

        Truncation and padding that are set on the tokenizer do not apply. Chats need one of Transformers'
        fast tokenizers, and a column `tools` is passed to the template. In Parquet, store tools and the
        arguments of calls as JSON text, since Parquet gives each nested object the keys of all the others.

        Args:
            tokenizer: One of Transformers, `tokenizers` or tiktoken.
            bos: Whether each text starts with the tokenizer's token for that, or the id to start it with.
            eos: The same for its end.
        """
        from stoker.tokens.tokenize import Tokenize

        return self._then(Tokenize(self._node, tokenizer, column, bos, eos))

    def _test_of(self, predicate: Any) -> tuple[Node, Transform]:
        """Returns the rows as a filter is to see them, and the step that gives up those which it rejects."""
        node = self._node
        if type(predicate).__name__ == "Expression" and type(predicate).__module__.startswith("pyarrow"):
            return notes.before_filtering(node, predicate), Where(predicate, node.names, node.types)
        if not callable(predicate):
            raise ConfigError(
                'filter() needs a function of a row, or an expression such as pc.field("a") > 0.'
            )
        return node, Keep("filter", predicate)


def _check_keys(asker: str, by_column: object) -> None:
    """Refuses a dict in which one key stands for several columns."""
    for key in by_column if isinstance(by_column, Mapping) else ():
        if isinstance(key, tuple | frozenset):
            one_name(f"Each key of {asker}", key)
