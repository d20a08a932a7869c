"""A fit's finished work, in one HDF5 file that is replaced atomically."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from ..errors import OptionError, ReadError, StreamPCAError
from ..io import records
from ..io.atomic import drafts_of, new_hdf5, replacing

FORMAT = "streampca-checkpoint"
VERSION = 1

_CONSTANTS = int | float | str | tuple | np.ndarray | np.generic


def _pieces(item: Any) -> Iterator[bytes]:
    """Bytes that are the same in every process. A function is its code and its constants."""
    if isinstance(item, FunctionType):
        named = [item.__globals__.get(name) for name in item.__code__.co_names]
        captured = [cell.cell_contents for cell in item.__closure__ or ()]
        constants = [value for value in named + captured if isinstance(value, _CONSTANTS)]
        item = [item.__code__, constants, item.__defaults__, item.__kwdefaults__]
    elif isinstance(item, CodeType):
        item = [item.co_code, item.co_names, item.co_consts]
    elif isinstance(item, partial):
        item = [item.func, item.args, item.keywords]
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
    elif callable(item):
        import cloudpickle

        yield cloudpickle.dumps(item)
    else:
        yield repr(item).encode()
    yield b"\0"


def digest(items: Iterable[Any]) -> str:
    """A hash of nested values, arrays and functions. It reveals none of them."""
    state = hashlib.sha256()
    for item in items:
        for piece in _pieces(item):
            state.update(piece)
    return state.hexdigest()


class Checkpoint:
    """Named entries, kept on disk alone, so that a value may change after it is written.

    `identity` holds a digest of each thing that must not change between runs, and `kinds` the
    classes that entries are made of.
    """

    def __init__(self, path: Path, identity: dict[str, str], kinds: Iterable[type]) -> None:
        self.path, self.identity, self.kinds = path, identity, tuple(kinds)

    def _check(self, attrs: Any) -> None:
        if attrs["format"] != FORMAT:
            raise KeyError("format")
        if (version := attrs["format_version"]) > VERSION:
            raise OptionError(
                f"{self.path} has checkpoint format {version}, newer than {VERSION}; "
                "upgrade streampca"
            )
        for what, expected in self.identity.items():
            if attrs[what] != expected:
                raise OptionError(
                    f"{self.path} is the checkpoint of a fit with other {what}; "
                    "remove it, or give another path, to start afresh"
                )

    @contextmanager
    def _damage_reported(self) -> Iterator[None]:
        try:
            yield
        except StreamPCAError:
            raise
        except (OSError, KeyError, TypeError, ValueError, RuntimeError):
            raise ReadError(
                f"{self.path} is not a streampca checkpoint, or is damaged; "
                "give another path, or remove it, to start afresh"
            ) from None

    @contextmanager
    def _entries(self) -> Iterator[Any]:
        """The groups in the file, once it is known to be this fit's."""
        import h5py

        if not self.path.exists():
            yield {}
            return
        with ExitStack() as stack:
            with self._damage_reported():
                file = stack.enter_context(h5py.File(self.path, "r"))
                self._check(file.attrs)
            yield file

    def read(self, name: str) -> Any:
        """None if there is no such entry."""
        with self._entries() as entries, self._damage_reported():
            return records.read(entries[name], "value", self.kinds) if name in entries else None

    def write(self, name: str, value: Any, forget: Sequence[str] = ()) -> None:
        with (
            replacing(self.path, durable=True) as draft,
            new_hdf5(draft) as file,
            self._entries() as entries,
        ):
            file.attrs.update({"format": FORMAT, "format_version": VERSION, **self.identity})
            for other in set(entries) - {name, *forget}:
                file.copy(entries[other], other)
            records.write(file.create_group(name), "value", value)

    def remove(self) -> None:
        for path in (self.path, *drafts_of(self.path)):
            path.unlink(missing_ok=True)
