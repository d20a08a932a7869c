"""HDF5 virtual datasets. HDF5 reads a lost source as fill, with no error, so each one is opened."""

import glob
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import h5py
import numpy as np

from ...errors import ReadError
from ..arrays import Boundaries, Box, Fill, Session, StoredArray, cells, extent, largest_step

Describe = Callable[[h5py.Dataset, str], StoredArray]

NUMBER = "\x01"  # stands for a series' %b in a name whose %% have been undone


def fill_value(dataset: h5py.Dataset) -> Fill:
    defined = dataset.id.get_create_plist().fill_value_defined()
    return 0 if defined == h5py.h5d.FILL_VALUE_UNDEFINED else dataset.fillvalue


def _long_axes(box: Box) -> list[int]:
    return [axis for axis, size in enumerate(extent(box)) if size != 1]


class Placement(NamedTuple):
    """The box `inside` a source, which fills the box `target` of the virtual dataset."""

    source: StoredArray
    inside: Box
    target: Box

    @property
    def axes(self) -> dict[int, int]:
        """The source's axis behind each axis of the target that is longer than 1."""
        return dict(zip(_long_axes(self.target), _long_axes(self.inside), strict=True))

    def marks(self, axis: int, grid: Sequence[Boundaries]) -> list[int]:
        """Where the target's ends, and the boundaries of a source's grid, fall along an axis."""
        start, stop, own = self.target[axis].start, self.target[axis].stop, self.axes.get(axis)
        if own is None:
            return [start, stop]
        boundaries, part = grid[own], self.inside[own]
        inner = (boundaries[cell] - part.start + start for cell in cells(boundaries, part)[1:])
        return [start, *inner, stop]

    def is_chunked(self, axis: int) -> bool:
        return axis in self.axes and largest_step(self.source.grid[self.axes[axis]]) > 1

    def source_box(self, box: Box) -> Box:
        """The box of the source that fills a box within the target."""
        wanted = list(self.inside)
        for axis, own in self.axes.items():
            moved = self.inside[own].start - self.target[axis].start
            wanted[own] = slice(box[axis].start + moved, box[axis].stop + moved)
        return tuple(wanted)


class Mappings(NamedTuple):
    """`placements` describe the whole dataset, or else there are none.

    `members` are the sources of numbered series, and `fills` what HDF5 gives for values it lacks.
    """

    sources: list[StoredArray]
    members: list[StoredArray]
    placements: list[Placement]
    fills: list[Fill]


def _source_paths(dataset: h5py.Dataset, name: str) -> Iterator[str]:
    """Where HDF5 looks for a source file, in its order."""
    own = os.path.abspath(dataset.file.filename)
    if os.path.isabs(name):
        yield name
        name = os.path.basename(name)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", os.path.dirname(own))
    folders = [*filter(None, prefixes.split(os.pathsep)), os.path.dirname(own), "."]
    for folder in [*folders, os.path.dirname(os.path.realpath(own))]:
        yield os.path.join(folder, name)


def _box(space: h5py.h5s.SpaceID, shape: Sequence[int]) -> Box | None:
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return tuple(slice(0, size) for size in shape)
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return None
    starts, strides, counts, blocks = space.get_regular_hyperslab()
    if h5py.h5s.UNLIMITED in (*counts, *blocks):
        return None
    if any(c > 1 and s != b for s, c, b in zip(strides, counts, blocks, strict=True)):
        return None
    return tuple(slice(s, s + c * b) for s, c, b in zip(starts, counts, blocks, strict=True))


def _count(space: h5py.h5s.SpaceID, shape: Sequence[int]) -> int:
    """How many values of an array a selection takes, which may reach past it without limit."""
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return math.prod(shape)
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return int(space.get_select_npoints())
    total = 1
    slab = space.get_regular_hyperslab()
    for size, start, stride, count, block in zip(shape, *slab, strict=False):
        whole, rest = divmod(max(0, size - start), max(stride, block))
        total *= min(count * block, whole * block + min(rest, block))
    return total


def _unescaped(name: str) -> str:
    return "%".join(part.replace("%b", NUMBER) for part in name.split("%%"))


def _series_length(dataset: h5py.Dataset, file_name: str, path: str) -> int:
    """Up to the last member that exists. HDF5 stops, without a word, at the first that does not."""
    names: list[str] = []
    if NUMBER in file_name:
        for place in _source_paths(dataset, file_name):
            names += glob.glob(glob.escape(place).replace(NUMBER, "[0-9]*"))
    else:
        found = next(filter(os.path.isfile, _source_paths(dataset, file_name)), None)
        with h5py.File(found) if found else nullcontext(dataset.file) as file:
            file.visit_links(names.append)
    pattern = file_name if NUMBER in file_name else path
    parts = pattern[pattern.rfind("/", 0, pattern.index(NUMBER)) + 1 :].split(NUMBER)
    ending = "(0|[1-9][0-9]*)".join(map(re.escape, parts))
    numbers = (re.search(rf"(?:^|[/\\]){ending}$", name) for name in names)
    return 1 + max((int(number[1]) for number in numbers if number), default=-1)


def _open_source(
    dataset: h5py.Dataset, name: str, file_name: str, path: str, describe: Describe
) -> StoredArray:
    label = f"{name} (source {file_name}:{path})"
    try:
        if file_name == ".":
            return describe(dataset.file[path], label)
        with h5py.File(next(filter(os.path.isfile, _source_paths(dataset, file_name)))) as file:
            return describe(file[path], label)
    except (StopIteration, KeyError, OSError) as error:
        reason = f" ({error})" if isinstance(error, OSError) else ""
        raise ReadError(
            f"{name} is a virtual dataset whose source {file_name}:{path} is lost{reason}; "
            "put it back beside the file"
        ) from None


def _placement(source: StoredArray, inside: Box, target: Box, dtype: np.dtype) -> Placement | None:
    """None where HDF5 would have to reshape or convert the values."""
    beyond = any(part.stop > size for part, size in zip(inside, source.shape, strict=False))
    same_count = math.prod(extent(inside)) == math.prod(extent(target))
    if len(inside) != len(source.shape) or beyond or not same_count:
        raise ReadError(f"{source.name} has shape {source.shape}, not the one that was mapped")
    lengths = [[size for size in extent(box) if size != 1] for box in (inside, target)]
    same = lengths[0] == lengths[1] and source.dtype == dtype
    return Placement(source, inside, target) if same else None


def virtual_mappings(dataset: h5py.Dataset, name: str, describe: Describe) -> Mappings:
    sources: dict[tuple[str, str], StoredArray] = {}
    members: list[StoredArray] = []
    placements: list[Placement | None] = []
    fills: list[Fill] = []
    supplied = 0

    def describe_source(item: h5py.Dataset, label: str) -> StoredArray:
        array = describe(item, label)
        if not array.complete:
            fills.extend(array.fills if isinstance(array, AssembledArray) else [fill_value(item)])
        return array

    for target_space, file_name, path, source_space in dataset.virtual_sources():
        key = _unescaped(file_name), _unescaped(path)
        if NUMBER in "".join(key):
            numbers = range(_series_length(dataset, *key))
            names = ([part.replace(NUMBER, str(number)) for part in key] for number in numbers)
            used = [_open_source(dataset, name, file, at, describe_source) for file, at in names]
            members += used
            placements.append(None)
        else:
            if key not in sources:
                sources[key] = _open_source(dataset, name, *key, describe_source)
            used = [source := sources[key]]
            inside, target = _box(source_space, source.shape), _box(target_space, dataset.shape)
            placements.append(
                _placement(source, inside, target, dataset.dtype) if inside and target else None
            )
        offered = sum(_count(source_space, each.shape) for each in used)
        supplied += min(offered, _count(target_space, dataset.shape))
    if supplied < dataset.size:
        fills.append(fill_value(dataset))
    plain = list(filter(None, placements)) if all(placements) else []
    return Mappings(list(sources.values()), members, plain, fills)


class AssembledArray(StoredArray):
    """A virtual dataset that HDF5 puts together, which does not tell what it filled in.

    So where parts are known to be lacking, a sample of nothing but `fills` counts as unwritten.
    """

    def __init__(self, whole: StoredArray, fills: Sequence[Fill]) -> None:
        self.whole, self.name, self.shape, self.dtype = whole, whole.name, whole.shape, whole.dtype
        self.inherit_from([whole])
        self.chunk_grid = self.grid
        self.fills, self.complete = list(np.unique(np.array(fills).astype(self.dtype))), not fills

    def _filled(self, values: np.ndarray) -> np.ndarray:
        filled = np.zeros(values.shape, bool)
        for fill in self.fills:
            filled |= values == fill if fill == fill else np.isnan(values)
        return filled

    def written(self, box: Box, session: Session) -> bool:
        counted, values = session.tally.values, self.whole.read(box, session)
        session.tally.values = counted
        return not self._filled(values).all()

    def read(self, box: Box, session: Session) -> np.ndarray:
        values = self.whole.read(box, session)
        session.tally.absent_chunks += not self.complete and bool(self._filled(values).any())
        return values

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        return self.whole.read_bytes(size, threads) + 2 * math.prod(size)


def _uncovered(size: Sequence[int], boxes: Sequence[Box]) -> int:
    """How many values of an array lie in none of some boxes, which may overlap."""
    edges = [
        sorted({0, length, *(end for box in boxes for end in (box[axis].start, box[axis].stop))})
        for axis, length in enumerate(size)
    ]
    volumes = np.array(math.prod(np.ix_(*map(np.diff, edges))))
    for box in boxes:
        volumes[tuple(slice(at.start, at.stop) for at in map(cells, edges, box, strict=True))] = 0
    return int(volumes.sum())


class VirtualArray(StoredArray):
    """Boxes of other arrays, each read on its own chunk grid."""

    def __init__(self, whole: StoredArray, fill: Fill, placements: Sequence[Placement]) -> None:
        self.name, self.shape, self.dtype = whole.name, whole.shape, whole.dtype
        self.fill, self.placements = fill, placements
        self.inherit_from([whole])
        self.complete = False
        self.starts = np.array([[part.start for part in p.target] for p in placements])
        self.stops = np.array([[part.stop for part in p.target] for p in placements])
        axes = range(len(self.shape))
        self.grid = tuple(map(self._reading_boundaries, axes))
        self.chunk_grid = tuple(map(self._stored_boundaries, axes))

    def _reading_boundaries(self, axis: int) -> Boundaries:
        """Fillwhere but inside a source's chunk."""
        chunked = [p.marks(axis, p.source.grid) for p in self.placements if p.is_chunked(axis)]
        if not chunked:
            return range(self.shape[axis] + 1)
        ends = {0, self.shape[axis], *self.starts[:, axis].tolist(), *self.stops[:, axis].tolist()}
        return sorted(ends.union(*chunked))

    def _stored_boundaries(self, axis: int) -> Boundaries:
        marks = (p.marks(axis, p.source.chunk_grid) for p in self.placements)
        return sorted({0, self.shape[axis]}.union(*marks))

    def _overlaps(self, box: Box) -> Iterator[tuple[StoredArray, Box, Box]]:
        """Each source that a box touches, the box to read from it, and where that goes."""
        corner = np.array([part.start for part in box])
        lows, highs = np.maximum(self.starts, corner), np.minimum(self.stops, corner + extent(box))
        for at in np.flatnonzero((lows < highs).all(axis=1)).tolist():
            placement = self.placements[at]
            shared = tuple(map(slice, lows[at].tolist(), highs[at].tolist(), strict=True))
            goes = tuple(
                map(slice, (lows[at] - corner).tolist(), (highs[at] - corner).tolist(), strict=True)
            )
            yield placement.source, placement.source_box(shared), goes

    def written(self, box: Box, session: Session) -> bool:
        return any(source.written(wanted, session) for source, wanted, _ in self._overlaps(box))

    def read(self, box: Box, session: Session) -> np.ndarray:
        out = session.space.buffer("virtual", extent(box), self.dtype)
        overlaps = list(self._overlaps(box))
        if gaps := _uncovered(out.shape, [goes for _, _, goes in overlaps]):
            out.fill(self.fill)
            session.tally.absent_chunks += 1
            session.tally.values += gaps
        for source, wanted, goes in overlaps:
            with Session(session.space, session.tally) as inner:  # so that handles do not pile up
                out[goes] = source.read(wanted, inner).reshape(extent(goes))
        return out

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        """The box may lie anywhere, so the costliest source counts."""
        costs = {}
        for placement in self.placements:
            source, inside, target = placement
            if (key := (id(source), extent(inside))) not in costs:
                lengths = zip(target, size, strict=True)
                part = tuple(slice(at.start, min(at.stop, at.start + n)) for at, n in lengths)
                costs[key] = source.read_bytes(extent(placement.source_box(part)), threads)
        return 2 * super().read_bytes(size, threads) + max(costs.values())
