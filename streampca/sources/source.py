"""A `Source`: the matrix of samples × features that one or more stored arrays make up."""

import itertools
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..formats.encoding import Encoding
from ..formats.labels import Labels, concatenated
from ..kernels.blocks import Block, Matrix
from ..kernels.workspace import Workspace
from ..storage.arrays import ReadCounts, Session, StoredArray
from ..storage.parts import Limits, Part, count_before, index_from
from .decoded import DecodedPart
from .selections import as_array, selection

Span = tuple[int, int]


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    """Data that has been opened: a small description, with no file held open.

    Attributes
    ----------
    shape : (n, d), after `samples`
    sample_shape, feature_shape : the axes that were flattened into n and d
    feature_names : (d,) array of str, or None
    """

    parts: Sequence[Part]
    sample_labels: Sequence[Labels]  # one for each part
    features: Labels
    chosen: range | np.ndarray | None = None  # the rows in use, rising
    order: np.ndarray | None = None  # where each goes in an output, unless in that order
    epsilon: float | None = None  # of the values, if they were converted on the way in
    files: tuple[str, ...] = ()  # that another library reads the values from
    other_features: Sequence[Labels] = ()  # of each file of a stack, for their flags
    logged: bool = False  # whether a file says that log1p has been applied

    @cached_property
    def offsets(self) -> list[int]:
        return [0, *itertools.accumulate(part.shape[0] for part in self.parts)]

    @property
    def name(self) -> str:
        more = len(self.parts) - 1
        return self.parts[0].name + (f" and {more} more" if more else "")

    @property
    def stored_rows(self) -> Any:
        """How many rows there are before `samples`; None if that is not known yet."""
        return self.offsets[-1]

    @property
    def shape(self) -> tuple[Any, int]:
        rows = self.stored_rows if self.chosen is None else len(self.chosen)
        return rows, math.prod(self.features.shape)

    @property
    def sample_shape(self) -> tuple[Any, ...]:
        shapes = [labels.shape for labels in self.sample_labels]
        if self.chosen is not None or not shapes[0] or len({shape[1:] for shape in shapes}) > 1:
            return (self.shape[0],)
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])

    @property
    def feature_shape(self) -> tuple[int, ...]:
        return self.features.shape

    @property
    def feature_names(self) -> np.ndarray | None:
        return self.features.names

    @cached_property
    def dtype(self) -> np.dtype:
        return np.result_type(*{part.dtype for part in self.parts})

    @property
    def rounding(self) -> float:
        """The relative spacing of the coarsest floats in the data; 0 for integers."""
        floats = {part.dtype for part in self.parts if part.dtype.kind == "f"}
        return self.epsilon or max((float(np.finfo(dtype).eps) for dtype in floats), default=0.0)

    @cached_property
    def sparse(self) -> bool:
        return all(part.sparse for part in self.parts)

    @cached_property
    def arrays(self) -> list[StoredArray]:
        return [array for part in self.parts for array in part.arrays]

    @property
    def encodings(self) -> list[Encoding]:
        return [p.encoding for p in self.parts if isinstance(p, DecodedPart) and p.encoding]

    @property
    def gap_note(self) -> str:
        """For an error about gaps: where they may have come from."""
        declared = next(filter(None, (encoding.declaration for encoding in self.encodings)), "")
        note = f". The data declares as missing {declared}; missing_values=() reads them as values"
        return note if declared else ""

    @property
    def portable(self) -> bool:
        return all(array.portable for array in self.arrays)

    @cached_property
    def remote(self) -> bool:
        return any(array.remote for array in self.arrays)

    @cached_property
    def stored_values(self) -> int:
        return sum(part.stored_values for part in self.parts)

    @cached_property
    def seconds_per_pass(self) -> float:
        """A rough cost of reading everything on one core."""
        return sum(math.prod(a.shape) * a.dtype.itemsize * a.seconds_per_byte for a in self.arrays)

    def __repr__(self) -> str:
        kind = "sparse " if self.sparse else ""
        return (
            f"<streampca.Source {self.name}: {self.shape[0]} × {self.shape[1]} {kind}{self.dtype}>"
        )

    def select(self, samples: Any) -> "Source":
        """This source with only some of its samples."""
        rows = selection(samples, self.sample_labels, "samples", self._rows_in_use())
        return self.with_rows(rows)

    def _rows_in_use(self) -> range | np.ndarray | None:
        return self.chosen if self.order is None else self.rows_in_order()

    def with_rows(self, rows: range | np.ndarray) -> "Source":
        """This source with these stored rows, in this order."""
        rising = rows.step > 0 if isinstance(rows, range) else (np.diff(rows) >= 0).all()
        if rising:
            return replace(self, chosen=rows, order=None)
        order = np.argsort(rows, kind="stable")
        return replace(self, chosen=np.asarray(rows)[order], order=order)

    def rows_in_order(self) -> np.ndarray:
        """The stored row behind each row of an output."""
        rows = as_array(range(self.stored_rows) if self.chosen is None else self.chosen)
        return rows if self.order is None else rows[np.argsort(self.order)]

    def row_labels(self) -> Labels:
        """The labels of the samples in use: on their grid, or else along one axis."""
        parts = self.sample_labels
        if len(parts) == 1 and self.chosen is None:
            return parts[0]
        return concatenated(parts).at(self.rows_in_order() if self.chosen is not None else None)

    def transposed(self) -> "Source":
        """The features of a single part as rows, with all of its samples as columns."""
        part, columns = self.parts[0], getattr(self.parts[0], "columns", None)
        turned = part.transposed(self.chosen)
        labels = self.features if columns is None else Labels(turned.shape[:1], ("",))
        return Source([turned], [labels], self.sample_labels[0], columns)

    def paths(self) -> list[str]:
        """The local files and stores behind the data, which no output may replace."""
        found = (location for array in self.arrays for location, _ in array.stamps)
        paths = {getattr(getattr(location, "archive", location), "path", "") for location in found}
        return [
            *self.files,
            *(p.removesuffix("/zarr.json").removesuffix("/.zarray") for p in paths if p),
        ]

    def fingerprint(self) -> Iterator[Any]:
        yield self.shape, self.feature_shape, self.chosen
        for part in self.parts:
            stored = getattr(part, "stored", part)
            yield getattr(stored, "row_axes", None), getattr(stored, "by_rows", None)
            for array in part.arrays:
                yield from array.fingerprint()
        yield from (encoding.marks for encoding in self.encodings if encoding.given)

    # A span is a range of *units*: of stored rows here, of chunks in a Dask array.

    @property
    def extent(self) -> Span:
        """The units that a pass covers."""
        if self.chosen is None or not len(self.chosen):
            return 0, self.stored_rows if self.chosen is None else 0
        return self.floor(int(self.chosen[0])), int(self.chosen[-1]) + 1

    @cached_property
    def band_rows(self) -> int:
        """The rows that must be decoded together if each chunk is to be decoded once."""
        return max(part.edges.step for part in self.parts)

    def floor(self, unit: int) -> int:
        """The nearest unit at or before this one at which a span can begin for free."""
        at = bisect_right(self.offsets, unit) - 1
        if at == len(self.parts):
            return unit
        return self.offsets[at] + self.parts[at].edges.floor(unit - self.offsets[at])

    def inputs(self, span: Span) -> list[Any]:
        """The keys of `graph` that a span's task needs."""
        return []

    def graph(self) -> dict[Any, Any]:
        return {}

    def read_bytes(self, limits: Limits, threads: int) -> int:
        return max(part.read_bytes(limits, threads) for part in self._distinct_parts)

    @cached_property
    def _distinct_parts(self) -> list[Part]:
        kinds = {
            (p.shape, p.dtype, p.edges.step, p.stored_values, type(p.arrays[0])): p
            for p in self.parts
        }
        return list(kinds.values())

    def position(self, row: int) -> int:
        """How many of the samples in use come before a stored row."""
        return row if self.chosen is None else count_before(self.chosen, row)

    def in_use(self, data: Matrix, origin: str, first: int, offset: int) -> Block:
        """The block of the rows in use, from those that begin at `first` in a part."""
        count = data.shape[0]
        block = Block(
            data, origin, range(first, first + count), self.position(offset + first), offset=offset
        )
        if self.chosen is None:
            return block
        rows = self.chosen[block.position : self.position(offset + first + count)]
        kept = index_from(rows, offset + first)
        return replace(block.take(kept if len(rows) else slice(0, 0)), position=block.position)

    def blocks(
        self,
        span: Span,
        limits: Limits,
        space: Workspace,
        tally: ReadCounts,
        inputs: Sequence[Any] = (),
    ) -> Iterator[Block]:
        """The blocks of a span, each valid until the next."""
        touched = range(bisect_right(self.offsets, span[0]) - 1, bisect_left(self.offsets, span[1]))
        for at in touched:
            part, offset = self.parts[at], self.offsets[at]
            start, stop = max(span[0] - offset, 0), min(span[1] - offset, part.shape[0])

            def wanted(first: int, last: int, offset: int = offset) -> bool:
                return self.position(offset + first) < self.position(offset + last)

            # Before, in case this process cannot see the files; after, in case they changed.
            part.arrays[0].verify()
            with Session(space, tally) as session:
                for first, data in part.blocks(start, stop, limits, session, wanted):
                    if len(block := self.in_use(data, part.name, first, offset)):
                        yield block
            for array in part.arrays:
                array.verify()
