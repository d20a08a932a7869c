"""The chunks of a small HDF5 file that is laid out like another, found without opening it.

A file as h5py writes it by default has its metadata and then its chunks. Up to 64 of these are
listed in one node of a B-tree, each as its size, filter mask, corner and address.
"""

from dataclasses import dataclass

import numpy as np

from ..arrays import MOST_OTHER_BYTES
from ..locations import Location
from .index import ChunkTable

FIRST_SUPERBLOCK = b"\x89HDF\r\n\x1a\n\x00"
END_ADDRESS = slice(40, 48)
LEAF = b"TREE\x01\x00"
LEAF_HEADER_BYTES = 24


@dataclass(frozen=True, eq=False)
class LeafIndex:
    """`head` is all that comes before the chunks, and `fixed` marks what a twin must share."""

    head: np.ndarray
    fixed: np.ndarray
    start: int
    records: np.dtype
    count: int
    chunk_bytes: int

    @classmethod
    def of(
        cls, table: ChunkTable, location: Location, size: int, chunk_bytes: int
    ) -> LeafIndex | None:
        """None unless reading this file's own index in this way gives what HDF5 has listed."""
        count, first = len(table.keys), int(table.entries[:, 0].min(initial=size))
        if not 0 < count <= 64 or first > MOST_OTHER_BYTES:
            return None
        raw = location.read(0, first).tobytes()
        corner = ("corner", "<u8", len(table.steps) + 1)
        records = np.dtype([("size", "<u4"), ("mask", "<u4"), corner, ("address", "<i8")])
        start = raw.find(LEAF + count.to_bytes(2, "little")) + LEAF_HEADER_BYTES
        inside = LEAF_HEADER_BYTES <= start <= first - count * records.itemsize
        if not (raw.startswith(FIRST_SUPERBLOCK) and inside):
            return None
        fixed = np.full(first, 0xFF, np.uint8)
        listed = np.ndarray(count, records, fixed, start)
        fixed[END_ADDRESS] = listed["size"] = listed["mask"] = listed["address"] = 0
        leaf = cls(np.frombuffer(raw, np.uint8), fixed, start, records, count, chunk_bytes)
        own = leaf.entries_of(location, size)
        return leaf if own is not None and np.array_equal(own, table.entries) else None

    def entries_of(self, location: Location, size: int) -> np.ndarray | None:
        """As in a `ChunkTable`, if the file has this head and then nothing but its chunks."""
        if size <= len(self.head):
            return None
        head = location.read(0, len(self.head))
        if ((head ^ self.head) & self.fixed).any() or head[END_ADDRESS].view("<i8")[0] != size:
            return None
        listed = np.ndarray(self.count, self.records, head, self.start)
        entries = np.column_stack([listed["address"], listed["size"], listed["mask"]])
        starts, sizes, masks = entries[entries[:, 0].argsort()].T
        follow_on = starts[0] == len(head) and (starts + sizes == [*starts[1:], size]).all()
        # Only HDF5 can tell whether a chunk of the full size has been filtered.
        return (
            entries
            if follow_on and not ((sizes == self.chunk_bytes) & (masks == 0)).any()
            else None
        )
