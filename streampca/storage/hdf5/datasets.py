"""HDF5. Common layouts are read without h5py, whose one lock would serialise decoding."""

import copy
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import h5py
import numpy as np

from ...errors import ReadError, StreamPCAError, UnsupportedDataError
from ...sizes import ceil_div
from .. import codecs
from ..arrays import Box, Session, StoredArray, TwinFinder, box_text, extent, regular_grid
from ..chunks import ChunkedArray, Stored
from ..flat import FlatArray
from ..locations import LocalLocation, Location
from ..nodes import LostLinkError, Node
from ..remote import as_file
from .index import ChunkTable, chunk_counts, small_metadata_cache
from .leaves import LeafIndex
from .virtual import AssembledArray, VirtualArray, fill_value, virtual_mappings

_FILTERS = {
    1: "zlib",
    2: "shuffle",
    3: "fletcher32",
    32000: "lzf",
    32001: "blosc",
    32004: "lz4h5",
    32015: "zstd",
}
SMALL_CHUNK_BYTES = 2**15  # below this, HDF5's own loop over unfiltered chunks beats ours


def _open_for_reading(location: Location) -> h5py.File:
    try:
        return h5py.File(as_file(location), "r")
    except StreamPCAError:
        raise
    except OSError as error:
        raise ReadError(f"{location.name} cannot be opened as HDF5: {error}") from None


@contextmanager
def open_file(location: Location) -> Iterator[h5py.File]:
    with _open_for_reading(location) as file:
        try:
            yield file
        except (RuntimeError, OSError) as error:  # as h5py reports a broken structure
            if isinstance(error, StreamPCAError):
                raise
            raise ReadError(f"{location.name} is damaged: {error}") from None


def _local_file(file: h5py.h5f.FileID) -> LocalLocation | None:
    """The path of an open file, if it still leads to that file."""
    name, driver = os.fsdecode(file.name), file.get_access_plist().get_driver()
    if driver not in (h5py.h5fd.SEC2, h5py.h5fd.WINDOWS) or not os.path.isfile(name):
        return None
    if not os.path.samestat(os.fstat(file.get_vfd_handle()), os.stat(name)):
        return None
    if file.get_intent() & h5py.h5f.ACC_RDWR:
        h5py.h5f.flush(file)  # this process has it open for writing, and may hold data back
    return LocalLocation(os.path.abspath(name))


def _can_reopen(dataset: h5py.Dataset) -> bool:
    """HDF5 refuses to open a file again in another mode, and rewrites one open for writing."""
    file, usual = dataset.file.id, h5py.h5p.create(h5py.h5p.FILE_ACCESS)
    same_locking = file.get_access_plist().get_file_locking() == usual.get_file_locking()
    return bool(dataset.name) and file.get_intent() == h5py.h5f.ACC_RDONLY and same_locking


def own_path(item: h5py.Dataset | h5py.Group) -> str:
    """An item's path in its own file. Past an external link, its name may be that of the link."""
    if not item.name or item.file.get(item.name) == item:
        return item.name or ""
    return str(item.file[item.ref].name)


class Hdf5Node(Node):
    """`remote` is the location of a file that h5py reads through a file object."""

    def __init__(
        self, item: h5py.HLObject, file: str, path: str = "", remote: Location | None = None
    ) -> None:
        self.item, self.file, self.path, self.remote = item, file, path, remote
        if isinstance(item, h5py.Dataset):
            self.shape, self.dtype = item.shape or (), item.dtype
        # Each convention asks the same questions, and a glob may have thousands of files.
        self._children: dict[str, Node] = {}

    @cached_property
    def _attr_names(self) -> set[str]:
        return set(self.item.attrs) if h5py.h5a.get_num_attrs(self.item.id) else set()

    @cached_property
    def _keys(self) -> dict[str, None]:
        return dict.fromkeys(self.item if self.shape is None else ())

    def attr(self, name: str) -> object:
        try:
            value = self.item.attrs[name] if name in self._attr_names else None
        except OSError, TypeError:  # PyTables writes types that h5py cannot read
            return None
        return None if isinstance(value, h5py.Empty) else value

    def keys(self) -> list[str]:
        return list(self._keys)

    def child(self, key: str) -> Node | None:
        if key in self._keys and key not in self._children:
            item = self._follow(key)
            if isinstance(item, h5py.Group | h5py.Dataset):
                self._children[key] = Hdf5Node(item, self.file, self.below(key), self.remote)
        return self._children.get(key)

    def _follow(self, key: str) -> h5py.HLObject | None:
        item = self.item.get(key)
        if item is not None and item.id.fileno == self.item.id.fileno:
            return item
        # In a file object, HDF5 takes every external link to lead back into that same object.
        by_path = self.item.file.driver != "fileobj"
        if item is not None and by_path:
            return item
        link = self.item.get(key, getlink=True)
        if not isinstance(link, h5py.ExternalLink | h5py.SoftLink):
            raise ReadError(f"{self.name} is damaged: {key!r} cannot be opened")
        target = f"{link.filename}:{link.path}" if hasattr(link, "filename") else link.path
        remedy = "cannot be followed from here. Give that file itself"
        if by_path:
            remedy = "is lost. Put it back"
        raise LostLinkError(
            f"{self.file}: {self.below(key)!r} is a link to {target}, which {remedy}, "
            "or name another array with dataset="
        )

    @cached_property
    def dims(self) -> tuple[str, ...] | None:
        if "DIMENSION_LIST" not in self._attr_names or not all(map(len, self.item.dims)):
            return None
        return tuple(dim[0].name.rpartition("/")[2] for dim in self.item.dims)

    def array(self) -> StoredArray:
        if self.shape is None:
            return super().array()
        try:
            with small_metadata_cache(self.item):
                return describe(self.item, self.name, self.remote)
        except (RuntimeError, KeyError) as error:
            raise ReadError(f"{self.name} is damaged: {error}") from None


class Hdf5Chunks(ChunkedArray):
    def __init__(
        self, dataset: h5py.Dataset, name: str, location: Location, filters: list[str]
    ) -> None:
        self.name, self.location = name, location
        self.shape, self.dtype = dataset.shape, dataset.dtype
        self.watch(location)
        self.chunk_grid = regular_grid(self.shape, dataset.chunks)
        self.table = ChunkTable(dataset)
        fill = 0 if self.table.complete else fill_value(dataset)
        self.describe(filters, fill, range(dataset.ndim))
        self.complete, self.index_bytes = self.table.complete, self.table.peak_bytes
        self.table.add_user_block(dataset, location)
        if filters:
            self.table.mark_unfiltered_edges(dataset)

    def twin_finder(self, size: int) -> TwinFinder | None:
        if not (leaf := LeafIndex.of(self.table, self.location, size, self.chunk_bytes)):
            return None

        def find(location: Location, other_size: int) -> StoredArray | None:
            if (entries := leaf.entries_of(location, other_size)) is None:
                return None
            twin = copy.copy(self)
            twin.location, twin.table = location, copy.copy(self.table)
            twin.table.entries = entries
            return twin

        return find

    def _stored(self, entry: list[int] | None) -> Stored | None:
        if entry is None:
            return None
        address, size, skipped = entry
        applied = self.codecs
        if skipped:
            applied = [name for bit, name in enumerate(applied) if not skipped >> bit & 1]
        return Stored(self.location, address, size, applied)

    def locate(self, index: tuple[int, ...], session: Session) -> Stored | None:
        return self._stored(self.table.find(index))

    def locate_all(self, group: Sequence[range], session: Session) -> list[Stored | None]:
        return list(map(self._stored, self.table.find_all(group)))


def _read_box(dataset: h5py.Dataset, box: Box) -> np.ndarray:
    stored, dtype = dataset.id.get_type(), dataset.dtype
    same_bytes = not dtype.hasobject and stored.get_size() == dtype.itemsize
    if not (box and same_bytes and stored.detect_class(h5py.h5t.BITFIELD)):
        return np.asarray(dataset[box])
    # PyTables stores booleans as bitfields, which HDF5 cannot convert, so they are read as stored.
    values, space = np.empty(extent(box), dtype), dataset.id.get_space()
    space.select_hyperslab(tuple(part.start for part in box), values.shape)
    dataset.id.read(h5py.h5s.create_simple(values.shape), space, values, mtype=stored)
    return values


class Hdf5Dataset(StoredArray):
    """Any dataset, read by h5py: from `location`, or else from the handle itself."""

    seconds_per_byte = 15e-10

    def __init__(self, dataset: h5py.Dataset, name: str, location: Location | None) -> None:
        self.name, self.shape, self.dtype = name, dataset.shape or (), dataset.dtype
        self.location, self.path, self.chunks = location, own_path(dataset), dataset.chunks
        self.handle = None if location and _can_reopen(dataset) else dataset
        self.portable = False
        if location:
            self.watch(location)
        if self.chunks:
            self.grid = self.chunk_grid = regular_grid(self.shape, self.chunks)
        self.table: ChunkTable | None = None
        self.empty = not (dataset.id.get_storage_size() or dataset.is_virtual or dataset.external)
        if self.chunks and dataset.id.get_num_chunks() < math.prod(chunk_counts(dataset)):
            self.table = ChunkTable(dataset)
            self.index_bytes = self.table.peak_bytes
        if dataset.external:
            self._watch_raw_files(dataset)
        self.complete = not (self.table or self.empty)

    def _watch_raw_files(self, dataset: h5py.Dataset) -> None:
        """HDF5 reads what external storage lacks as zeros."""
        if self.remote:
            raise UnsupportedDataError(
                f"{self.name} is stored in raw files beside it; copy them all to a local disk"
            )
        prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
        left = dataset.size * dataset.id.get_type().get_size()
        for name, offset, size in dataset.external:
            if not (size := min(size, left)):
                continue
            left, path = left - size, os.path.join(prefix, name)
            raw = LocalLocation(os.path.abspath(path))
            if not raw.exists():
                raise ReadError(
                    f"{self.name} is stored in {raw.name}, which is lost. Put it back, or set "
                    "HDF5_EXTFILE_PREFIX to its folder before Python starts"
                )
            if (stamp := raw.stamp())[0] < offset + size:
                raise raw.truncated(offset + size)
            self.linked = [*self.linked, (raw, stamp)]
            self.portable &= os.path.isabs(path)  # a worker may have another working folder

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"handle": None}

    def _open(self, session: Session) -> h5py.Dataset:
        import hdf5plugin  # noqa: F401  registers the filters, in whichever process reads

        if self.handle:  # false once it is closed
            return self.handle
        if self.location is None:
            raise ReadError(f"{self.name} belongs to an h5py file that has been closed")
        dataset = session.enter_context(_open_for_reading(self.location))[self.path]
        session.enter_context(small_metadata_cache(dataset))
        return dataset

    def written(self, box: Box, session: Session) -> bool:
        return any(map(self.table.find, self.chunks_in(box))) if self.table else not self.empty

    def read(self, box: Box, session: Session) -> np.ndarray:
        dataset = session.keep(self, lambda: self._open(session))
        if self.table:
            found = map(self.table.find, self.chunks_in(box))
            session.tally.absent_chunks += sum(entry is None for entry in found)
        else:
            session.tally.absent_chunks += self.empty
        session.tally.values += self.touched(box)
        try:
            values = _read_box(dataset, box)
        except OSError as error:
            lacking = [code for code in _filter_codes(dataset) if not h5py.h5z.filter_avail(code)]
            reason = f"the plugin for HDF5 filter {lacking[0]} is missing" if lacking else error
            raise ReadError(f"{self.name}: {box_text(box)} cannot be decoded: {reason}") from None
        if session.tally.checksums and self.remote:  # a server need not give a time stamp
            place = self.token, *(part.start for part in box), *values.shape
            session.tally.checksums.note(place, values.reshape(-1).view(np.uint8))
        return values

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        held = 2 * super().read_bytes(size, threads) + 2**23
        if not self.chunks:
            return held
        count = math.prod(map(ceil_div, size, self.chunks, strict=True))
        return held + 3 * super().read_bytes(self.chunks, threads) + 6000 * count


def _filter_codes(dataset: h5py.Dataset) -> list[int]:
    creation = dataset.id.get_create_plist()
    return [creation.get_filter(stage)[0] for stage in range(creation.get_nfilters())]


def _virtual(
    dataset: h5py.Dataset, name: str, location: Location | None, nested: bool
) -> StoredArray:
    by_h5py = Hdf5Dataset(dataset, name, location)
    mappings = virtual_mappings(dataset, name, partial(describe, nested=True))
    if mappings.sources:
        by_h5py.inherit_from(mappings.sources)
        by_h5py.portable &= location is not None
    numbered = (stamp for member in mappings.members for stamp in (*member.stamps, *member.linked))
    by_h5py.linked = [*by_h5py.linked, *numbered]
    if nested or not mappings.placements:
        return AssembledArray(by_h5py, mappings.fills)
    return VirtualArray(by_h5py, fill_value(dataset), mappings.placements)


def describe(
    dataset: h5py.Dataset, name: str, remote: Location | None = None, nested: bool = False
) -> StoredArray:
    """The fastest reader that fully understands a dataset's layout."""
    location = remote or _local_file(h5py.h5i.get_file_id(dataset.id))
    if dataset.is_virtual:
        if remote:
            raise UnsupportedDataError(
                f"{name} is a virtual dataset; give its source files' URLs instead"
            )
        return _virtual(dataset, name, location, nested)
    # The dtype can hide a narrower stored type, such as 12 bits in 16.
    numeric = dataset.dtype.kind in "biuf"
    as_stored = numeric and dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
    if location and as_stored and dataset.shape and dataset.size and not dataset.external:
        if dataset.chunks:
            filters = [_FILTERS.get(code, "unknown") for code in _filter_codes(dataset)]
            large = math.prod(dataset.chunks) * dataset.dtype.itemsize >= SMALL_CHUNK_BYTES
            if codecs.can_decode(filters) and (filters or large or remote):
                return Hdf5Chunks(dataset, name, location, filters)
        elif dataset.id.get_storage_size() and (offset := dataset.id.get_offset()):
            return FlatArray(name, location, offset, dataset.shape, dataset.dtype)
    return Hdf5Dataset(dataset, name, location)
