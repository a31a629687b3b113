"""Pickling between a loader and its workers. Large arrays travel beside the pickle, uncopied."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import cloudpickle
import pyarrow as pa

from stoker.core.errors import describe

#: Smaller buffers go inside the pickle.
_OUT_OF_BAND = 1 << 14
#: Classes that went to workers by value, under their id here. Instances come back as these very classes.
_sent_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received_classes: dict[type, int] = {}
_registry_lock = threading.Lock()
_MEMOISED = type(functools.cache(print))


class Pickled(NamedTuple):
    data: bytes
    buffers: list[Any]

    def open(self) -> Any:
        return pickle.loads(self.data, buffers=self.buffers)

    def size(self) -> int:
        return len(self.data) + sum(map(len, self.buffers))


class WorkerTraceback(Exception):
    """Where in a worker an exception was raised. It is that exception's cause."""


class UnpicklableError(Exception):
    """Stands for an exception that could not leave its worker."""


class _Memoised:
    """A script's function under `functools.cache`, the usual way to load a model once in each worker."""

    def __setstate__(self, state: tuple[Any, dict[str, Any]]) -> None:
        self._function = functools.lru_cache(**state[1])(state[0])

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._function(*arguments, **options)

    def __get__(self, owner: object, kind: object = None) -> Any:
        return self._function.__get__(owner, kind)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_function"), name)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, buffers: list[Any] | None) -> None:
        def set_aside(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if buffers is None or len(view) < _OUT_OF_BAND:
                return True
            buffers.append(view)
            return False

        super().__init__(file, protocol=5, buffer_callback=set_aside)
        self.classes: list[type] = []

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type) and obj in _received_classes:
            return _sent_class, (_received_classes[obj],)
        if isinstance(obj, BaseException) and obj.__traceback__ is not None:
            return _reduce_error(obj)
        if type(obj) is _MEMOISED and (obj.__module__ == "__main__" or "<locals>" in obj.__qualname__):
            # It pickles by a name that a worker does not have. Its function may call it, so it is made first.
            return _Memoised, (), (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, pa.Array) and obj.get_total_buffer_size() > 2 * obj.nbytes + _OUT_OF_BAND:
            # A slice would be pickled with all of the array that it was cut from.
            return pa.concat_arrays([obj]).__reduce_ex__(5)
        torch = sys.modules.get("torch")
        if torch is not None and type(obj) is getattr(torch, "Tensor", None):
            # torch's own way goes through torch.save, which is far slower.
            with contextlib.suppress(TypeError, RuntimeError):
                return torch.from_numpy, (obj.numpy(),)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented:
            self.classes.append(obj)
        return reduced


def _sent_class(key: int) -> type:
    return _sent_classes[key]


def _reduce_error(error: BaseException) -> tuple[Any, ...]:
    text, trace = "".join(traceback.format_exception(error)), error.__traceback__
    try:
        pickled = wrap(error.with_traceback(None), in_one_piece=True).data
    except Exception:
        pickled = b""
    finally:
        error.__traceback__ = trace
    return _restore_error, (pickled, describe(error), text)


def _restore_error(pickled: bytes, description: str, text: str) -> BaseException:
    error: BaseException = UnpicklableError(description)
    with contextlib.suppress(Exception):
        # An exception with its own __init__ may come back with another message.
        if describe(restored := pickle.loads(pickled)) == description:
            error = restored
    error.__cause__ = WorkerTraceback(f"\n\n{text}")
    return error


def wrap(value: Any, *, in_one_piece: bool = False) -> Pickled:
    file, buffers = io.BytesIO(), list[Any]()
    _Pickler(file, None if in_one_piece else buffers).dump(value)
    return Pickled(file.getvalue(), buffers)


class PickledProgram:
    """The program, pickled once for all workers."""

    def __init__(self, program: Any) -> None:
        self._program = program
        self._by_value: set[str] = set()
        self.data = self._pickle()

    def _pickle(self) -> bytes:
        file = io.BytesIO()
        pickler = _Pickler(file, None)
        with _registry_lock, contextlib.ExitStack() as stack:
            for name in self._by_value - cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            pickler.dump(self._program)
        self._classes = {id(kind): kind for kind in pickler.classes}
        _sent_classes.update(self._classes)
        pickler.dump(self._classes)
        return file.getvalue()

    def send_by_value(self, missing: str, tried: bytes) -> bool:
        """Packs a module that workers cannot import, as one loaded from a path. False if that is no help."""
        names = set(_loaded_under(missing)) - self._by_value
        if names:
            self._by_value |= names
            self.data = self._pickle()
        return self.data is not tried


def _loaded_under(package: str) -> Iterable[str]:
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{package}.") and getattr(module, "__name__", None) == name:
            yield name


def load_program(data: bytes) -> Any:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    program = unpickler.load()
    _received_classes.update({kind: key for key, kind in unpickler.load().items()})
    return program
