"""HDF5 virtual datasets. HDF5 reads a lost source as fill, with no error, so each one is opened."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import h5py
import numpy as np

from ..errors import ReadError, UnsupportedDataError
from .arrays import Array, Box, Session, Ticks, cells, extent, largest_step
from .locations import Location


class Mappings(NamedTuple):
    """Each source, and where both selections are plain boxes: (its box, the box that it fills)."""

    sources: list[Array]
    boxes: list[tuple[Box, Box] | None]

    @property
    def simple(self) -> bool:
        return bool(self.boxes) and all(self.boxes)


def _source_paths(dataset: h5py.Dataset, name: str) -> Iterator[str]:
    """Where HDF5 looks for a source file, in its order."""
    own = os.path.abspath(dataset.file.filename)
    if name == ".":
        yield own
        return
    if os.path.isabs(name):
        yield name
        name = os.path.basename(name)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", os.path.dirname(own))
    folders = [*filter(None, prefixes.split(os.pathsep)), os.path.dirname(own), "."]
    for folder in [*folders, os.path.dirname(os.path.realpath(own))]:
        yield os.path.join(folder, name)


def _box(space: Any, shape: Sequence[int]) -> Box | None:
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


def _long_axes(box: Box) -> list[int]:
    return [axis for axis, size in enumerate(extent(box)) if size != 1]


def virtual_mappings(
    dataset: h5py.Dataset, name: str, remote: Location | None, describe: Callable[[Any, str], Array]
) -> Mappings:
    if remote:
        raise UnsupportedDataError(
            f"{name} is a virtual dataset; give its source files' URLs instead"
        )
    found = Mappings([], [])
    opened: dict[tuple[str, str], Array] = {}
    for target_space, file_name, path, source_space in dataset.virtual_sources():
        if "%b" in file_name + path:  # an open-ended series, which ends at its first absent member
            found.boxes.append(None)
            continue
        label = f"{file_name}:{path}"
        if (file_name, path) not in opened:
            try:
                with h5py.File(
                    next(filter(os.path.isfile, _source_paths(dataset, file_name))), "r"
                ) as file:
                    opened[file_name, path] = describe(file[path], f"{name} (source {label})")
            except (StopIteration, KeyError, OSError) as error:
                reason = f" ({error})" if isinstance(error, OSError) else ""
                raise ReadError(
                    f"{name} is a virtual dataset whose source {label} is lost{reason}; "
                    "put it back beside the file"
                ) from None
        source = opened[file_name, path]
        inside, target = _box(source_space, source.shape), _box(target_space, dataset.shape)
        if inside and target:
            short = any(part.stop > size for part, size in zip(inside, source.shape, strict=True))
            if short or math.prod(extent(inside)) != math.prod(extent(target)):
                raise ReadError(
                    f"{name}: source {label} has shape {source.shape}, not the one mapped"
                )
        lengths = [[extent(box)[a] for a in _long_axes(box)] for box in (inside, target) if box]
        found.sources.append(source)
        same = len(lengths) == 2 and lengths[0] == lengths[1] and source.dtype == dataset.dtype
        found.boxes.append((inside, target) if inside and target and same else None)
    return found


class VirtualArray(Array):
    """Boxes of other arrays, each read on its own chunk grid."""

    def __init__(self, whole: Array, fill: Any, mappings: Mappings) -> None:
        self.name, self.shape, self.dtype, self.fill = whole.name, whole.shape, whole.dtype, fill
        self.rest_on([whole])
        self.sources = mappings.sources
        self.boxes = [pair for pair in mappings.boxes if pair]
        self.starts = np.array([[part.start for part in target] for _, target in self.boxes])
        self.stops = np.array([[part.stop for part in target] for _, target in self.boxes])
        self.grid = tuple(self._ticks(axis, False) for axis in range(len(self.shape)))
        self._chunk_grid = tuple(self._ticks(axis, True) for axis in range(len(self.shape)))

    @property
    def chunk_grid(self) -> tuple[Ticks, ...]:
        return self._chunk_grid

    def _ticks(self, axis: int, stored: bool) -> Ticks:
        marks = {0, self.shape[axis], *self.starts[:, axis].tolist(), *self.stops[:, axis].tolist()}
        chunked = stored
        for source, (inside, target) in zip(self.sources, self.boxes, strict=True):
            if own := [
                a for a, t in zip(_long_axes(inside), _long_axes(target), strict=True) if t == axis
            ]:
                ticks, part = (source.chunk_grid if stored else source.grid)[own[0]], inside[own[0]]
                if source.stamps and (
                    largest_step(ticks) > 1 or hasattr(source, "table") and stored
                ):
                    moved = target[axis].start - part.start
                    marks.update(ticks[cell] + moved for cell in cells(ticks, part)[1:])
                    chunked = True
        return sorted(marks) if chunked else range(self.shape[axis] + 1)

    def _overlaps(self, box: Box) -> Iterator[tuple[Array, Box, Box]]:
        """Each source that a box touches, the box to read from it, and where that goes."""
        corner = np.array([part.start for part in box])
        lows, highs = np.maximum(self.starts, corner), np.minimum(self.stops, corner + extent(box))
        for at in np.flatnonzero((lows < highs).all(axis=1)):
            (inside, target), low, high = self.boxes[at], lows[at].tolist(), highs[at].tolist()
            wanted = list(inside)
            for own, axis in zip(_long_axes(inside), _long_axes(target), strict=True):
                moved = inside[own].start - target[axis].start
                wanted[own] = slice(low[axis] + moved, high[axis] + moved)
            goes = tuple(
                slice(a - c, b - c) for a, b, c in zip(low, high, corner.tolist(), strict=True)
            )
            yield self.sources[at], tuple(wanted), goes

    def written(self, box: Box, session: Session) -> bool:
        return any(source.written(wanted, session) for source, wanted, _ in self._overlaps(box))

    def read(self, box: Box, session: Session) -> np.ndarray:
        out = session.space.buffer("virtual", extent(box), self.dtype)
        overlaps = list(self._overlaps(box))
        covered = sum(math.prod(extent(goes)) for _, _, goes in overlaps)
        if covered != out.size:
            out.fill(self.fill)
            session.tally.absent_chunks += 1
            session.tally.values += max(0, out.size - covered)
        for source, wanted, goes in overlaps:
            with Session(session.space, session.tally) as inner:  # so that handles do not pile up
                out[goes] = source.read(wanted, inner).reshape(extent(goes))
        return out

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        box = tuple(slice(0, length) for length in size)
        inner = [
            source.read_bytes(extent(wanted), threads) for source, wanted, _ in self._overlaps(box)
        ]
        return 2 * super().read_bytes(size, threads) + max(inner, default=0)
