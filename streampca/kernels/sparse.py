"""Products of CSR blocks, centred without being filled in.

Centring after a product cancels where a mean is large beside its spread, which takes a feature
that is stored in most rows. Those few are filled in and centred first, and the rest implicitly.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ..errors import ReadError
from .dense import THREAD_WORK, Groups, exact_float, read_only, weights_or_ones
from .workspace import Array, Workspace

type Csr = Any  # scipy.sparse.csr_array, which costs 0.1 s to import

SLAB_ENTRIES = 360_000
CACHED_BYTES = 700_000
STRIP_BYTES = 400_000
PAIR_COST = 65  # of one scattered multiply-add
STRIP_COST = 7  # of one that is made against a filled-in column
STRIP_ENTRY_COST = 600  # of adding each of a strip's sums to the scatter
IMPLICIT_MEAN = 2  # standard deviations, up to which a mean is subtracted after the product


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
    return _renumbered(block, columns, np.arange(len(columns)), len(columns), space)


def _renumbered(block: Csr, columns: Array, numbers: Array, width: int, space: Workspace) -> Csr:
    """Only the entries of `columns`, under new `numbers` that keep their order."""
    from .compiled import sparse_loops

    places = np.full(block.shape[1], -1, block.indices.dtype)
    places[columns] = numbers
    kept = space.buffer("kept entries", (block.nnz,), f"u{block.indptr.itemsize}")
    data, indices, indptr = sparse_loops.take_columns(*_entries(block), places, kept)
    return csr(data, indices, indptr, width)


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
    density: Array
    groups: Groups


def centre(block: Csr, weights: Array | None, shift: Array, space: Workspace) -> Centred:
    row_weights = weights_or_ones(weights, block.shape[0])
    total = row_weights.sum()
    stored, sums, squares = _column_sums(block, row_weights, space)
    residual = sums / total
    squares = squares - sums * residual
    mean = residual - shift
    full = np.flatnonzero(~(sums * residual <= IMPLICIT_MEAN**2 * squares))
    if len(full):
        values = block[:, full].toarray() - shift[full]
        mean[full] = row_weights @ values / total
        values -= mean[full]
        residual[full], squares[full] = 0, row_weights @ values**2
        block = replace_columns(block, full, values)
    roots = np.sqrt(row_weights)
    if weights is not None:
        block = scale_rows(block, roots)
    groups = Groups(np.array([total]), mean[None])
    return Centred(block, roots, residual, squares, stored / total, groups)


def pair_cost(density: float) -> float:
    """Of a pair of entries, in the units in which a dense X.T @ X costs n·d²."""
    return min(PAIR_COST, STRIP_COST / max(density, 1e-9))


def scatter_cost(block: Csr) -> float:
    pairs = float(np.square(np.diff(block.indptr), dtype=np.float64).sum() / 2)
    return pair_cost(block.nnz / max(1, block.shape[0] * block.shape[1])) * pairs


def add_scatter(out: Array, centred: Centred, space: Workspace) -> None:
    """Add Z.T @ Z to the upper triangle of `out`: by strips of its densest columns, and among the
    others pair by pair."""
    from .compiled import sparse_loops, strip_loops

    block, width, columns = centred.values, len(out), strip_loops.STRIP_COLUMNS
    excess = centred.residual * np.sqrt(centred.groups.weights[0])
    order = np.argsort(-centred.density, kind="stable")
    worthwhile = centred.density * PAIR_COST > STRIP_COST + STRIP_ENTRY_COST * width / (
        block.nnz + 1
    )
    count = min(width, columns * round(worthwhile.sum() / columns))
    most = int(scatter_cost(block) / THREAD_WORK)

    def add_strips(own: Workspace, member: int, members: int) -> None:
        shape = STRIP_BYTES // (columns * block.dtype.itemsize), columns
        room = own.buffer("strip", shape, block.dtype), own.buffer("sums", (width, columns))
        strip_loops.add_strips(out, *_entries(block), order, count, *room, member, members)

    def add_pairs(_: Workspace, member: int, members: int) -> None:
        slab = max(1, SLAB_ENTRIES * rest.shape[0] // max(1, rest.nnz))
        sparse_loops.add_pairs(out, *_entries(rest), slab, member, members)
        sparse_loops.subtract_outer(out, excess, member, members)

    rest = block
    if count:
        space.share(add_strips, min(most, count // columns))
        rest = _renumbered(block, order[count:], order[count:], width, space)
    space.share(add_pairs, most)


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
