"""Pickling between a loader and its workers. Large arrays travel beside the pickle, uncopied."""

from __future__ import annotations

import contextlib
import functools
import gc
import io
import mmap
import os
import pickle
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import pyarrow as pa

from stoker.core.errors import describe
from stoker.executors import module_state
from stoker.table.tensors import is_tensor

#: Smaller buffers go inside the pickle.
_OUT_OF_BAND = 1 << 14
#: Classes that have no importable name travel as their id in the loader's process, so that their instances
#: stay instances of the very same class. A fork has them at the same address, and others are sent a copy.
_classes_by_id: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_received_classes: dict[type, int] = {}
#: In a fork: whether each class that it has pickled was inherited.
_inherited_classes: dict[type, bool] = {}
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
    """`is_shared` tells whether the other process has a class at the same address."""

    def __init__(
        self, file: io.BytesIO, buffers: list[Any] | None, is_shared: Callable[[type], bool] | None = None
    ) -> None:
        def set_aside(buffer: pickle.PickleBuffer) -> bool:
            view = buffer.raw()
            if buffers is None or len(view) < _OUT_OF_BAND:
                return True
            buffers.append(view)
            return False

        super().__init__(file, protocol=5, buffer_callback=set_aside)
        self._is_shared = is_shared
        self.classes: list[type] = []
        #: The exceptions, classes and functions that it has met.
        self.met: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        # A function's rows may hold thousands of arrays, and the checks below take longer than pickling one.
        if type(obj) is np.ndarray:
            return NotImplemented
        if isinstance(obj, BaseException | type | FunctionType):
            self.met.append(obj)
        if isinstance(obj, type) and obj in _received_classes:
            return _class_with_id, (_received_classes[obj], obj.__name__)
        if isinstance(obj, BaseException) and obj.__traceback__ is not None:
            return _reduce_error(obj, self._is_shared)
        if type(obj) is _MEMOISED and (obj.__module__ == "__main__" or "<locals>" in obj.__qualname__):
            # It pickles by a name that a worker does not have. Its function may call it, so it is made first.
            return _Memoised, (), (obj.__wrapped__, obj.cache_parameters())
        if isinstance(obj, pa.Array) and obj.get_total_buffer_size() > 2 * obj.nbytes + _OUT_OF_BAND:
            # A slice would be pickled with all of the array that it was cut from.
            return pa.concat_arrays([obj]).__reduce_ex__(5)
        torch = sys.modules.get("torch")
        if torch is not None and is_tensor(obj):
            # torch's own way goes through torch.save, which is far slower.
            with contextlib.suppress(TypeError, RuntimeError):
                if type(obj) is torch.Tensor:
                    return torch.from_numpy, (obj.numpy(),)
                if type(obj).__module__.startswith("torchvision.tv_tensors."):
                    return _tv_tensor, (obj.as_subclass(torch.Tensor), type(obj), vars(obj))
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented:
            if self._is_shared and self._is_shared(obj):
                return _class_with_id, (id(obj), obj.__name__)
            self.classes.append(obj)
        return reduced


def _tv_tensor(plain: Any, kind: type, attributes: dict[str, Any]) -> Any:
    tensor = plain.as_subclass(kind)
    vars(tensor).update(attributes)
    return tensor


def is_inherited(kind: type) -> bool:
    """In a fork, whether the class is the parent's. The collector lists only what was made after the fork."""
    if kind not in _inherited_classes:
        _inherited_classes[kind] = not any(value is kind for value in gc.get_objects())
    return _inherited_classes[kind]


def _class_with_id(key: int, name: str) -> type:
    if key not in _classes_by_id:
        every: list[type] = [object]
        for kind in every:
            children: list[type] = type.__subclasses__(kind)
            every += [child for child in children if child.__base__ is kind]
        _classes_by_id.update({id(kind): kind for kind in every if id(kind) == key and kind.__name__ == name})
    return _classes_by_id[key]


def _reduce_error(error: BaseException, is_shared: Callable[[type], bool] | None) -> tuple[Any, ...]:
    text, trace = "".join(traceback.format_exception(error)), error.__traceback__
    try:
        _Pickler(file := io.BytesIO(), None, is_shared).dump(error.with_traceback(None))
        pickled = file.getvalue()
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


def wrap(
    value: Any, is_shared: Callable[[type], bool] | None = None, met: list[Any] | None = None
) -> Pickled:
    """Pickles a job or its result. The exceptions, classes and functions that it holds are added to `met`."""
    file, buffers = io.BytesIO(), list[Any]()
    pickler = _Pickler(file, buffers, is_shared)
    pickler.dump(value)
    if met is not None:
        met += pickler.met
    return Pickled(file.getvalue(), buffers)


class _ProgramPickler(_Pickler):
    """With `local`, mapped files are sent by name."""

    def __init__(self, file: io.BytesIO, local: bool) -> None:
        super().__init__(file, None)
        self._local = local

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ModuleType):
            self.met.append(obj)
        if self._local and isinstance(obj, np.ndarray) and (view := _view_of_file(obj)):
            return _map_file, view
        return super().reducer_override(obj)


def _view_of_file(array: np.ndarray[Any, Any]) -> tuple[Any, ...] | None:
    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    if not (isinstance(whole, np.memmap) and isinstance(whole.base, mmap.mmap) and array.size):
        return None
    # A copy-on-write mapping may hold changes that its file does not.
    if whole.mode == "c" or not (whole.filename and os.path.isfile(whole.filename)):
        return None
    mapping = (whole.filename, np.uint8, "r" if whole.mode == "r" else "r+", whole.offset, whole.nbytes)
    return (
        mapping,
        type(array),
        array.shape,
        array.dtype,
        array.ctypes.data - whole.ctypes.data,
        array.strides,
    )


def _map_file(mapping: tuple[Any, ...], kind: Any, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(*mapping), start, strides).view(kind)


def _dumps(value: Any, local: bool, classes: list[type]) -> bytes:
    pickler = _ProgramPickler(file := io.BytesIO(), local)
    pickler.dump(value)
    classes += pickler.classes
    return file.getvalue()


class PickledProgram:
    """The program and the variables of the user's modules, for workers that are fresh interpreters.

    `local` is whether the workers are on this machine.
    """

    def __init__(self, program: Any, *, local: bool) -> None:
        self._program, self._local = program, local
        self._by_value: set[str] = set()
        self.data = self._pickle()

    def refresh(self) -> None:
        """Pickles everything again. `data` stays the same object unless something has changed."""
        if (data := self._pickle()) != self.data:
            self.data = data

    def _pickle(self) -> bytes:
        pickler = _ProgramPickler(file := io.BytesIO(), self._local)
        with _registry_lock, contextlib.ExitStack() as stack:
            for name in self._by_value - cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            pickler.dump(self._program)
            classes = pickler.classes
            dumps = functools.partial(_dumps, local=self._local, classes=classes)
            state = module_state.collect(pickler.met, dumps)
            self._classes = {id(kind): kind for kind in classes}
            _classes_by_id.update(self._classes)
            pickler.dump(self._classes)
        return pickle.dumps((self._local, state)) + file.getvalue()

    def send_by_value(self, missing: str, tried: bytes) -> bool:
        """Includes a module that workers cannot import. Returns whether `data` now differs from `tried`."""
        names = set(_loaded_under(missing)) - self._by_value
        if names:
            self._by_value |= names
            self.data = self._pickle()
        return self.data is not tried


def _loaded_under(package: str) -> Iterable[str]:
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{package}.") and getattr(module, "__name__", None) == name:
            yield name


def load_program(data: bytes) -> tuple[Any, Callable[[], None]]:
    """Returns the program, and a function that sets its modules' variables again after another program."""
    file = io.BytesIO(data)
    local, state = pickle.load(file)
    set_variables = functools.partial(
        module_state.apply, state, functools.partial(_dumps, local=local, classes=[])
    )
    set_variables()
    unpickler = pickle.Unpickler(file)
    program = unpickler.load()
    _received_classes.update({kind: key for key, kind in unpickler.load().items()})
    return program, set_variables
