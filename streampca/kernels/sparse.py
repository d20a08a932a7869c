"""Products of CSR blocks, centred without being filled in.

Centring after a product cancels where a mean is large beside its spread. That takes a feature
that is stored in over half of the rows, since in the others mean² ≤ variance. So those few are
filled in and centred explicitly, and the rest implicitly.
"""

from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..errors import ReadError
from .dense import THREAD_WORK, Groups, exact_float, read_only, weights_or_ones
from .workspace import Array, Workspace

Csr: TypeAlias = Any  # scipy.sparse.csr_array, which costs 0.1 s to import

SLAB_ENTRIES = 360_000
CACHED_BYTES = 700_000
PAIR_COST = 65  # of one scattered multiply-add


def csr(data: Array, indices: Array, indptr: Array, width: int) -> Csr:
    from scipy.sparse import csr_array

    return csr_array((data, indices, indptr), shape=(len(indptr) - 1, width))


def check_indices(indices: Array, size: int, where: str) -> None:
    if len(indices) and not 0 <= indices.min() <= indices.max() < size:
        bad = indices[(indices < 0) | (indices >= size)][0]
        raise ReadError(f"{where}: sparse index {bad} is outside 0 to {size - 1}")


def check_structure(matrix: Csr, where: str) -> None:
    """Prove a SciPy CSR or CSC matrix safe to walk."""
    indptr = matrix.indptr
    if indptr[0] != 0 or (np.diff(indptr) < 0).any() or indptr[-1] > len(matrix.indices):
        raise ReadError(f"{where}: indptr does not rise from 0 to the number of entries")
    check_indices(matrix.indices, matrix.shape[getattr(matrix, "format", "") != "csc"], where)


def checked(data: Array, indices: Array, indptr: Array, width: int, where: str) -> Csr:
    """A canonical CSR block of floats from untrusted entries, which are left as they are."""
    check_indices(indices, width, where)
    index = np.int32 if max(width, len(data)) < 2**31 else np.int64
    data = np.ascontiguousarray(data, exact_float(data.dtype))
    return canonical(csr(data, np.ascontiguousarray(indices, index), indptr.astype(index), width))


def canonical(block: Csr) -> Csr:
    """The block with each row's indices sorted and distinct."""
    if block.has_canonical_format:
        return block
    block = block.tocsc().tocsr()  # sorts in linear time, and copies
    if not block.has_canonical_format:
        block = block.astype(np.float64)
        block.sum_duplicates()
    return block


def with_data(block: Csr, data: Array) -> Csr:
    return csr(data, block.indices, block.indptr, block.shape[1])


def scale_rows(block: Csr, factors: Array) -> Csr:
    return with_data(block, block.data * np.repeat(factors, np.diff(block.indptr)))


def row_sums(block: Csr, values: Array, space: Workspace | None = None) -> Array:
    if space and space.compiled:
        from .compiled import sparse_loops

        return sparse_loops.row_sums(_entries(block)[0], read_only(values))
    sums = np.zeros(block.shape[0])
    filled = np.flatnonzero(np.diff(block.indptr))
    sums[filled] = np.add.reduceat(values, block.indptr[filled], dtype=np.float64)
    return sums


def take_columns(block: Csr, columns: Array, space: Workspace | None) -> Csr:
    if not (space and space.compiled) or (columns[1:] <= columns[:-1]).any():
        return canonical(block[:, columns])
    from .compiled import sparse_loops

    places = np.full(block.shape[1], -1, block.indices.dtype)
    places[columns] = np.arange(len(columns))
    kept = space.buffer("kept entries", (block.nnz,), f"u{block.indptr.itemsize}")
    data, indices, indptr = sparse_loops.take_columns(*_entries(block), places, kept)
    return csr(data, indices, indptr, len(columns))


def replace_columns(block: Csr, columns: Array, values: Array) -> Csr:
    """The block with the sorted `columns` replaced by the dense `values`."""
    rows, width = block.shape
    kept = np.ones(width)
    kept[columns] = 0
    starts = np.arange(rows + 1, dtype=block.indices.dtype) * len(columns)
    filled = csr(values.ravel(), np.tile(columns.astype(starts.dtype), rows), starts, width)
    return with_data(block, block.data * kept[block.indices]) + filled


def _entries(block: Csr) -> tuple[Array, Array, Array]:
    """indptr, indices and data in the few forms that are compiled for."""
    stored = (block.indptr, block.indices, block.data)
    indptr, indices, data = (read_only(np.ascontiguousarray(array)) for array in stored)
    return indptr.view(f"u{indptr.itemsize}"), indices.view(f"u{indices.itemsize}"), data


def _column_sums(block: Csr, weights: Array, space: Workspace) -> tuple[Array, Array, Array]:
    width = block.shape[1]
    if space.compiled:
        from .compiled import sparse_loops

        return sparse_loops.column_sums(*_entries(block), weights, width)
    each = np.repeat(weights, np.diff(block.indptr))
    weighted = each * block.data
    add_up = partial(np.bincount, block.indices, minlength=width)
    return add_up(each), add_up(weighted), add_up(weighted * block.data)


def add_power_sums(
    out: Array, block: Csr, groups: Array, factors: Array, limits: Array | None, space: Workspace
) -> None:
    """Add each value, times its row's factor and at most its limit, and its square, to
    out[group, column]."""
    if space.compiled:
        from .compiled import sparse_loops

        sparse_loops.add_power_sums(out, *_entries(block), groups, factors, limits)
        return
    places = np.repeat(groups * block.shape[1], np.diff(block.indptr)) + block.indices
    values = scale_rows(block, factors).data
    if limits is not None:
        np.minimum(values, limits.take(places), out=values)
    for sums, powers in zip(out.reshape(-1, 2).T, (values, values**2), strict=True):
        np.add.at(sums, places, powers)


class Centred(NamedTuple):
    """A centred, weighted block Z = values - outer(roots, residual)."""

    values: Csr
    roots: Array
    residual: Array
    squares: Array
    groups: Groups


def centre(block: Csr, weights: Array | None, shift: Array, space: Workspace) -> Centred:
    row_weights = weights_or_ones(weights, block.shape[0])
    total = row_weights.sum()
    stored, sums, squares = _column_sums(block, row_weights, space)
    residual = sums / total
    squares = squares - sums * residual
    mean = residual - shift
    full = np.flatnonzero(stored > total / 2)
    if len(full):
        values = block[:, full].toarray() - shift[full]
        mean[full] = row_weights @ values / total
        values -= mean[full]
        residual[full], squares[full] = 0, row_weights @ values**2
        block = replace_columns(block, full, values)
    roots = np.sqrt(row_weights)
    if weights is not None:
        block = scale_rows(block, roots)
    return Centred(block, roots, residual, squares, Groups(np.array([total]), mean[None]))


def scatter_cost(block: Csr) -> float:
    """The cost of X.T @ X, in the units in which a dense one costs n·d²."""
    return PAIR_COST * float(np.square(np.diff(block.indptr), dtype=np.float64).sum() / 2)


def add_scatter(out: Array, centred: Centred, space: Workspace) -> None:
    """Add Z.T @ Z to the upper triangle of `out`."""
    from .compiled import sparse_loops

    block = centred.values
    excess = centred.residual * np.sqrt(centred.groups.weights[0])
    entries, slab = _entries(block), max(1, SLAB_ENTRIES * block.shape[0] // max(1, block.nnz))

    def work(_: Workspace, member: int, members: int) -> None:
        sparse_loops.add_pairs(out, *entries, slab, member, members)
        sparse_loops.subtract_outer(out, excess, member, members)

    space.share(work, int(scatter_cost(block) / THREAD_WORK))


def _cached_rows(matrix: Array, block: Csr) -> int:
    """How many of a dense factor's rows to work on at a time: what fits in cache, unless so few
    would leave the block's other axis with hardly an entry each."""
    worthwhile = 8 * block.shape[0] * block.shape[1] // max(1, block.nnz)
    return max(1, CACHED_BYTES // matrix[0].nbytes, worthwhile)


def times(block: Csr, basis: Array, space: Workspace) -> Array:
    """block @ basis in float64."""
    if not space.compiled:
        return np.asarray(block @ basis, np.float64)
    from .compiled import sparse_loops

    out = np.zeros((block.shape[0], basis.shape[1]))
    sparse_loops.add_scores(out, *_entries(block), basis, _cached_rows(basis, block))
    return out


def add_product(out: Array, centred: Centred, basis: Array, space: Workspace) -> None:
    """Add Z.T @ Z @ basis to `out`."""
    block = centred.values
    scores = times(block, basis, space)[:, : out.shape[1]]
    # Centred scores sum to zero, so the residual drops out of the second product.
    scores = scores - np.outer(centred.roots, (centred.residual @ basis)[: out.shape[1]])
    if space.compiled:
        from .compiled import sparse_loops

        sparse_loops.add_loadings(out, *_entries(block), scores, _cached_rows(scores, block))
    else:
        out += block.T @ scores
