"""Opening a glob's files by likeness: one program's output often differs in its values alone."""

import sys
from contextlib import suppress
from dataclasses import dataclass, replace

from ...storage.arrays import TwinFinder
from ...storage.locations import LocalLocation, Location
from ...storage.parts import DensePart
from ..source import Source


def _check_unlocked(location: Location) -> None:
    """A file that HDF5 is writing has values to come. On Windows, its lock stops the reads."""
    if isinstance(location, LocalLocation) and sys.platform != "win32":
        import fcntl

        with open(location.path, "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)


@dataclass(frozen=True, eq=False)
class Pattern:
    """An opened file. Another with the same bytes around the values has the same description."""

    source: Source
    part: DensePart
    find: TwinFinder

    @classmethod
    def of(cls, source: Source, location: Location) -> Pattern | None:
        part, stamps = source.parts[0], source.arrays[0].stamps
        # Stored labels would go on pointing at this file.
        labelled = any(
            each.coords or each.columns for each in (source.features, *source.sample_labels)
        )
        if labelled or not isinstance(part, DensePart) or not stamps or stamps[0][0] != location:
            return None
        size = stamps[0][1][0]
        find = None if size is None else part.array.twin_finder(size)
        return find and cls(source, part, find)

    def twin(self, location: Location) -> Source | None:
        with suppress(OSError):  # opening it in full says what is wrong
            stamp, first = location.stamp(), self.part.array
            if stamp[0] is not None and (array := self.find(location, stamp[0])):
                _check_unlocked(location)
                array.name = location.name + first.name.removeprefix(first.stamps[0][0].name)
                array.watch(location, stamp)
                return replace(self.source, parts=[replace(self.part, array=array)])
        return None
