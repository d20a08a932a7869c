"""Hashes that tell whether a checkpoint is this fit's. They are the same in every process."""

import dis
import hashlib
import importlib
import site
import sys
import sysconfig
import uuid
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

_PLAIN = int | float | complex | str | bytes | range | np.generic | None
_CLASS_PLUMBING = {"__dict__", "__weakref__", "__slotnames__", "__firstlineno__", "_abc_impl"}
_CLASS_PLUMBING |= {"__annotate_func__", "__annotations_cache__"}


class Verbatim(bytes):
    """Bytes that are hashed as they are."""


def _pieces(item: object) -> Iterator[bytes]:
    if isinstance(item, CodeType):
        item = [item.co_code, item.co_names, item.co_consts]
    elif isinstance(item, dict):
        item = list(item.items())
    elif isinstance(item, frozenset):
        item = sorted(map(repr, item))
    if isinstance(item, tuple | list):
        for inner in item:
            yield from _pieces(inner)
    elif isinstance(item, np.ndarray):
        yield repr((item.dtype, item.shape)).encode()
        yield repr(item.tolist()).encode() if item.dtype == object else item.tobytes()
    else:
        yield item if isinstance(item, Verbatim) else repr(item).encode()
    yield b"\0"


def digest(items: Iterable[object]) -> str:
    """A hash of nested values and arrays. It reveals none of them."""
    state = hashlib.sha256()
    for item in items:
        for piece in _pieces(item):
            state.update(piece)
    return state.hexdigest()


def is_installed(module: ModuleType | None) -> bool:
    """Whether a module is Python's own or an installed package's, and so is known by its name."""
    if module is None or module.__name__ == "__main__":
        return False
    folders = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    file = getattr(module, "__file__", None)
    return file.startswith(folders) if file else module.__name__ in sys.builtin_module_names


def _installed_name(item: object) -> str | None:
    if isinstance(item, ModuleType):
        return item.__name__ if is_installed(item) else None
    module = sys.modules.get(getattr(item, "__module__", None) or "")
    name = getattr(item, "__qualname__", "")
    if module and name and is_installed(module):
        found = isinstance(item, type) or getattr(module, name, None) is item
        return f"{module.__name__}.{name}" if found else None
    return None


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _reached_by(function: FunctionType, names: list[str]) -> list[object]:
    """What it captured, the globals that it names, and the modules that it imports."""
    steps = [step for code in _codes(function.__code__) for step in dis.get_instructions(code)]
    imported = [step.argval for step in steps if step.opname == "IMPORT_NAME"]
    named = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    named &= function.__globals__.keys()
    return [
        [cell.cell_contents for cell in function.__closure__ or ()],
        {name: function.__globals__[name] for name in names if name in named},
        [importlib.import_module(name) for name in imported],
        [function.__defaults__, function.__kwdefaults__, vars(function)],
    ]


def _unfolded(item: Any, names: list[str], within: tuple[int, ...]) -> object:
    """As nested plain values. `names` are those that the functions on the way here mention."""
    if isinstance(item, _PLAIN | CodeType) or (type(item) is np.ndarray and item.dtype != object):
        return item
    if id(item) in within:
        return "cycle", within.index(id(item))
    if (callable(item) or isinstance(item, ModuleType)) and (name := _installed_name(item)):
        return "installed", name
    parts: Any
    if type(item) in (list, tuple):
        parts = item
    elif type(item) is dict:
        parts = item.items()
    elif isinstance(item, FunctionType):
        names = sorted({*names, *(name for c in _codes(item.__code__) for name in c.co_names)})
        parts = item.__code__, _reached_by(item, names)
    elif isinstance(item, ModuleType):
        settings = _PLAIN | dict | list | tuple | np.ndarray  # which getattr may reach unnamed
        parts = [
            (name, value)
            for name, value in vars(item).items()
            if name in names or (isinstance(value, settings) and not name.startswith("__"))
        ]
    elif isinstance(item, type):
        members = [pair for pair in vars(item).items() if pair[0] not in _CLASS_PLUMBING]
        # A dataclass's own records of its fields add nothing to the methods made from them.
        parts = item.__bases__, [pair for pair in members if "__dataclass_" not in pair[0]]
    elif isinstance(item, property):
        parts = [item.fget]
    elif hasattr(item, "__wrapped__") and _installed_name(type(item)):  # cached, compiled, static
        parts = [item.__wrapped__]
    elif isinstance(item, set | frozenset):
        parts = sorted(digest([_unfolded(each, names, within)]) for each in item)
    else:
        parts = item.__reduce_ex__(4) if not isinstance(item, np.ufunc) else repr(item)
        parts = [parts] if isinstance(parts, str) else parts
        parts = [list(part) if isinstance(part, Iterator) else part for part in parts]
    inside = (*within, id(item))
    return type(item).__name__, [_unfolded(part, names, inside) for part in parts]


def described(step: object) -> object:
    """A callable's code, with all that it captured or names, down through the functions it calls.

    One that cannot be followed matches nothing, so its fit is never resumed.
    """
    try:
        return _unfolded(step, [], ())
    except Exception:  # whatever a user's object raises when it is asked for its state
        return uuid.uuid4().hex
