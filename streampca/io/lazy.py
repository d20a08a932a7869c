"""Dask arrays as sources. Their tasks become the inputs of ours, in the same graph."""

import math
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import DataError
from ..kernels.blocks import Block, Matrix, as_matrix
from ..kernels.dense import row_slices
from ..kernels.workspace import Workspace
from .arrays import Tally, plain_array
from .labels import Packing
from .parts import Limits
from .source import Source, Span


@dataclass(frozen=True, eq=False, repr=False)
class LazySource(Source):
    """`array` has its `sample_ndim` sample axes first. A unit is a row of its chunks."""

    array: Any = None
    sample_ndim: int = 1
    packing: Packing | None = None

    def __post_init__(self) -> None:
        if self.array is None:
            return
        if any(map(math.isnan, self.array.shape[1:])):
            raise DataError("the Dask array has an unknown width; call its compute_chunk_sizes()")
        inner = math.prod(self.array.shape[1 : self.sample_ndim])
        counts = np.multiply(self.array.chunks[0], inner)
        known = not np.isnan(counts).any()
        vars(self).update(
            units=len(counts),
            starts=np.concatenate([[0], np.cumsum(counts)]).astype(np.int64) if known else None,
            band_rows=int(counts.max(initial=1)) if known else 1,
            dtype=self.packing.dtype if self.packing else self.array.dtype,
            is_sparse=not isinstance(self.array._meta, np.ndarray),
        )

    def __getstate__(self) -> dict[str, Any]:
        """Tasks get their chunks as arguments, and must not carry the whole graph as well."""
        return {**vars(self), "array": None, "rows_of_chunks": None}

    def _known(self, name: str) -> Any:
        return vars(self)[name]

    @property
    def name(self) -> str:
        return "the Dask array"

    @property
    def stored_rows(self) -> Any:
        return None if self._known("starts") is None else int(self._known("starts")[-1])

    @property
    def sample_shape(self) -> tuple[Any, ...]:
        return (None,) if self.stored_rows is None else super().sample_shape

    @property
    def rounding(self) -> float:
        return float(np.finfo(self.dtype).eps) if self.dtype.kind == "f" else 0.0

    @property
    def sparse(self) -> bool:
        return bool(self._known("is_sparse"))

    @property
    def stored_values(self) -> int:
        """Zero while the length is unknown. Sparse chunks are counted at their full size."""
        return int((self.stored_rows or 0) * self.shape[1])

    @property
    def seconds_per_pass(self) -> float:
        return 1e-9 * self.stored_values * (0.5 if self.sparse else self.dtype.itemsize)

    def counted(self) -> "LazySource":
        """With a known length, which takes a pass if it is not."""
        if self.stored_rows is not None:
            return self
        array = self.array.copy().compute_chunk_sizes()
        labels = replace(self.sample_labels[0], shape=array.shape[: self.sample_ndim])
        return replace(self, array=array, sample_labels=[labels])

    def select(self, samples: Any) -> Source:
        return Source.select(self.counted(), samples)

    def transposed(self) -> Source:
        axes = list(range(self.array.ndim))
        array = self.array.transpose(axes[self.sample_ndim :] + axes[: self.sample_ndim])
        ndim = len(axes) - self.sample_ndim
        return LazySource(
            (),
            [self.features],
            self.sample_labels[0],
            array=array,
            sample_ndim=ndim,
            packing=self.packing,
        )

    def fingerprint(self) -> Iterator[Any]:
        yield self.array.name, self.chosen

    @property
    def extent(self) -> Span:
        return 0, self._known("units")

    def floor(self, unit: int) -> int:
        return unit

    @cached_property
    def rows_of_chunks(self) -> Any:
        return self.array.rechunk(dict.fromkeys(range(1, self.array.ndim), -1), method="tasks")

    def inputs(self, span: Span) -> list[Any]:
        array = self.rows_of_chunks
        return [(array.name, unit, *[0] * (array.ndim - 1)) for unit in range(*span)]

    def graph(self) -> dict[Any, Any]:
        array = self.rows_of_chunks
        return dict(array.__dask_optimize__(array.__dask_graph__(), array.__dask_keys__()))

    def read_bytes(self, limits: Limits, threads: int) -> int:
        """A row of chunks, the chunks it was joined from, and the next ones on their way."""
        return 0 if self.sparse else 3 * self.band_rows * self.shape[1] * self.dtype.itemsize

    def matrix(self, chunk: Any) -> Matrix:
        if hasattr(chunk, "tocsr"):
            return as_matrix(chunk, self.name)
        values = plain_array(chunk)
        values = values.reshape(
            math.prod(values.shape[: self.sample_ndim]), -1 if values.size else self.shape[1]
        )
        if values.shape[1] != self.shape[1] or values.dtype.kind not in "biuf":
            raise DataError(
                f"{self.name} made a {chunk.dtype} chunk of shape {chunk.shape}, not what it declares"
            )
        return self.packing.decode(values) if self.packing else values

    def blocks(
        self, span: Span, limits: Limits, space: Workspace, tally: Tally, inputs: Sequence[Any] = ()
    ) -> Iterator[Block]:
        starts = self._known("starts")
        for unit, chunk in zip(range(*span), inputs, strict=True):
            data = self.matrix(chunk)
            tally.values += data.shape[0] * data.shape[1]
            origin, first = (
                (f"chunk {unit} of {self.name}", 0)
                if starts is None
                else (self.name, int(starts[unit]))
            )
            for piece in row_slices(data.shape[0], limits.block_rows):
                if len(block := self.in_use(data[piece], origin, first + piece.start, 0)):
                    yield block

    def map(self, function: Callable[..., np.ndarray], width: int, dtype: Any) -> Any:
        """A lazy array of `function(span, chunk)`, which gives `width` values for each row in use."""
        import dask.array as da
        from dask.highlevelgraph import HighLevelGraph
        from dask.task_spec import Task, TaskRef

        starts = self._known("starts")
        units = range(self._known("units"))
        counts = (
            [np.nan] * len(units)
            if starts is None
            else np.diff([self.position(int(s)) for s in starts]).tolist()
        )
        name = f"streampca-{uuid.uuid4().hex}"
        tasks = {
            (name, unit, 0): Task((name, unit, 0), function, (unit, unit + 1), TaskRef(key))
            for unit, key in zip(units, self.inputs(self.extent), strict=True)
        }
        graph = HighLevelGraph.from_collections(name, tasks, dependencies=[self.rows_of_chunks])
        result = da.Array(graph, name, (tuple(counts), (width,)), meta=np.empty((0, 0), dtype))
        return result if self.order is None else result[np.argsort(self.order)]
