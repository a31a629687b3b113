"""A stand-in for a dataset's transform, which runs as many of its steps as it can on the kernel.

It is called wherever the transform was, so it must accept whatever that accepts. It therefore looks at each
value: a run of steps goes to the kernel only if its input is an RGB image, and every other step is called
as `Compose` would call it.
"""

from __future__ import annotations

import contextlib
import copy
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from PIL import Image

from stoker.core.draws import seeded
from stoker.image import kernel
from stoker.image.compose import apply
from stoker.image.counterparts import StepList, torchvision_name
from stoker.image.decode import Decoder
from stoker.image.explain import placements_of
from stoker.image.map_image import MapImage
from stoker.image.pixels import Array, borrowed, from_pil, to_pil
from stoker.image.stages import Placement, name_of
from stoker.table.to_torch import to_tensor

#: What a step is given: an RGB PIL image, a uint8 RGB tensor of that class, or something else.
Form = Literal["PIL"] | type | None

#: The modules whose transforms keep their settings, and the transforms inside them, in attributes.
_LIBRARIES = ("torchvision.transforms.", "timm.data.")
#: The side of the blank image on which steps are tried, unless they crop to a larger one.
_TRIAL_SIDE = 64


@dataclass(frozen=True)
class KernelRun:
    """Neighbouring steps of a transform, for which one call of the kernel gives the same kind of result."""

    count: int
    step: MapImage
    #: The class of what the steps return: a PIL image, a class of tensor, or a tuple after `Views`.
    kind: type
    gives: Form

    def __call__(self, value: Any) -> Any:
        result = apply(self.step, value)
        if issubclass(self.kind, Image.Image):
            return to_pil(result.numpy())
        return result if type(result) is self.kind else result.as_subclass(self.kind)


@dataclass(frozen=True)
class PartlyTransformed:
    """An image that has been through a transform's first `count` steps while it was decoded."""

    value: Any
    count: int


class FastTransform:
    """Gives what `original` gives, in distribution. Its attributes are those of the original."""

    _original: Any
    #: The original's steps, with any pipelines inside the user's own steps replaced too.
    _steps: Sequence[Any]
    _runs: dict[tuple[int, Form], KernelRun | None]
    #: Each of the original's dicts of settings and lists of steps, with a copy of it.
    _settings: list[tuple[Any, Any]]
    _seed: int

    def __init__(self, original: Any, steps: Sequence[Any]) -> None:
        watched = [part if isinstance(part, list) else vars(part) for part in _parts(original)]
        settings = [(each, copy.copy(each)) for each in watched]
        vars(self).update(
            _original=original, _steps=steps, _runs={}, _settings=settings, _seed=torch.initial_seed()
        )

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        if inputs and type(inputs[0]) is PartlyTransformed:
            value, at = inputs[0].value, inputs[0].count
        elif len(inputs) == 1 and not options and self._is_current():
            value, at = inputs[0], 0
        else:
            return self._original(*inputs, **options)
        while at < len(self._steps):
            if run := self._run_at(at, _form_of(value)):
                # If the kernel fails, the steps as written raise the exception that the script expects.
                with contextlib.suppress(Exception):
                    value, at = run(value), at + run.count
                    continue
            value, at = self._steps[at](value), at + 1
        return value

    def _begin(self, read: Callable[[], bytes]) -> PartlyTransformed | None:
        """Decodes a file through the first run of steps. None leaves the file to the dataset's own code."""
        if self._is_current() and (run := self._run_at(0, "PIL")):
            with contextlib.suppress(Exception):
                return PartlyTransformed(run(read()), run.count)
        return None

    def _is_current(self) -> bool:
        """Whether nothing has edited the transform, or seeded torch, since the loop began.

        Code that seeds torch around a transform counts on its exact draws, often to repeat them for a mask.
        """
        try:
            return torch.initial_seed() == self._seed and all(now == then for now, then in self._settings)
        except (ValueError, RuntimeError):
            return False  # an array or a tensor has been replaced by another

    def _run_at(self, at: int, form: Form) -> KernelRun | None:
        if form and (at, form) not in self._runs:
            self._runs[at, form] = longest_run(self._steps[at:], form)
        return self._runs.get((at, form))

    def _placements(self, form: Form) -> list[Placement]:
        """Says where each step runs, if steps that run as written return the kind of image that they get."""
        placements: list[Placement] = []
        at = 0
        while at < len(self._steps):
            step = self._steps[at]
            if run := self._run_at(at, form):
                placements += placements_of(self._steps[at : at + run.count])
                at, form = at + run.count, run.gives
                continue
            placements += _placed_as_written(step, form)
            at, form = at + 1, _FORM_AFTER.get(torchvision_name(step) or "", form)
        return placements

    # From here on, it passes for the original.

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._original)

    def __repr__(self) -> str:
        return repr(self._original)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._original.__reduce_ex__(protocol)


_FORM_AFTER: dict[str, Form] = {
    "ToPILImage": "PIL",
    "ToTensor": None,
    "ToDtype": None,
    "ConvertImageDtype": None,
}


def steps_in(transform: Any) -> list[Any]:
    """Returns the steps that a transform calls in turn: itself, unless it is torchvision's `Compose`."""
    if torchvision_name(transform) == "Compose" and not _is_patched(transform):
        return [step for inner in transform.transforms for step in steps_in(inner)]
    return [transform]


def longest_run(steps: Sequence[Any], form: Form) -> KernelRun | None:
    """Returns as many of the first steps as the kernel can do for an input of this form."""
    if kernel.native is None:
        return None
    # With this before them, steps are translated by what they do to a tensor.
    lead = (
        [] if form == "PIL" or not (v1 := sys.modules.get("torchvision.transforms")) else [v1.PILToTensor()]
    )
    translated: list[MapImage] = []
    for count, step in enumerate(steps, 1):
        if any(map(_is_patched, _parts(step))) or not (native := _translated([*lead, *steps[:count]])):
            break
        translated.append(native)
    for count in range(len(translated), 0, -1):
        if run := _tried(steps[:count], translated[count - 1], form):
            return run
    return None


def _translated(steps: Sequence[Any]) -> MapImage | None:
    try:
        # Past Pillow's limit a file fails here, and so gets Pillow's own warning or error.
        step = MapImage(steps, exif=False, max_pixels=Image.MAX_IMAGE_PIXELS or sys.maxsize)
    except Exception:
        return None
    if not step.native:
        return None
    return step.with_decoder(lambda decoder: _ClippingDecoder(**vars(decoder)))


def _tried(steps: Sequence[Any], native: MapImage, form: Form) -> KernelRun | None:
    """Runs both on a blank image, to learn the class of the result and to see that the types agree.

    Stoker takes orders that torchvision refuses or treats otherwise, such as `Normalize` on a PIL image.
    """
    sizes = [getattr(part, "size", ()) for part in _parts(list(steps))]
    side = max([_TRIAL_SIDE, *(n for size in sizes for n in np.ravel(size).tolist() if type(n) is int)])
    blank: Any = Image.new("RGB", (side, side))
    if isinstance(form, type):
        blank = torch.zeros((3, side, side), dtype=torch.uint8, device="cpu").as_subclass(form)
    try:
        with seeded(0), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            ours, theirs = apply(native, blank), blank
            for step in steps:
                theirs = step(theirs)
    except Exception:
        return None
    if isinstance(theirs, Image.Image):
        alike = theirs.mode in ("RGB", "L") and _traits(ours) == _traits(to_tensor(from_pil(theirs).copy()))
    else:
        alike = _traits(ours) == _traits(theirs)
    return KernelRun(len(steps), native, type(theirs), _form_of(theirs)) if alike else None


def _traits(result: Any) -> Any:
    if isinstance(result, tuple):
        return [_traits(view) for view in result]
    return (result.dtype, result.shape[:-2], result.device) if isinstance(result, torch.Tensor) else None


def _form_of(value: Any) -> Form:
    if isinstance(value, Image.Image):
        return "PIL" if value.mode == "RGB" else None
    kind = type(value)
    # torchvision treats its other subclasses, such as `Mask`, in ways of their own.
    is_image = kind is torch.Tensor or (
        kind.__name__ == "Image" and kind.__module__.startswith("torchvision.")
    )
    return (
        kind
        if is_image and value.dtype == torch.uint8 and value.is_cpu and value.shape[:-2] == (3,)
        else None
    )


def _placed_as_written(step: Any, form: Form) -> list[Placement]:
    placements = placements_of([step])
    if isinstance(step, StepList) or all(each.reason for each in placements):
        return placements
    if any(map(_is_patched, _parts(step))):
        reason = "It has a hook or a replaced method. Without that it would run on the kernel."
    elif form is None:
        reason = "It gets floats or a grey image, after a step that ran as written. Put it before that step."
    else:
        reason = "The kernel would not give what it gives at this place. Check the order of the conversions."
    return [Placement(name_of(step), reason, None)]


def _parts(transform: Any) -> Iterator[Any]:
    """Yields a library's transform, and the lists and transforms that it holds at any depth."""
    if isinstance(transform, list | tuple):
        inner = transform
        if isinstance(transform, list):
            yield transform
    elif type(transform).__module__.startswith(_LIBRARIES) and callable(transform):
        inner = [*vars(transform).values(), *vars(transform).get("_modules", {}).values()]
        yield transform
    else:
        inner = list(transform) if isinstance(transform, torch.nn.ModuleList) else ()
    for each in inner:
        yield from _parts(each)


def _is_patched(part: Any) -> bool:
    """Whether it has a hook, or an attribute in place of one of its class's methods."""
    own = getattr(part, "__dict__", {})
    hooked = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    return bool(hooked) or any(callable(getattr(type(part), name, None)) for name in own)


class _ClippingDecoder(Decoder):
    """Converts as `ImageFolder` does, which clips 16-bit grey where Stoker scales it."""

    def pixels(self, value: Any) -> Array:
        stored = self.stored(value)
        return borrowed(stored, "RGB") if isinstance(stored, Image.Image) else super().pixels(stored)
