"""Zarr arrays. Common layouts are decoded directly; the others go through zarr-python."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ...errors import ReadError, UnsupportedDataError
from ..arrays import Box, Session, box_text, cut, extent, largest_step, regular_grid
from ..checksums import checksum
from ..chunks import ChunkedArray, LocatedChunks, Stored
from ..locations import Location
from ..remote import REQUESTS_IN_FLIGHT
from . import METADATA_FILES
from .metadata import Layout, Metadata, dtype_of, file_grid, fill_value, key_format, sharding_of

KEPT_INDEXES, KEPT_INDEX_BYTES = 4096, 2**21  # of shards, in one session
LARGE_FILE_BYTES = 2**16  # decoded one at a time; smaller files share a call to zarr-python
_NO_CHUNK = 2**64 - 1


def _version(file: Location) -> object:
    """A file's stamp or, where that is a size alone, its checksum."""
    try:
        stamp = file.stamp()
        return stamp if stamp[1] else checksum(file.read())
    except FileNotFoundError:
        return None


class _InStore(LocatedChunks):
    """What both readers know: where each chunk is."""

    complete = stamped = False
    omits_fill = True
    codecs: Sequence[str] = ()

    def __init__(self, name: str, location: Location, document: str, metadata: Metadata) -> None:
        self.name, self.location = name, location
        self.shape, self.dtype = tuple(metadata["shape"]), dtype_of(metadata)
        self.watch(location.child(document))
        self.prefix, self.separator = key_format(metadata)
        self.sharding = sharding = sharding_of(metadata)
        self.files = file_grid(metadata)
        self.chunk_grid = regular_grid(self.shape, sharding.chunks) if sharding else self.files

    def _file(self, index: Sequence[int]) -> Location:
        return self.location.child(self.separator.join((*self.prefix, *map(str, index))))

    def locate(self, index: tuple[int, ...], session: Session) -> Stored | None:
        if not self.sharding:
            return Stored(self._file(index), 0, None, self.codecs)
        outer, inner = zip(*map(divmod, index, self.sharding.per_shard, strict=True), strict=True)
        shard = self._file(outer)
        recent: dict[object, np.ndarray | None] = session.keep((self, "indexes"), dict)
        try:  # one look-up, since another thread may clear it
            table = recent[outer]
        except KeyError:
            if len(recent) > min(KEPT_INDEXES, KEPT_INDEX_BYTES // self.sharding.index_bytes):
                recent.clear()
            table = recent[outer] = self.sharding.read_index(shard)
        start, size = (_NO_CHUNK, 0) if table is None else table[inner].tolist()
        return None if start == _NO_CHUNK else Stored(shard, start, size, self.codecs)

    def fingerprint(self) -> Iterator[object]:
        yield from super().fingerprint()
        if self.location.listable:
            yield from self.location.stamps_below()
            return
        indexes = itertools.product(*(range(len(boundaries) - 1) for boundaries in self.files))
        with ThreadPoolExecutor(REQUESTS_IN_FLIGHT) as pool:
            while some := list(itertools.islice(indexes, 8 * REQUESTS_IN_FLIGHT)):
                yield from pool.map(_version, map(self._file, some))


class ZarrChunks(_InStore, ChunkedArray):
    def __init__(
        self, name: str, location: Location, document: str, metadata: Metadata, layout: Layout
    ) -> None:
        super().__init__(name, location, document, metadata)
        self.dtype = layout.dtype
        self.describe(layout.codecs, fill_value(metadata, self.dtype), layout.order)


class _Files(dict[str, object]):
    """A location as the mapping behind a `MemoryStore`, so that zarr-python reads through us."""

    def __init__(self, array: _InStore, session: Session) -> None:
        self.location, self.token = array.location, array.token
        self.checksums = session.tally.checksums
        self.absent: set[str] = set()

    def __missing__(self, key: str) -> object:
        from zarr.core.buffer import cpu

        file, data = self.location.child(key), None
        try:
            data = file.read()
        except FileNotFoundError:
            self.absent.add(key)
        if self.checksums:
            self.checksums.note((self.token, *key.encode()), data)
        if data is None:
            raise KeyError(key)
        if not len(data):  # zarr-python would read an empty shard as fill
            raise ReadError(f"{file.name} is truncated: it is empty")
        self[key] = cpu.Buffer.from_array_like(data)
        return self[key]


class ZarrLibraryArray(_InStore):
    """Any array that zarr-python can decode, a whole file at a time."""

    seconds_per_byte = 20e-10

    def __init__(self, name: str, location: Location, document: str, metadata: Metadata) -> None:
        super().__init__(name, location, document, metadata)
        stages = [metadata.get(key) for key in ("filters", "compressor", "codecs")]
        if "pickle" in json.dumps(stages):
            raise UnsupportedDataError(f"{name} holds pickles, which could run code if loaded")
        self.grid, self.version = self.files, metadata["zarr_format"]
        self.file_bytes = math.prod(map(largest_step, self.grid)) * self.dtype.itemsize

    def _decode(self, box: Box, files: _Files) -> np.ndarray:
        import zarr

        store = zarr.storage.MemoryStore(files, read_only=True)
        array = zarr.open_array(store, mode="r", zarr_format=self.version)
        if self.file_bytes < LARGE_FILE_BYTES or not self.shape:
            return np.asarray(array[box])
        values = np.empty(extent(box), array.dtype)
        for piece in itertools.product(*map(cut, self.grid, box, strict=True)):
            pairs = zip(piece, box, strict=True)
            target = tuple(slice(p.start - b.start, p.stop - b.start) for p, b in pairs)
            values[target] = array[piece]
            files.clear()
        return values

    def read(self, box: Box, session: Session) -> np.ndarray:
        files = _Files(self, session)
        try:
            values = self._decode(box, files)
        except ReadError:
            raise
        except Exception as error:  # each codec raises its own kind
            raise ReadError(f"{self.name}: {box_text(box)} cannot be decoded: {error!r}") from None
        finally:
            files.clear()
        session.tally.values += self.touched(box)
        absent = len(files.absent - {*METADATA_FILES, ".zattrs"})
        if self.sharding:  # a shard that exists may lack chunks
            absent = sum(not self.locate(index, session) for index in self.chunks_in(box))
        session.tally.absent_chunks += absent
        return values

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        if self.file_bytes >= LARGE_FILE_BYTES:  # the last box is held while this one is read
            return 2 * super().read_bytes(size, threads) + 5 * self.file_bytes
        touched = map(max, size, map(largest_step, self.grid), strict=True)
        return 5 * math.prod(touched) * self.dtype.itemsize
