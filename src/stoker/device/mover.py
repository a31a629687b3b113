"""Moves batches to a device, and finishes their images there.

`send` runs a batch ahead of the loop, on a thread of its own, and queues its work on a side stream.
`receive` runs in the loop's thread, and orders the loop's stream after that work. It never waits for the GPU.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
import threading
from collections.abc import Callable, Container, Iterator, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from stoker.core.errors import ConfigError, describe, printable, quoted
from stoker.device.decode import decode_batch, require_decoder
from stoker.device.encoded import Undecoded
from stoker.device.plan import KEYS, LEVELS, Left
from stoker.image.conversion import Conversion
from stoker.image.effects import filling_of
from stoker.image.geometry import Patch
from stoker.table.to_torch import to_tensor

_PLAIN = frozenset({str, bytes, int, float, bool, type(None)})
#: NumPy lacks some of torch's types, so values are copied as integers of the same size.
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
#: Loaders on one device share its side stream. nvJPEG writes into that stream's memory from another, so it
#: must not start while a second loader is queueing work on a block that it has just freed.
_send_locks: dict[torch.device, threading.Lock] = {}
os.register_at_fork(after_in_child=_send_locks.clear)


@dataclasses.dataclass
class Sent:
    batch: Any = None
    #: The tensors that were made on the side stream, and the point at which they are complete.
    tensors: list[torch.Tensor] = dataclasses.field(default_factory=list)
    event: Any = None
    #: Whether it holds something that only the loop's own stream can move safely.
    unfinished: bool = False


class Mover:
    """Made in the loop's thread, since "cuda" means the current device of the thread that says it."""

    def __init__(self, device: Any, left: dict[str, Left]) -> None:
        self._left = left
        self._erased = frozenset(name for name, work in left.items() if work.erasing)
        #: Without the loader's `device`, only the columns that are decoded on one go there.
        self._moves_all = device is not None
        decoders = {work.decoder for work in left.values() if work.decoder}
        if decoders:
            require_decoder()
        self._device = _the_device([*decoders, *([] if device is None else [device])])
        self._is_cuda = self._device.type == "cuda"

    def send(self, batch: Any) -> Sent:
        sent = Sent()
        with _send_locks.setdefault(self._device, threading.Lock()), self._on_side_stream(sent):
            sent.batch = _mapped(batch, "", functools.partial(self._send, sent), self._erased)
        return sent

    def receive(self, sent: Sent) -> Any:
        if self._is_cuda:
            stream = torch.cuda.current_stream(self._device)
            stream.wait_event(sent.event)
            for tensor in sent.tensors:
                # Or its memory would go to a later batch as soon as it is dropped, under queued kernels.
                tensor.record_stream(stream)
        return _mapped(sent.batch, "", self._finish, self._erased) if sent.unfinished else sent.batch

    @contextlib.contextmanager
    def _on_side_stream(self, sent: Sent) -> Iterator[None]:
        if not self._is_cuda:
            yield
            return
        # The device comes first: a thread starts on GPU 0, and leaving a stream would open a context there.
        with torch.cuda.device(self._device), torch.cuda.stream(stream := _side_stream(self._device)):
            yield
            sent.event = stream.record_event()

    def _send(self, sent: Sent, name: str, value: Any) -> Any:
        if name in self._erased and isinstance(value, Mapping):
            images = self._send(sent, name, value[LEVELS])
            is_done = bool(sent.tensors) and images is sent.tensors[-1]
            return self._with_erasures(name, images, value[KEYS]) if is_done else value
        if isinstance(value, Undecoded):
            value = decode_batch(name, value, self._device)
        elif not self._moves_all:
            return value
        elif not _is_plain_tensor(value):
            sent.unfinished = sent.unfinished or _moves_itself(value)
            return value
        elif self._is_cuda:
            # torch keeps a pinned buffer from reuse until the copies that were queued from it are done.
            value = _pinned(value).to(self._device, non_blocking=True)
        elif self._device.type != "cpu":
            # Other backends are not all safe to use from two threads.
            sent.unfinished = True
            return value
        value = self._converted(name, value)
        sent.tensors.append(value)
        return value

    def _finish(self, name: str, value: Any) -> Any:
        if name in self._erased and isinstance(value, Mapping):
            return self._with_erasures(name, self._finish(name, value[LEVELS]), value[KEYS])
        if not _moves_itself(value):
            return value
        if not isinstance(value, torch.Tensor):
            return value.to(self._device)
        _check_type(name, value, self._device)
        is_levels = value.is_cpu and self._device.type not in ("cpu", "cuda")
        return self._converted(name, value.to(self._device)) if is_levels else value.to(self._device)

    def _converted(self, name: str, levels: torch.Tensor) -> torch.Tensor:
        conversion = self._left[name].conversion if name in self._left else None
        if conversion is None:
            return levels
        scale, shift = _factors(conversion, levels.shape[-3], levels.device)
        # Two roundings, as on the host. A fused multiply-add would give other last bits.
        return torch.mul(levels, scale).add_(shift).to(getattr(torch, conversion.dtype))

    def _with_erasures(self, name: str, images: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
        """Erases in place what the host would have, with the same values."""
        stage = self._left[name].erasing
        assert stage is not None
        channels, height, width = images.shape[1:]
        patches = [
            (row, patch)
            for row, key in enumerate(keys.numpy().view(np.uint64).tolist())
            for patch in stage.moves((height, width), key)[1]
            if isinstance(patch, Patch)
        ]
        if not patches:
            return images
        fillings = [filling_of(patch, channels, stage.dtype) for _, patch in patches]
        # One copy to the device for all patches.
        values = to_tensor(np.concatenate([filling.ravel() for filling in fillings]))
        values = (_pinned(values) if self._is_cuda else values).to(self._device, non_blocking=self._is_cuda)
        pieces = values.split([filling.size for filling in fillings])
        for (row, patch), filling, piece in zip(patches, fillings, pieces, strict=True):
            images[row, :, patch.rows, patch.columns] = piece.view(filling.shape)
        return images


def _is_plain_tensor(value: Any) -> bool:
    is_dense = type(value) is torch.Tensor and value.is_cpu and value.layout == torch.strided
    return is_dense and not (value.requires_grad or value.is_quantized or value.is_nested)


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    """`pin_memory` would refuse an expanded tensor, and start an OpenMP team on each thread that calls it."""
    pinned = torch.empty_like(tensor, pin_memory=True)
    kind = _INTEGERS.get(tensor.element_size(), tensor.dtype)
    np.copyto(pinned.view(kind).numpy(), tensor.resolve_conj().resolve_neg().view(kind).numpy())
    return pinned


def _check_type(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if device.type == "mps" and tensor.dtype in (torch.float64, torch.complex128):
        kind, subject = str(tensor.dtype).removeprefix("torch."), quoted([name])
        raise ConfigError(
            f"{f'Column {subject}' if name else 'The batch'} is {kind}, which Apple's mps does not have. "
            'Make it float32 with .map_batches() or .stack(dtype="float32"), or leave it out with .select().'
        )


def _the_device(names: list[Any]) -> torch.device:
    devices = set(map(_usable, names))
    if len(devices) > 1:
        raise ConfigError(
            f"A loader works with one device, but map_image and the loader name {quoted(names)}. "
            "Give them the same one."
        )
    return devices.pop()


def _usable(name: Any) -> torch.device:
    try:
        # An empty tensor tells both whether the device is there and which index a bare "cuda" stands for.
        return torch.empty(0, device=torch.device(name)).device
    except (RuntimeError, TypeError, AssertionError, ImportError) as error:
        cause = printable(describe(error).splitlines()[0])
        raise ConfigError(
            f"device={printable(repr(name))} cannot be used here ({cause}). "
            'Pass a device that this machine has, such as "cpu", or leave it out.'
        ) from error


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """One for all loaders and epochs, because torch keeps freed memory for the stream that it came from."""
    return torch.cuda.Stream(device)


@functools.cache
def _factors(conversion: Conversion, channels: int, device: torch.device) -> torch.Tensor:
    conversion = conversion.for_channels(channels)
    factors = torch.tensor([conversion.scale, conversion.shift], dtype=torch.float32, device=device)
    return factors[..., None, None]


def _moves_itself(value: Any) -> bool:
    return callable(getattr(type(value), "to", None))


def _mapped(value: Any, name: str, change: Callable[[str, Any], Any], whole: Container[str] = ()) -> Any:
    """Applies `change` to all that `value` holds, in containers of the same types. `whole` is not opened."""

    def inner(key: object, member: Any) -> Any:
        return _mapped(member, f"{name}.{key}" if name else str(key), change, whole)

    # A PackedSequence is a tuple, but keeps one of its tensors on the CPU.
    if name in whole or isinstance(value, Undecoded) or _moves_itself(value):
        return change(name, value)
    if isinstance(value, Mapping):
        members = {key: inner(key, member) for key, member in value.items()}
        if type(value) is dict or not isinstance(value, MutableMapping):
            return members
        value = copy.copy(value)
        for key, member in members.items():
            value[key] = member
    elif isinstance(value, list | tuple) and not _PLAIN.issuperset(map(type, value)):
        items = list(map(inner, getattr(value, "_fields", range(len(value))), value))
        return getattr(value, "_make", type(value))(items)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, inner(field.name, getattr(value, field.name)))
    return value
