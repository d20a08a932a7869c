"""A fit's finished work, in one HDF5 file that is replaced atomically."""

import hashlib
import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import OptionError, ReadError
from ..io import records
from ..io.atomic import new_hdf5, replacing

FORMAT = "streampca-checkpoint"
VERSION = 1


def digest(items: Iterable[Any]) -> str:
    """A hash of nested values, arrays and functions. It reveals none of them."""
    state = hashlib.sha256()

    def add(item: Any) -> None:
        if isinstance(item, tuple | list):
            for inner in item:
                add(inner)
        elif isinstance(item, np.ndarray) and item.dtype != object:
            state.update(item.tobytes())
        elif hasattr(item, "__code__"):
            cells = [cell.cell_contents for cell in item.__closure__ or ()]
            code = item.__code__
            plain = [
                c
                for c in (*code.co_consts, *cells)
                if isinstance(c, int | float | str | np.ndarray)
            ]
            add([item.__qualname__, code.co_code, code.co_names, plain, item.__defaults__])
        else:
            state.update(pickle.dumps(item, 4) if callable(item) else repr(item).encode())
        state.update(b"\0")

    for item in items:
        add(item)
    return state.hexdigest()


class Checkpoint:
    """Named entries. `identity` holds a digest of each thing that must not change between runs."""

    def __init__(self, path: Path, identity: dict[str, str], kinds: Iterable[type]) -> None:
        self.path, self.identity = path, identity
        self.entries: dict[str, Any] = self._load(tuple(kinds)) if path.exists() else {}

    def _load(self, kinds: tuple[type, ...]) -> dict[str, Any]:
        import h5py

        again = "remove it, or give another path, to start afresh"
        try:
            with h5py.File(self.path, "r") as file:
                if file.attrs["format"] != FORMAT:
                    raise KeyError("format")
                if (version := file.attrs["format_version"]) > VERSION:
                    raise OptionError(
                        f"{self.path} has checkpoint format {version}, newer than {VERSION}; upgrade streampca"
                    )
                for what, expected in self.identity.items():
                    if file.attrs[what] != expected:
                        raise OptionError(
                            f"{self.path} is the checkpoint of a fit with other {what}; {again}"
                        )
                entries = file["entries"]
                return {
                    name: records.read(entries, name, kinds) for name in [*entries, *entries.attrs]
                }
        except OptionError:
            raise
        except (OSError, KeyError, TypeError, ValueError):
            raise ReadError(
                f"{self.path} is not a streampca checkpoint, or is damaged; {again}"
            ) from None

    def save(self) -> None:
        file: Any
        with replacing(self.path, durable=True) as draft, new_hdf5(draft) as file:
            file.attrs.update({"format": FORMAT, "format_version": VERSION, **self.identity})
            group = file.create_group("entries")
            for name, value in self.entries.items():
                records.write(group, name, value)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        for draft in (
            self.path.parent.iterdir() if self.path.parent.is_dir() else ()
        ):  # left by a kill
            if draft.name.startswith(f".{self.path.name[:100]}.") and draft.suffix == ".partial":
                draft.unlink()
