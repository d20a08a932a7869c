"""Zarr arrays. Common layouts are decoded directly; the others go through zarr-python."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ...errors import ReadError, UnsupportedDataError
from .. import codecs
from ..arrays import (
    Boundaries,
    Box,
    Session,
    StoredArray,
    box_text,
    cut,
    extent,
    largest_step,
    regular_grid,
)
from ..checksums import checksum
from ..chunks import ChunkedArray, Stored, is_present
from ..locations import Location
from ..remote import REQUESTS_IN_FLIGHT
from .metadata import (
    Layout,
    Metadata,
    Sharding,
    check_understood,
    dtype_of,
    file_grid,
    fill_value,
    key_format,
    layout_of,
    sharding_of,
)

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
KEPT_INDEXES, KEPT_INDEX_BYTES = 4096, 2**21  # of shards, in one session
LARGE_FILE_BYTES = 2**16  # decoded one at a time; smaller files share a call to zarr-python
_NO_CHUNK = 2**64 - 1


def _shard_index(shard: Location, sharding: Sharding) -> np.ndarray | None:
    """The start and size of each chunk in a shard; None if there is no such shard."""
    size = sharding.index_bytes
    try:
        data = shard.whole(shard.read(0 if sharding.index_first else -size, size), 0, size)
    except FileNotFoundError:
        return None
    try:
        data = codecs.strip_checksum("crc32c", data) if sharding.index_checked else data
    except ValueError as error:
        raise ReadError(f"{shard.name} has a truncated or corrupt shard index: {error}") from None
    return data.view("<u8").reshape(*sharding.per_shard, 2)


def _version(file: Location) -> Any:
    """A file's stamp or, where that is a size alone, its checksum."""
    try:
        stamp = file.stamp()
        return stamp if stamp[1] else checksum(file.read())
    except FileNotFoundError:
        return None


class _InStore(StoredArray):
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
        self.boundaries = regular_grid(self.shape, sharding.chunks) if sharding else self.files

    @property
    def chunk_grid(self) -> tuple[Boundaries, ...]:
        return self.boundaries

    def _file(self, index: Sequence[int]) -> Location:
        return self.location.child(self.separator.join((*self.prefix, *map(str, index))))

    def locate(self, index: tuple[int, ...], session: Session) -> Stored | None:
        if not self.sharding:
            return Stored(self._file(index), 0, None, self.codecs)
        outer, inner = zip(*map(divmod, index, self.sharding.per_shard), strict=True)
        shard, recent = self._file(outer), session.keep((self, "indexes"), dict)
        table = recent.get(outer, False)  # one look-up, since another thread may clear it
        if table is False:
            if len(recent) > min(KEPT_INDEXES, KEPT_INDEX_BYTES // self.sharding.index_bytes):
                recent.clear()
            table = recent[outer] = _shard_index(shard, self.sharding)
        start, size = (_NO_CHUNK, 0) if table is None else table[inner].tolist()
        return None if start == _NO_CHUNK else Stored(shard, start, size, self.codecs)

    def written(self, box: Box, session: Session) -> bool:
        return any(is_present(self.locate(index, session)) for index in self.chunks_in(box))

    def fingerprint(self) -> Iterator[Any]:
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
        self.describe(
            self.boundaries, layout.codecs, fill_value(metadata, self.dtype), layout.order
        )


class _Files(dict[str, Any]):
    """A location as the mapping behind a `MemoryStore`, so that zarr-python reads through us."""

    def __init__(self, array: _InStore, session: Session) -> None:
        self.location, self.token = array.location, array.token
        self.checksums = session.tally.checksums
        self.absent: set[str] = set()

    def __missing__(self, key: str) -> Any:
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
        for piece in itertools.product(*map(cut, self.grid, box)):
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
        if self.sharding:
            absent = sum(not self.locate(index, session) for index in self.chunks_in(box))
        else:
            absent = len(files.absent - {*METADATA_FILES, ".zattrs"})
        session.tally.absent_chunks += absent
        return values

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        if self.file_bytes >= LARGE_FILE_BYTES:  # the last box is held while this one is read
            return 2 * super().read_bytes(size, threads) + 5 * self.file_bytes
        touched = map(max, size, map(largest_step, self.grid))
        return 5 * math.prod(touched) * self.dtype.itemsize


def open_array(name: str, location: Location, document: str, metadata: Metadata) -> StoredArray:
    """The fastest reader that fully understands an array's layout."""
    check_understood(name, metadata)
    dtype = dtype_of(metadata)
    layout = layout_of(metadata, dtype) if dtype.kind in "biuf" and metadata["shape"] else None
    # Reading a deflated zip member by range would inflate it once for every chunk in it.
    if layout and (not sharding_of(metadata) or location.seekable):
        return ZarrChunks(name, location, document, metadata, layout)
    return ZarrLibraryArray(name, location, document, metadata)
