"""A block of samples, and the steps on its values, whether it is dense or CSR."""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ..errors import DataError
from . import dense, sparse
from .calls import Calls
from .workspace import Array, Workspace, quiet

type Matrix = Any  # a 2-D ndarray, a canonical scipy.sparse.csr_array, or `Calls`

DENSE_PIECE = 2**20  # values of a sparse block that are filled in at a time


@dataclass(eq=False, slots=True)  # not frozen, which is slow to make
class Block:
    """Rows in memory, and where they came from. `data` may be the caller's: never write to it."""

    data: Matrix
    origin: str
    rows: range | Array  # each row's number within `origin`
    position: int = 0  # of the first row, among the samples in use
    offset: int = 0  # stored rows in the parts before `origin`
    sides: Mapping[str, Array] = field(default_factory=dict)  # named side columns
    columns: Array | None = None  # each column's feature number, unless they are all there
    transposed: bool = False  # its rows are features

    def __len__(self) -> int:
        return int(self.data.shape[0])

    @property
    def weights(self) -> Array | None:
        return self.sides.get("sample_weight")

    def with_data(self, data: Matrix) -> Block:
        return self if data is self.data else replace(self, data=data)

    @property
    def row_numbers(self) -> Array:
        rows = self.rows
        return np.arange(rows.start, rows.stop, rows.step) if isinstance(rows, range) else rows

    def place(self, row: int, column: int | None = None) -> str:
        if self.transposed and column is not None:
            return f"{self.origin}, row {self.feature(column)}, feature {self.rows[row]}"
        where = f"{self.origin}, row {self.rows[row]}"
        return where if column is None else f"{where}, feature {self.feature(column)}"

    def feature(self, column: int) -> int:
        return int(column if self.columns is None else self.columns[column])

    def take(self, rows: slice | Array) -> Block:
        if isinstance(rows, slice):
            numbers, skipped = self.rows[rows], rows.start
        else:
            numbers, skipped = self.row_numbers[rows], 0
        return replace(
            self,
            data=self.data[rows],
            rows=numbers,
            position=self.position + skipped,
            sides={name: values[rows] for name, values in self.sides.items()},
        )

    def dense_pieces(self) -> Iterator[Block]:
        """The block itself if it is dense, else a few filled-in rows at a time."""
        if is_dense(self.data):
            yield self
            return
        for rows in dense.row_slices(len(self), DENSE_PIECE // self.data.shape[1]):
            piece = self.take(rows)
            yield replace(piece, data=piece.data.toarray())

    def refuse_infinity(self) -> None:
        values = stored_values(self.data)
        if (infinite := np.isinf(values)).any():
            raise DataError(
                f"{self.place(*find(self.data, infinite))} is {values[infinite][0]}; PCA needs "
                "finite values. Leave it out with `samples` or `features`, or make it NaN and "
                "set `missing`"
            )

    def gaps(self) -> Any:
        """Where a dense block is NaN. Infinity is an error under every policy."""
        self.refuse_infinity()
        return np.isnan(self.data)


# Closed, and not left to a traceback, since it may hold files open.
type Blocks = Generator[Block]


def is_dense(data: Matrix) -> bool:
    return isinstance(data, np.ndarray)


def is_packed(data: Matrix) -> bool:
    """Only blocks of features are, so no summary meets one."""
    return isinstance(data, Calls)


def _plain(data: Array, space: Workspace) -> Array:
    """As native floats where the compiled kernels are at hand, which convert faster than NumPy."""
    if not space.tiled:
        return data
    from . import tiled

    return tiled.plain(data, space)


def widened(data: Matrix, space: Workspace) -> Matrix:
    """Float16 as float32 where that is quick, since NumPy handles it one value at a time."""
    return _plain(data, space) if data.dtype.char == "e" and is_dense(data) else data


def to_dense(data: Matrix) -> Array:
    return data if is_dense(data) else data.toarray()


def as_matrix(data: Matrix, where: str) -> Matrix:
    """An array or sparse matrix from elsewhere, in one of the two forms."""
    if not hasattr(data, "tocsr"):
        return np.asarray(data, np.float64)
    if hasattr(data, "indptr"):  # converting a damaged matrix would crash
        sparse.check_structure(data, where)
    data = data.tocsr()
    return sparse.checked(data.data, data.indices, data.indptr, data.shape[1], where)


def stored_values(data: Matrix) -> Array:
    return data if is_dense(data) else data.values if is_packed(data) else data.data


def nbytes(data: Matrix) -> int:
    return int(data.nbytes if is_dense(data) else data.data.nbytes + data.indices.nbytes)


def all_finite(data: Matrix) -> bool:
    return dense.all_finite(stored_values(data))


def first_row(data: Matrix) -> Array:
    return to_dense(data[:1])[0].astype(np.float64)


def find(data: Matrix, flagged: Array) -> tuple[int, int]:
    """Row and column of the first of the `stored_values` that is flagged."""
    at = int(np.argmax(flagged))
    if is_dense(data):
        return divmod(at, data.shape[1])
    return int(np.searchsorted(data.indptr, at, "right")) - 1, int(data.indices[at])


def map_values(data: Matrix, function: Callable[[Array], Array]) -> Matrix:
    """Apply an elementwise function that keeps zero at zero."""
    if is_packed(data):
        return replace(data, values=function(data.values))
    return function(data) if is_dense(data) else sparse.with_data(data, function(data.data))


def take_columns(data: Matrix, columns: Array, space: Workspace | None = None) -> Matrix:
    if is_dense(data) or is_packed(data):
        return data.take(columns, axis=1)
    return sparse.take_columns(data, columns, space)


def with_columns(data: Matrix, columns: Array, values: Array) -> Matrix:
    """A copy with one value down each of some columns. Dense rows without any value stay so."""
    if not is_dense(data):
        return sparse.replace_columns(data, columns, np.tile(values, (data.shape[0], 1)))
    out = data.astype(np.float64)
    out[:, columns] = np.nan
    out[np.ix_(~np.isnan(out).all(axis=1), columns)] = values
    return out


def in_float64(data: Matrix, name: str, space: Workspace) -> Matrix:
    """Dense data as a copy in a buffer, to be changed in place. Sparse data is left as it is."""
    if not is_dense(data):
        return data
    data = _plain(data, space)
    out = dense.buffer_like(data, name, np.float64, space)
    np.copyto(out, data)
    return out


def row_totals(data: Matrix, squared: bool, space: Workspace) -> Array:
    """Each row's sum, or sum of squares, over its finite values. Dense data must be float64."""

    def totals(values: Array) -> Array:
        if not is_dense(data):
            terms = np.square(values, dtype=float) if squared else values
            return sparse.row_sums(data, terms, space)
        return np.einsum("ij,ij->i", values, values) if squared else np.einsum("ij->i", values)

    values = stored_values(data)
    with quiet():
        found = totals(values)
    return found if dense.all_finite(found) else totals(np.where(np.isfinite(values), values, 0))


def scale_rows(data: Matrix, factors: Array) -> Matrix:
    """Dense data is scaled in place."""
    if is_dense(data):
        return np.multiply(data, factors[:, None], out=data)
    return sparse.scale_rows(data, factors)


def clip(data: Matrix, low: Array, high: Array) -> Matrix:
    """Limit each feature to its bounds, filling in only those whose bounds exclude zero."""
    if is_dense(data):
        return np.clip(data, low, high)
    clipped = sparse.with_data(data, np.clip(data.data, low[data.indices], high[data.indices]))
    moved = np.flatnonzero((low > 0) | (high < 0))
    if not len(moved):
        return clipped
    values = np.clip(data[:, moved].toarray(), low[moved], high[moved])
    return sparse.replace_columns(clipped, moved, values)


def fill_gaps(data: Matrix, fill: Array) -> Matrix:
    """Replace NaN by each feature's `fill`, except in rows that have no value at all."""
    gaps = np.isnan(stored_values(data))
    if is_dense(data):
        filled = data.astype(np.float64)
        np.copyto(filled, fill, where=gaps)
        filled[gaps.all(axis=1)] = np.nan
        return filled
    gaps &= np.repeat(sparse.row_sums(data, gaps) < data.shape[1], np.diff(data.indptr))
    return sparse.with_data(data, np.where(gaps, fill[data.indices], data.data))


def side_by_side(pieces: Sequence[Matrix]) -> Matrix:
    if all(map(is_dense, pieces)):
        return np.hstack(pieces)
    from scipy.sparse import csr_array, hstack

    joined = hstack([csr_array(piece.astype(np.float64)) for piece in pieces], format="csr")
    return as_matrix(joined, "X and y")


def extremes(data: Matrix) -> tuple[Array, Array, Array]:
    """Per feature: the least value, the greatest, and how many are not zero.

    Dense data may have NaN, which counts as not zero.
    """
    if is_dense(data):
        low, high = dense.down_columns(np.fmin, data), dense.down_columns(np.fmax, data)
        return low, high, dense.count_in_columns(data != 0)
    rows, width = data.shape
    stored = np.bincount(data.indices, minlength=width)
    low = np.where(stored < rows, 0, np.inf).astype(data.dtype)
    high = 0 - low
    np.minimum.at(low, data.indices, data.data)
    np.maximum.at(high, data.indices, data.data)
    return low, high, stored - np.bincount(data.indices[data.data == 0], minlength=width)
