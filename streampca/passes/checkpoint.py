"""A fit's finished work, in one HDF5 file that is replaced atomically."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import OptionError, ReadError, StreamPCAError
from ..storage.atomic import drafts_of
from ..storage.hdf5 import records
from ..storage.hdf5.sealed import reading_sealed, writing_sealed

FORMAT = "streampca-checkpoint"
VERSION = 2


@dataclass(eq=False)
class Checkpoint:
    """Named entries, kept on disk alone, so that a value may change after it is written.

    `identity` holds a digest of each thing that must not change between runs, and
    `format_1_identity` gives those that format 1 computed in another way.
    """

    path: Path
    identity: Mapping[str, str]
    format_1_identity: Callable[[], Mapping[str, str]]
    schema: records.Schema

    def _check(self, attrs: Mapping) -> None:
        if attrs["format"] != FORMAT:
            raise KeyError("format")
        if (version := attrs["format_version"]) > VERSION:
            raise OptionError(
                f"{self.path} has checkpoint format {version}, newer than {VERSION}; "
                "upgrade streampca"
            )
        older = self.format_1_identity() if version == 1 else {}
        for what, expected in {**self.identity, **older}.items():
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
        except OSError, KeyError, TypeError, ValueError, RuntimeError:
            raise ReadError(
                f"{self.path} is not a streampca checkpoint, or is damaged; "
                "give another path, or remove it, to start afresh"
            ) from None

    @contextmanager
    def _entries(self) -> Iterator[Mapping]:
        """The groups in the file, once it is known to be this fit's."""
        if not self.path.exists():
            yield {}
            return
        with ExitStack() as stack:
            with self._damage_reported():
                file = stack.enter_context(reading_sealed(self.path, FORMAT))
                self._check(file.attrs)
            yield file

    def read(self, name: str) -> Any:
        """None if there is no such entry."""
        with self._entries() as entries, self._damage_reported():
            if name not in entries:
                return None
            return records.build(records.read_tree(entries[name])["value"], self.schema)

    def write(self, name: str, value: object, forget: Sequence[str] = ()) -> None:
        with writing_sealed(self.path, FORMAT) as file, self._entries() as entries:
            file.attrs.update({"format": FORMAT, "format_version": VERSION, **self.identity})
            for other in set(entries) - {name, *forget}:
                file.copy(entries[other], other)
            records.write(file.create_group(name), "value", value, self.schema)

    def remove(self) -> None:
        for path in (self.path, *drafts_of(self.path)):
            path.unlink(missing_ok=True)
