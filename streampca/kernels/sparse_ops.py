"""`BlockOps` for CSR blocks."""

import numpy as np

from . import dense, sparse
from .blocks import DENSE_PIECE
from .dense import Groups, Shortcut
from .ops import ops_for
from .sparse import Csr
from .workspace import Array, Workspace


def add_squares(
    out: Array, block: Csr, weights: Array | None, shift: Array, space: Workspace
) -> Groups:
    centred = sparse.centre(block, weights, shift, space)
    out += centred.squares
    return centred.groups


def add_scatter(
    out: Array,
    block: Csr,
    weights: Array | None,
    shift: Array,
    shortcut: Shortcut,
    space: Workspace,
) -> Groups:
    """Pair by pair, or filled in a piece at a time, whichever is less work."""
    rows, width = block.shape
    if space.compiled and shortcut is None and sparse.scatter_cost(block) < rows * width**2:
        centred = sparse.centre(block, weights, shift, space)
        sparse.add_scatter(out, centred, space)
        return centred.groups
    groups = []
    for at in dense.row_slices(rows, max(dense.SLAB_ROWS, DENSE_PIECE // width)):
        piece, own = block[at].toarray(), None if weights is None else weights[at]
        groups.append(ops_for(piece, space).add_scatter(out, piece, own, shift, shortcut, space))
    return Groups(*map(np.concatenate, zip(*groups, strict=True)))


def add_product(
    out: Array,
    sums: Array,
    block: Csr,
    weights: Array | None,
    shift: Array,
    basis: Array,
    space: Workspace,
) -> Groups:
    centred = sparse.centre(block, weights, shift, space)
    sums += centred.squares
    sparse.add_product(out, centred, basis, space)
    return centred.groups


def project(
    block: Csr, shift: Array, mean: Array, basis: Array, far: Array, space: Workspace
) -> Array:
    implicit = shift + mean
    if len(far):
        values = block[:, far].toarray() - shift[far] - mean[far]
        block, implicit[far] = sparse.replace_columns(block, far, values), 0
    scores = sparse.times(block, basis, space)
    return dense.with_each_row(np.subtract, scores, implicit @ basis, scores)
