"""Opening a glob's files by likeness: one program's output often differs in its values alone."""

import copy
import sys
from contextlib import suppress
from dataclasses import dataclass, replace

from ...storage.flat import FlatArray
from ...storage.locations import LocalLocation, Location
from ...storage.parts import DensePart
from ..source import Source

MOST_OTHER_BYTES = 2**16


def _around(array: FlatArray, location: Location, size: int) -> list[bytes]:
    """What a file holds before and after the place of the array's values."""
    ranges = (0, array.offset), (array.end, size - array.end)
    return [location.read(start, count).tobytes() for start, count in ranges if count]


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
    array: FlatArray
    size: int
    around: list[bytes]

    @classmethod
    def of(cls, source: Source, location: Location) -> "Pattern | None":
        part, array = source.parts[0], source.arrays[0]
        if not isinstance(part, DensePart) or type(array) is not FlatArray:
            return None
        # Stored labels would go on pointing at this file.
        labelled = any(
            each.coords or each.columns for each in (source.features, *source.sample_labels)
        )
        size = array.stamps[0][1][0]
        if labelled or array.location != location or size is None:
            return None
        if not 0 <= array.offset + size - array.end <= MOST_OTHER_BYTES:
            return None
        return cls(source, part, array, size, _around(array, location, size))

    def twin(self, location: Location) -> Source | None:
        with suppress(OSError):  # opening it in full says what is wrong
            stamp = location.stamp()
            if stamp[0] == self.size and _around(self.array, location, self.size) == self.around:
                _check_unlocked(location)
                array = copy.copy(self.array)
                array.name = location.name + array.name.removeprefix(array.location.name)
                array.location = location
                array.watch(location, stamp)
                return replace(self.source, parts=[replace(self.part, array=array)])
        return None
