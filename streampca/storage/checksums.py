"""Noticing that stored bytes were rewritten between two reads, where no time stamp tells."""

import threading
from dataclasses import dataclass, field

from .locations import Bytes

MOST_KEPT = 2**11
_lock = threading.Lock()  # the threads of one task share its checksums


def checksum(data: Bytes) -> int:
    """The end goes apart, since bytes that end in their own CRC, as gzip's do, all have one CRC."""
    import imagecodecs

    return imagecodecs.deflate_crc32(data[:-8]) ^ int.from_bytes(data[-8:].tobytes())


@dataclass
class Checksums:
    """The checksum of what was read, by a hash of its place, in bounded memory.

    Passes that make the same reads are compared in full, through the sums. Others, as after a cache
    or with another band size, are compared on the places with the least hashes.
    """

    by_place: dict[int, int] = field(default_factory=dict)
    place_sum: int = 0
    content_sum: int = 0
    changed: bool = False

    def note(self, where: tuple[int, ...], data: Bytes | None) -> None:
        """`data` is None for a chunk that is absent."""
        place, content = hash(where), -1 if data is None else checksum(data)
        with _lock:
            self.place_sum += place
            self.content_sum += place * content
            self._keep(place, content)

    def _keep(self, place: int, content: int) -> None:
        self.changed |= self.by_place.setdefault(place, content) != content
        if len(self.by_place) > 2 * MOST_KEPT:
            self.by_place = {key: self.by_place[key] for key in sorted(self.by_place)[:MOST_KEPT]}

    def add(self, other: Checksums) -> None:
        self.place_sum += other.place_sum
        self.content_sum += other.content_sum
        self.changed |= other.changed or any(
            self.by_place.get(place, content) != content
            for place, content in other.by_place.items()
        )
        for place, content in other.by_place.items():
            self._keep(place, content)


@dataclass
class History:
    """What the passes over one source have read."""

    reads: Checksums = field(default_factory=Checksums)
    sums: dict[int, int] = field(default_factory=dict)

    def agrees(self, later: Checksums) -> bool:
        self.reads.add(later)
        same_sum = self.sums.setdefault(later.place_sum, later.content_sum) == later.content_sum
        return same_sum and not self.reads.changed
