"""Dask arrays as sources. Their tasks become the inputs of ours, in the same graph."""

import math
import os
import uuid
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike

from ..errors import DataError, NotFoundError
from ..formats.encoding import Encoding
from ..kernels.blocks import Blocks, Matrix, as_matrix
from ..kernels.dense import row_slices
from ..kernels.workspace import Workspace
from ..options import Data
from ..storage.arrays import ReadCounts
from ..storage.locations import LocalLocation
from ..storage.memory import unmasked, with_room_for_gaps
from ..storage.parts import Limits
from .source import Inputs, Source, Span


@dataclass(eq=False, repr=False)
class LazySource(Source):
    """`array` has its `sample_ndim` sample axes first. A unit is a row of its chunks."""

    array: Data = None
    sample_ndim: int = 1
    encoding: Encoding | None = None
    # What tasks need to know of the array, which does not travel with them:
    starts: np.ndarray | None = field(init=False)  # each unit's first row and the end, if known
    units: int = field(init=False)
    stores: list[str] = field(init=False)  # the Zarr folders that it is read from

    def __post_init__(self) -> None:
        if any(map(math.isnan, self.array.shape[1:])):
            raise DataError("the Dask array has an unknown width; call its compute_chunk_sizes()")
        inner = math.prod(self.array.shape[1 : self.sample_ndim])
        starts = inner * np.cumsum([0, *self.array.chunks[0]])
        self.starts = None if np.isnan(starts[-1]) else starts.astype(int)
        self.stored_rows = None if self.starts is None else int(starts[-1])
        self.band_rows = 1 if self.starts is None else int(np.diff(starts).max(initial=1))
        self.name, self.units = "the Dask array", len(starts) - 1
        self.encodings = [self.encoding] if self.encoding else []
        # A chunk may be masked or hold NaN, whatever dtype the array declares.
        self.dtype = self.encoding.dtype if self.encoding else with_room_for_gaps(self.array.dtype)
        self.rounding = float(np.finfo(self.dtype).eps) if self.dtype.kind == "f" else 0.0
        self.sparse = not isinstance(self.array._meta, np.ndarray)
        # Zero while the length is unknown. Sparse chunks are counted at their full size.
        self.stored_values = int((self.stored_rows or 0) * self.features.size)
        bytes_per_value = 0.5 if self.sparse else self.dtype.itemsize
        self.seconds_per_pass = 1e-9 * self.stored_values * bytes_per_value
        self.stores = list(filter(os.path.isdir, self.files))

    def __getstate__(self) -> dict[str, object]:
        """Tasks get their chunks as arguments, and must not carry the whole graph as well."""
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        return own | {"array": None, "sample_labels": ()}

    @property
    def sample_shape(self) -> tuple[int | None, ...]:
        return (None,) if self.stored_rows is None else super().sample_shape

    def counted(self) -> LazySource:
        """With a known length, which takes a pass if it is not."""
        if self.stored_rows is not None:
            return self
        array = self.array.copy().compute_chunk_sizes()
        labels = replace(self.sample_labels[0], shape=array.shape[: self.sample_ndim])
        return replace(self, array=array, sample_labels=[labels])

    def computed(self) -> Matrix:
        """All the rows in use, in memory."""
        values = self._matrix(self.array.compute())
        return values if self.chosen is None else values[self.rows_in_order()]

    def select(self, samples: object) -> Source:
        return Source.select(self.counted(), samples)

    def transposed(self) -> Source:
        axes = list(range(self.array.ndim))
        array = self.array.transpose(axes[self.sample_ndim :] + axes[: self.sample_ndim])
        return replace(
            self,
            sample_labels=[self.features],
            features=self.sample_labels[0],
            chosen=None,
            order=None,
            array=array,
            sample_ndim=len(axes) - self.sample_ndim,
        )

    def fingerprint(self) -> Iterator[object]:
        yield self.array.name, self.sample_ndim, self.chosen
        yield from (encoding.marks for encoding in self.encodings if encoding.given)
        # An array's name tells where it is read from, but not what is stored there now.
        for file in map(LocalLocation, self.files):
            if file.exists():
                yield file.stamp()
                yield from file.stamps_below()

    @property
    def extent(self) -> Span:
        return 0, self.units

    def floor(self, unit: int) -> int:
        return unit

    @cached_property
    def rows_of_chunks(self) -> Data:
        return self.array.rechunk(dict.fromkeys(range(1, self.array.ndim), -1), method="tasks")

    def inputs(self, span: Span) -> list[Hashable]:
        return list(map(self._key, self._units_in_use(span)))

    def _key(self, unit: int) -> Hashable:
        return self.rows_of_chunks.name, unit, *[0] * (self.array.ndim - 1)

    def _units_in_use(self, span: Span) -> list[int]:
        if self.chosen is None or self.starts is None:
            return list(range(*span))
        before = np.array([self.position(row) for row in self.starts[span[0] : span[1] + 1]])
        return (span[0] + np.flatnonzero(np.diff(before))).tolist()

    @cached_property
    def _optimised(self) -> dict[Hashable, object]:
        array = self.rows_of_chunks
        return dict(array.__dask_optimize__(array.__dask_graph__(), array.__dask_keys__()))

    def graph(self) -> dict[Hashable, object]:
        return self._optimised

    def read_bytes(self, limits: Limits, threads: int) -> int:
        """A row of chunks, the chunks it was joined from, and the next ones on their way."""
        return 0 if self.sparse else 3 * self.band_rows * self.shape[1] * self.dtype.itemsize

    def _matrix(self, chunk: Data, rows: int | None = None) -> Matrix:
        """A chunk as samples × features. Dask does not check that it is what was declared."""
        sparse = hasattr(chunk, "tocsr")
        values = chunk if sparse else unmasked(chunk)
        axes = self.sample_ndim
        shape = math.prod(values.shape[:axes]), math.prod(values.shape[axes:])
        if shape[1] != self.shape[1] or rows not in (None, shape[0]):
            raise DataError(
                f"{self.name} made a chunk of {shape[0]} × {shape[1]}, but declares "
                f"{'?' if rows is None else rows} × {self.shape[1]}; correct its `chunks`"
            )
        if values.dtype.kind not in "biuf":
            raise DataError(f"{self.name} made a chunk of {values.dtype}; PCA needs real numbers")
        values = values if values.shape == shape else values.reshape(shape)
        values = as_matrix(values, self.name) if sparse else values
        return self.encoding.decode(values) if self.encoding else values

    def blocks(
        self, span: Span, limits: Limits, space: Workspace, tally: ReadCounts, inputs: Inputs = ()
    ) -> Blocks:
        for store in self.stores:
            if not os.path.isdir(store):  # zarr-python then makes up chunks of the fill value
                raise NotFoundError(f"{self.name} reads {store}, which cannot be seen from here")
        for unit, chunk in zip(self._units_in_use(span), inputs, strict=False):
            origin, first, rows = f"chunk {unit} of {self.name}", 0, None
            if self.starts is not None:
                origin, first = self.name, int(self.starts[unit])
                rows = int(self.starts[unit + 1]) - first
            data = self._matrix(chunk, rows)
            tally.values += data.shape[0] * data.shape[1]
            for piece in row_slices(data.shape[0], limits.block_rows):
                if len(block := self.in_use(data[piece], origin, first + piece.start, 0)):
                    yield block

    def map(self, function: Callable[..., np.ndarray], width: int, dtype: DTypeLike) -> Data:
        """A lazy array of `function(span, chunk)`: `width` values for each row in use."""
        import dask.array as da
        from dask.highlevelgraph import HighLevelGraph
        from dask.task_spec import Task, TaskRef

        counts = [np.nan] * self.units
        if self.starts is not None:
            counts = np.diff([self.position(start) for start in self.starts.tolist()]).tolist()
        name = f"streampca-{uuid.uuid4().hex}"
        tasks = {
            (name, unit, 0): Task((name, unit, 0), function, (unit, unit + 1), TaskRef(key))
            for unit, key in enumerate(map(self._key, range(self.units)))
        }
        graph = HighLevelGraph.from_collections(name, tasks, dependencies=[self.rows_of_chunks])
        result = da.Array(graph, name, (tuple(counts), (width,)), meta=np.empty((0, 0), dtype))
        return result if self.order is None else result[np.argsort(self.order)]


def counted(source: Source) -> Source:
    """Any source, with a known length."""
    return source.counted() if isinstance(source, LazySource) else source
