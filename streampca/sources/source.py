"""A `Source`: the matrix of samples × features, and what a pass needs of it."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from ..formats.encoding import Encoding
from ..formats.labels import Labels, concatenated
from ..formats.tables.columns import roles_shown
from ..kernels.blocks import Block, Blocks, Matrix
from ..kernels.workspace import Workspace
from ..options import Data
from ..storage.arrays import ReadCounts, StoredArray
from ..storage.memory import MemoryArray
from ..storage.parts import Limits, Part, count_before, index_from
from .selections import as_array, selection
from .variants import are_variants, listed_people

Span = tuple[int, int]  # of *units*: stored rows, or rows of a Dask array's chunks
Inputs = Sequence[Data]  # the chunks of a Dask array that a task is given


@dataclass(eq=False, repr=False)
class Source(ABC):
    """Data that has been opened: a small description, with no file held open.

    `streampca.open` returns one, and every function that takes data accepts it. Its values are
    read only when they are needed, and can be read any number of times.

    Attributes
    ----------
    shape : tuple of int
        The numbers of samples and features, (n, d), after `samples`. For a Dask array of unknown
        length, n is None.
    sample_shape, feature_shape : tuple of int
        The axes that were flattened into n and d.
    feature_names : ndarray of str, of shape (d,), or None
        The names of the features, if the data has them.
    dtype : numpy.dtype
        The type of the values as they are read.
    sparse : bool
        Whether the values are read as a sparse matrix.
    name : str
        What messages call the data.

    See Also
    --------
    streampca.open : Open data and choose its array, axes and samples.
    """

    parts: Sequence[Part]  # none if another library does the reading
    sample_labels: Sequence[Labels]  # one for each part
    features: Labels
    chosen: range | np.ndarray | None = None  # the rows in use, rising
    order: np.ndarray | None = None  # where each goes in an output, unless in that order
    epsilon: float = 0.0  # of the values, if they were converted on the way in
    files: tuple[str, ...] = ()  # that another library reads the values from
    other_features: Sequence[Labels] = ()  # of each file of a stack, for their columns
    logged: float = 0  # ln(base), if a file says that log1p has been applied

    # What each kind of source works out. Only a Dask array's `stored_rows` may be None.
    name: str = field(init=False)
    dtype: np.dtype = field(init=False)
    sparse: bool = field(init=False)
    encodings: list[Encoding] = field(init=False)
    rounding: float = field(init=False)  # the relative spacing of the coarsest floats, or 0
    stored_rows: Any = field(init=False)  # before `samples`
    stored_values: int = field(init=False)
    seconds_per_pass: float = field(init=False)  # a rough cost of reading it all on one core
    band_rows: int = field(init=False)  # to decode together, so that each chunk is decoded once

    @cached_property
    def arrays(self) -> list[StoredArray]:
        return [array for part in self.parts for array in part.arrays]

    @property
    def portable(self) -> bool:
        return all(array.portable for array in self.arrays)

    @cached_property
    def remote(self) -> bool:
        return any(array.remote for array in self.arrays)

    @property
    def in_memory(self) -> bool:
        return len(self.parts) == 1 and all(isinstance(a, MemoryArray) for a in self.arrays)

    def changed(self, **fields: object) -> Self:
        """A copy with other samples or labels."""
        source = object.__new__(type(self))
        vars(source).update(vars(self), **fields)
        return source

    @property
    def shape(self) -> tuple[Any, int]:
        rows = self.stored_rows if self.chosen is None else len(self.chosen)
        return rows, self.features.size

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

    @property
    def gap_note(self) -> str:
        """For an error about gaps: where they may have come from."""
        if are_variants(self.features):
            data = "files" if self.name.endswith(" more") else repr(self.name.split(":call_")[0])
            return f'. For genotypes: streampca.fit({data}, 10, scale="binomial", missing="mean")'
        declared = next(filter(None, (encoding.declaration for encoding in self.encodings)), "")
        note = f". The data declares as missing {declared}; missing_values=() reads them as values"
        return note if declared else ""

    def __repr__(self) -> str:
        kind = "sparse " if self.sparse else ""
        rows, width = self.shape
        shown = roles_shown(self.sample_labels[0], self.features) if self.sample_labels else {}
        columns = "".join(f"\n{role:<8} {names}" for role, names in shown.items())
        return f"<streampca.Source {self.name}: {rows} × {width} {kind}{self.dtype}{columns}>"

    def select(self, samples: object) -> Source:
        """This source with only some of its samples.

        Parameters
        ----------
        samples : slice, array of int or bool, or str
            As for `streampca.open`. Positions count among the samples that are in use.

        Returns
        -------
        Source
            A new description of the same data.
        """
        if are_variants(self.features):
            listed = listed_people(samples, self.row_labels(), self.name)
            if listed is not None:
                return self.with_rows(self.rows_in_order()[listed])
        in_use = self.chosen if self.order is None else self.rows_in_order()
        return self.with_rows(selection(samples, self.sample_labels, "samples", in_use))

    def with_rows(self, rows: range | np.ndarray) -> Source:
        """This source with these stored rows, in this order."""
        rising = rows.step > 0 if isinstance(rows, range) else (np.diff(rows) >= 0).all()
        if rising:
            return self.changed(chosen=rows, order=None)
        order = np.argsort(rows, kind="stable")
        return self.changed(chosen=np.asarray(rows)[order], order=order)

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

    def paths(self) -> list[str]:
        """The local files and stores behind the data, which no output may replace."""
        found = (location for array in self.arrays for location, _ in array.stamps)
        paths = {getattr(getattr(location, "archive", location), "path", "") for location in found}
        stores = (p.removesuffix("/zarr.json").removesuffix("/.zarray") for p in paths if p)
        return [*self.files, *stores]

    def inputs(self, span: Span) -> list[Hashable]:
        """The keys of `graph` that a span's task needs."""
        return []

    def graph(self) -> dict[Hashable, object]:
        return {}

    def narrowed(self, columns: np.ndarray) -> Source | None:
        """A source whose blocks have only these rising columns, if that spares any reading."""
        return None

    def position(self, row: int) -> int:
        """How many of the samples in use come before a stored row."""
        return row if self.chosen is None else count_before(self.chosen, row)

    def in_use(self, data: Matrix, origin: str, first: int, offset: int) -> Block:
        """The block of the rows in use, from those that begin at `first` in a part."""
        count, start = data.shape[0], offset + first
        stored = range(first, first + count)
        block = Block(data, origin, stored, self.position(start), offset=offset)
        if self.chosen is None:
            return block
        rows = self.chosen[block.position : self.position(start + count)]
        kept = index_from(rows, start)
        return replace(block.take(kept if len(rows) else slice(0, 0)), position=block.position)

    # What each kind of source supplies.

    @property
    @abstractmethod
    def extent(self) -> Span:
        """The units that a pass covers."""

    @abstractmethod
    def floor(self, unit: int) -> int:
        """The nearest unit at or before this one at which a span can begin for free."""

    @abstractmethod
    def blocks(
        self, span: Span, limits: Limits, space: Workspace, tally: ReadCounts, inputs: Inputs = ()
    ) -> Blocks:
        """The blocks of a span, each valid until the next."""

    @abstractmethod
    def read_bytes(self, limits: Limits, threads: int) -> int:
        """The most memory that `blocks` takes."""

    @abstractmethod
    def transposed(self) -> Source:
        """The features of a single part as rows, with all of its samples as columns.

        Files that are side by side become parts that follow one another.
        """

    @abstractmethod
    def fingerprint(self) -> Iterator[object]:
        """What changes when the data does."""
