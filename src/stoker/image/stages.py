"""Groups the steps of a `map_image` into stages: runs of built-in steps, and foreign steps between them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stoker.core.errors import ConfigError, printable
from stoker.image.conversion import Conversion
from stoker.image.counterparts import (
    Needs,
    Original,
    ToForm,
    UntranslatableError,
    flattened,
    is_albumentations,
    torchvision_name,
)
from stoker.image.decode import Decoder
from stoker.image.fused import Fused, Gates
from stoker.image.geometry import DRAW_SPACING
from stoker.image.policies import RandomApply
from stoker.image.primitives import Adjust, Amount, Blur, Erase, Primitive, leaves, moves_pixels, rewritten
from stoker.image.released import ReleasedGeometric, commutes
from stoker.image.steps import Letterbox, Normalize, Step, ToFloat
from stoker.image.translation import Input, Translation, translated
from stoker.image.views import Views
from stoker.image.with_albumentations import Albumentations

_AFTER_FLOATS = "It is given floats. Put it before ToTensor, ToFloat and Normalize."


@dataclass(frozen=True)
class Foreign:
    """A step without a counterpart. It runs as it is, on one row at a time."""

    function: Callable[[Any], Any]
    gates: Gates = ()
    #: What it will be given, where that is known: "pil", "tensor" or "tv_image".
    form: str | None = None
    #: Runs it, if it is one of Albumentations'.
    albumentations: Albumentations | None = None


Stage = Fused | Foreign


@dataclass(frozen=True)
class Placement:
    """Tells where one of the user's steps runs."""

    name: str
    #: None on the kernel. Otherwise, in full sentences, why not and what would put it there.
    reason: str | None
    #: The number of its pipeline in `Views`, if it is in one.
    view: int | None = None


def name_of(step: object) -> str:
    return printable(getattr(step, "__name__", type(step).__name__))


def moves_labels(stage: Stage) -> bool:
    return moves_pixels(stage.steps) if isinstance(stage, Fused) else stage.albumentations is not None


def stages_for(
    given: Sequence[Any], released: Sequence[Any], decoder: Decoder
) -> tuple[tuple[Stage, ...], tuple[tuple[Stage, ...], ...], tuple[Placement, ...]]:
    """Returns the stages before any `Views`, those of each view, and where each step runs.

    `released` is what `as_released` makes of `given`. A list of stages always begins with a fused one.
    """
    pipelines = given[-1].pipelines if given and isinstance(given[-1], Views) else ()
    shared = _Grouper(decoder, Input(), itertools.count(DRAW_SPACING, DRAW_SPACING))
    taken = 0
    for step, old in zip(given[:-1] if pipelines else given, released, strict=False):
        shared.add(step, taken if isinstance(old, ReleasedGeometric) else None)
        taken += old._draws if isinstance(old, ReleasedGeometric) else 0
    views = [_Grouper(decoder, shared.input, shared.first_draws, n) for n in range(len(pipelines))]
    for view, pipeline in zip(views, pipelines, strict=True):
        for step in flattened([pipeline]):
            view.add(step)
    placements = tuple(placement for each in (shared, *views) for placement in each.placements)
    return tuple(shared.stages), tuple(tuple(view.stages) for view in views), placements


class _Grouper:
    """Builds the stages of one list of steps."""

    def __init__(
        self, decoder: Decoder, given: Input, first_draws: Iterator[int], view: int | None = None
    ) -> None:
        self.stages: list[Stage] = [Fused(decoder)]
        self.placements: list[Placement] = []
        #: What the next step will be given.
        self.input = given
        self.first_draws = first_draws
        self._decoder, self._view = decoder, view
        self._gates: Gates = ()
        #: Whether the next step will be given floats, and whether the last fused stage is.
        self._floats = self._stage_floats = given.dtype not in ("uint8", None)

    def add(self, given: Any, first_draw: int | None = None) -> None:
        """Adds a step. One that the release ran on the kernel comes with the place of its draws."""
        if isinstance(given, Views):
            raise ConfigError("map_image: Views must be the last step. Put later steps into its pipelines.")
        try:
            if (translation := translated(given, self.input)).unfolded:
                reasons = [self._add_translated(one, Translation((one,)), None) for one in translation.steps]
                reason = next(filter(None, reasons), None)
            else:
                reason = self._add_translated(given, translation, first_draw)
        except UntranslatableError as error:
            if isinstance(given, RandomApply):
                return self._add_gated(given)
            reason = str(error)
            runner = Albumentations(given, next(self.first_draws)) if is_albumentations(given) else None
            self.stages.append(Foreign(_callable(given), self._gates, self.input.form, runner))
            name = torchvision_name(given)
            self._floats = name != "ToPILImage" and (self._floats or name in ("ToDtype", "Normalize"))
            self.input = Input(None, None)
        self.placements.append(Placement(name_of(given), reason, self._view))

    def _add_gated(self, step: RandomApply) -> None:
        outer, before = self._gates, self.input
        self._gates = (*outer, (next(self.first_draws), step.p))
        for inner in flattened(step.transforms):
            if isinstance(inner, ToFloat | Normalize):
                raise ConfigError(
                    f"RandomApply: {name_of(inner)} would convert only some rows of a batch. Put it after it."
                )
            self.add(inner)
        self._gates, self.input = outer, before if self.input == before else Input(None, None)

    def _add_translated(self, given: Any, translation: Translation, first_draw: int | None) -> str | None:
        """Returns why the step runs in NumPy rather than on the kernel, if it does."""
        last = self.stages[-1]
        if isinstance(last, Fused) and last.gates == self._gates:
            joins, floats = _joins(translation.steps, last), self._stage_floats
        else:
            joins, floats = False, self._floats
        if not joins:
            floats, last = self._floats, Fused(self._decoder, gates=self._gates)
        assert isinstance(last, Fused)
        built_in = isinstance(given, Step)
        if floats and translation.needs > Needs.PIXELS:
            raise UntranslatableError(_AFTER_FLOATS)
        if built_in and not joins and self._is_normalized() and _recolours(translation.steps):
            raise ConfigError(
                f"map_image: {name_of(given)} needs colours from 0 to 1. Put it before Normalize."
            )

        part = Fused(self._decoder, needs=translation.needs, original=None if built_in else Original(given))
        for step in translation.steps:
            first = (
                next(self.first_draws) if first_draw is None and isinstance(step, Primitive) else first_draw
            )
            if self.input.form in ("tensor", "tv_image") and isinstance(step, Primitive):
                [step] = rewritten([step], _on_tensor)
            part, last = _then(part, step, first), _then(last, step, first)
            self._follow(step)
        # Once the stage has set the form itself, it has been checked above.
        needs = min(translation.needs, Needs.LEVELS) if last.form == "pil" else translation.needs
        last = replace(last, parts=(*last.parts, part), needs=max(last.needs, needs))
        self.stages[len(self.stages) - joins :] = [last]
        self._stage_floats = floats
        moves = any(isinstance(step, Primitive) and not _only_erases(step) for step in translation.steps)
        return _AFTER_FLOATS if floats and moves else None

    def _follow(self, step: object) -> None:
        form = _form_after(step, self.input.form)
        if isinstance(step, ToFloat | Normalize):
            self.input, self._floats = Input(form, step.dtype), True
        else:
            self.input = Input(form, self.input.dtype)

    def _is_normalized(self) -> bool:
        last = self.stages[-1]
        return isinstance(last, Fused) and last.conversion is not None and not _only_scales(last.conversion)


def _form_after(step: object, form: str | None) -> str | None:
    if isinstance(step, ToForm) and not step.keeps_tv_image:
        return step.form
    if isinstance(step, ToForm | ToFloat | Normalize):
        return "tv_image" if form == "tv_image" else "tensor"
    return form


def _then(stage: Fused, step: Any, first_draw: Any) -> Fused:
    """Returns the stage with one more step, which must be able to join it."""
    stage = replace(stage, form=_form_after(step, stage.form))
    if isinstance(step, ToForm):
        return stage
    if isinstance(step, ToFloat | Normalize):
        cut = len(stage.steps) - stage.erasing
        erasures = rewritten(stage.steps[cut:], lambda erase: _converted(erase, step))
        conversion = (stage.conversion or Conversion()).then(step)
        return replace(stage, steps=(*stage.steps[:cut], *erasures), conversion=conversion)
    late = stage.conversion is not None and _only_erases(step)
    if stage.conversion and not late:
        [step] = rewritten([step], _on_floats)
    steps, first_draws = (*stage.steps, step), (*stage.first_draws, first_draw)
    return replace(stage, steps=steps, first_draws=first_draws, erasing=stage.erasing + late)


def _joins(steps: Sequence[Any], stage: Fused) -> bool:
    """Whether the steps give the same result as part of the stage, ahead of its conversion if need be."""
    conversion = stage.conversion
    moved_ahead = [step for step in steps if isinstance(step, Primitive) and not _only_erases(step)]
    if conversion is None or not moved_ahead:
        return True
    return not stage.erasing and all(_commutes(leaf, conversion) for leaf in leaves(moved_ahead))


def _commutes(step: Any, conversion: Conversion) -> bool:
    if isinstance(step, ReleasedGeometric):
        return commutes(step, conversion)
    if isinstance(step, Blur | Erase):
        return isinstance(step, Blur)
    if isinstance(step, Adjust | Letterbox):
        return _only_scales(conversion)
    fills = hasattr(step, "fill") and getattr(step, "padding_mode", "constant") == "constant"
    return commutes(step, conversion) and not (fills and (any(step.fill) or any(conversion.shift)))


def _only_scales(conversion: Conversion) -> bool:
    """Whether a conversion gives floats from 0 to 1."""
    return set(conversion.scale) == set(Conversion().scale) and not any(conversion.shift)


def _only_erases(step: Primitive) -> bool:
    return all(isinstance(leaf, Erase) for leaf in leaves([step]))


def _recolours(steps: Sequence[Any]) -> bool:
    return any(isinstance(leaf, Adjust | Letterbox) for leaf in leaves(steps))


def _on_tensor(step: Any) -> Primitive:
    return (
        replace(step, operation="exact_hue") if isinstance(step, Adjust) and step.operation == "hue" else step
    )


def _on_floats(step: Any) -> Primitive:
    """Returns the step that does to levels what this one would do to floats from 0 to 1."""
    if not isinstance(step, Adjust):
        return step
    amount = Amount.among(255 * value for value in step.amount.values) if step.on_own_scale else step.amount
    return Adjust(step.operation, amount, rounds=True)


def _converted(erase: Erase, step: ToFloat | Normalize) -> Erase:
    """Returns the erasure that does after a conversion what this one does before it."""
    if isinstance(step, ToFloat):
        return erase
    try:
        mean, std = np.subtract(erase.mean, step.mean) / step.std, np.divide(erase.std, step.std)
    except ValueError:
        raise ConfigError(
            "map_image: RandomErasing and Normalize are for different numbers of channels."
        ) from None
    return replace(erase, mean=tuple(mean.tolist()), std=tuple(std.tolist()))


def _callable(step: Any) -> Callable[[Any], Any]:
    # A class such as `torch.FloatTensor` is a function of an image, unless its instances are the transforms.
    if isinstance(step, type) and (
        issubclass(step, Step) or any("__call__" in vars(each) for each in step.__mro__)
    ):
        raise ConfigError(f"map_image: {name_of(step)} is a class. Pass an instance: {name_of(step)}(...).")
    if not callable(step):
        hint = f' To name the column, pass column="{printable(step)}".' if isinstance(step, str) else ""
        raise ConfigError(
            "map_image: a step is one of stoker.image's, a torchvision transform or a function of a PIL "
            f"image, not {printable(repr(step))}.{hint}"
        )
    return step
