"""A block of samples, and every operation on one, whether it is dense or CSR."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np

from ..errors import DataError
from . import dense, sparse
from .dense import Groups, Probes
from .workspace import Workspace, quiet

Array = np.ndarray
Matrix: TypeAlias = Any  # a 2-D ndarray or a canonical scipy.sparse.csr_array

DENSE_PIECE = 2**20  # values of a sparse block that are filled in at a time


@dataclass(eq=False, slots=True)  # not frozen, which is slow to make
class Block:
    """Rows in memory, and where they came from. `data` may be the caller's: never write to it."""

    data: Matrix
    origin: str
    rows: range | Array  # each row's number within `origin`
    position: int = 0  # of the first row, among the samples in use
    offset: int = 0  # stored rows in the parts before `origin`
    weights: Array | None = None
    columns: Array | None = None  # each column's feature number, unless they are all there
    transposed: bool = False  # its rows are features

    def __len__(self) -> int:
        return int(self.data.shape[0])

    def with_data(self, data: Matrix) -> "Block":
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

    def take(self, rows: slice | Array) -> "Block":
        if isinstance(rows, slice):
            numbers, skipped = self.rows[rows], rows.start
        else:
            numbers, skipped = self.row_numbers[rows], 0
        return replace(
            self,
            data=self.data[rows],
            rows=numbers,
            position=self.position + skipped,
            weights=None if self.weights is None else self.weights[rows],
        )

    def dense_pieces(self) -> Iterator["Block"]:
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


def is_dense(data: Matrix) -> bool:
    return isinstance(data, np.ndarray)


def _route(space: Workspace) -> Any:
    """The module that does this job's dense products."""
    if not space.tiled:
        return dense
    from . import tiled

    return tiled


def widened(data: Matrix, space: Workspace) -> Matrix:
    """Float16 as float32 where that is quick, since NumPy handles it one value at a time."""
    return _route(space).plain(data, space) if space.tiled and data.dtype == np.float16 else data


def to_dense(data: Matrix) -> Array:
    return data if is_dense(data) else data.toarray()


def as_matrix(data: Any, where: str) -> Matrix:
    """An array or sparse matrix from elsewhere, in one of the two forms."""
    if not hasattr(data, "tocsr"):
        return np.asarray(data, np.float64)
    if hasattr(data, "indptr"):  # converting a damaged matrix would crash
        sparse.check_structure(data, where)
    data = data.tocsr()
    return sparse.checked(data.data, data.indices, data.indptr, data.shape[1], where)


def stored_values(data: Matrix) -> Array:
    return data if is_dense(data) else data.data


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
    return function(data) if is_dense(data) else sparse.with_data(data, function(data.data))


def take_columns(data: Matrix, columns: Array) -> Matrix:
    return data.take(columns, axis=1) if is_dense(data) else sparse.canonical(data[:, columns])


def in_float64(data: Matrix, name: str, space: Workspace) -> Matrix:
    """Dense data as a copy in a buffer, to be changed in place. Sparse data is left as it is."""
    if not is_dense(data):
        return data
    data = _route(space).plain(data, space) if space.tiled else data
    out = dense.buffer_like(data, name, np.float64, space)
    np.copyto(out, data)
    return out


def row_totals(data: Matrix, squared: bool) -> Array:
    """Each row's sum, or sum of squares, over its finite values. Dense data must be float64."""

    def totals(values: Array) -> Array:
        if not is_dense(data):
            return sparse.row_sums(data, np.square(values, dtype=float) if squared else values)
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

    return as_matrix(
        hstack([csr_array(p.astype(np.float64)) for p in pieces], format="csr"), "X and y"
    )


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


def add_squares(
    out: Array, data: Matrix, weights: Array | None, shift: Array, space: Workspace
) -> Groups:
    """Add each feature's weighted sum of squares about the block's mean to `out`."""
    if is_dense(data):
        values, groups = dense.centre(data, weights, shift, space)
        out += dense.squares(values)
        return groups
    centred = sparse.centre(data, weights, shift, space)
    out += centred.squares
    return centred.groups


def add_scatter(
    out: Array,
    data: Matrix,
    weights: Array | None,
    shift: Array,
    probes: Probes | None,
    space: Workspace,
) -> Groups:
    """Add the scatter within groups of rows to the upper triangle of `out`."""
    if is_dense(data):
        return _route(space).add_scatter(out, data, weights, shift, probes, space)
    rows, width = data.shape
    if space.compiled and probes is None and sparse.scatter_cost(data) < rows * width**2:
        centred = sparse.centre(data, weights, shift, space)
        sparse.add_scatter(out, centred, space)
        return centred.groups
    pieces = [
        _route(space).add_scatter(
            out, data[at].toarray(), None if weights is None else weights[at], shift, probes, space
        )
        for at in dense.row_slices(rows, max(dense.SLAB_ROWS, DENSE_PIECE // width))
    ]
    return Groups(*map(np.concatenate, zip(*pieces, strict=True)))


def add_finite_scatter(
    out: Array, data: Matrix, shift: Array, probes: Probes | None, space: Workspace
) -> Groups | None:
    """`add_scatter` for leading rows that it finds finite, if it can tell that at no cost."""
    if not (space.tiled and is_dense(data) and data.shape[1] > _route(space).NARROW_WIDTH // 2):
        return None
    groups = _route(space).add_scatter(out, data, None, shift, probes, space, until_gap=True)
    return groups if len(groups.weights) else None


def add_product(
    out: Array,
    sums: Array,
    data: Matrix,
    weights: Array | None,
    shift: Array,
    basis: Array,
    space: Workspace,
) -> Groups:
    """For the centred block Z, add Z.T @ Z @ basis to `out` and Z's column squares to `sums`."""
    if is_dense(data):
        return _route(space).add_product(out, sums, data, weights, shift, basis, space)
    centred = sparse.centre(data, weights, shift, space)
    sums += centred.squares
    sparse.add_product(out, centred, basis, space)
    return centred.groups


def project_dense(data: Array, shift: Array, mean: Array, basis: Array, space: Workspace) -> Array:
    return _route(space).project(data, shift, mean, basis, space)


def project(
    data: Matrix, shift: Array, mean: Array, basis: Array, far: Array, space: Workspace
) -> Array:
    """(data - shift - mean) @ basis in float64. A compiled job's basis must be `dense.padded`.

    `far` lists the features whose centre is too far from zero to subtract after the product.
    """
    if is_dense(data) and (space.tiled or len(far)):
        return project_dense(data, shift, mean, basis, space)
    implicit = shift + mean
    if is_dense(data):
        scores = (data if data.dtype == np.float64 else in_float64(data, "centred", space)) @ basis
    else:
        if len(far):
            values = data[:, far].toarray() - shift[far] - mean[far]
            data, implicit[far] = sparse.replace_columns(data, far, values), 0
        scores = sparse.times(data, basis, space)
    return dense.with_each_row(np.subtract, scores, implicit @ basis, scores)
