"""Products of dense blocks: through our tiles on large jobs, otherwise through BLAS.

A block is centred in two steps, as (x - shift) - mean. `shift` is a row of the data, so the first
step removes any offset exactly and leaves a constant feature at exactly zero.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..sizes import ceil_div, round_up
from .workspace import CACHE_LINE, Workspace, aligned, quiet

Array = np.ndarray

SLAB_ROWS = 256  # terms summed in the products' precision before float64 takes over
BLAS_STRIP = 512
NARROW_WIDTH = 32
THREAD_WORK = 2e7  # multiplications that repay starting a thread


class Groups(NamedTuple):
    """The total weights (g,) and the means less the shift (g, d) of g groups of rows."""

    weights: Array
    means: Array


class Probes(NamedTuple):
    """A few vectors (p, d), and their float64 product with all the scatter added so far."""

    vectors: Array
    probed: Array


def _lanes(dtype: Any) -> int:
    return CACHE_LINE // np.dtype(dtype).itemsize


def read_only(block: Array) -> Array:
    block = block.view()
    block.flags.writeable = False
    return block


def _plain(block: Array, space: Workspace) -> Array:
    """The block as read-only, row-major, native floats: the only form that is compiled for."""
    dtype = np.dtype(np.float32 if np.can_cast(block.dtype, np.float32) else np.float64)
    ready = block.dtype == dtype and block.flags.aligned
    if ready and block.flags.c_contiguous:
        return read_only(block)
    staged = space.buffer("plain", block.shape, dtype)
    if ready and block.strides[0] == block.itemsize and block.strides[1] % block.itemsize == 0:
        from . import layout

        layout.transpose(staged, read_only(block.T))
    elif block.dtype == np.float16 and block.flags.c_contiguous and block.flags.aligned:
        from . import layout

        layout.widen_halves(staged.reshape(-1), read_only(block.reshape(-1).view(np.uint16)))
    else:
        np.copyto(staged, block)
    return read_only(staged)


def _weights_or_ones(weights: Array | None, rows: int) -> Array:
    return np.ones(rows) if weights is None else np.array(weights, np.float64)


def _shifted(block: Array, shift: Array, space: Workspace) -> Array:
    """block - shift in float64, laid out like the block so that nothing is transposed."""
    feature_major = block.strides[0] < block.strides[1] or block.shape[1] < 8
    out = space.buffer("centred", block.shape[:: -1 if feature_major else 1])
    out = out.T if feature_major else out
    np.copyto(out, block)
    out -= shift
    return out


def centred_on(block: Array, shift: Array, mean: Array, space: Workspace) -> Array:
    values = _shifted(block, shift, space)
    values -= mean
    return values


def centre(
    block: Array, weights: Array | None, shift: Array, space: Workspace
) -> tuple[Array, Groups]:
    """The rows less their mean and times their weights' roots, in float64."""
    values = _shifted(block, shift, space)
    row_weights = _weights_or_ones(weights, len(block))
    total = row_weights.sum()
    mean = row_weights @ values / total
    values -= mean
    if weights is not None:
        values *= np.sqrt(weights)[:, None]
    return values, Groups(np.array([total]), mean[None])


def squares(rows: Array) -> Array:
    return np.einsum("ij,ij->j", rows, rows)


def add_gram(out: Array, rows: Array) -> None:
    """Add rows.T @ rows to the upper triangle of `out`, without a temporary as large as `out`."""
    for first in range(0, len(out), BLAS_STRIP):
        here, beyond = slice(first, first + BLAS_STRIP), slice(first + BLAS_STRIP, None)
        strip = rows[:, here]
        out[here, here] += strip.T @ strip
        out[here, beyond] += strip.T @ rows[:, beyond]


def mirror(matrix: Array) -> None:
    """Copy the upper triangle onto the lower one."""
    step = 128
    for first in range(0, len(matrix), step):
        here = slice(first, first + step)
        corner = matrix[here, here]
        corner[:] = np.triu(corner) + np.triu(corner, 1).T
        matrix[first + step :, here] = matrix[here, first + step :].T


def add_scatter(
    out: Array,
    block: Array,
    weights: Array | None,
    shift: Array,
    probes: Probes | None,
    space: Workspace,
) -> Groups:
    """Add the scatter within groups of rows to the upper triangle of `out`.

    With `probes` the products are float32, and the probes record what they should have been.
    """
    side_by_side = NARROW_WIDTH // block.shape[1]
    if (
        space.tiled
        and side_by_side > 1
        and weights is None
        and probes is None
        and len(block) > NARROW_WIDTH
    ):
        return _add_narrow_scatter(out, _plain(block, space), shift, side_by_side, space)
    if space.tiled:
        return _add_tiled_scatter(out, _plain(block, space), weights, shift, probes, space)
    values, groups = centre(block, weights, shift, space)
    with quiet():
        if probes is not None:
            probes.probed[:] += (probes.vectors @ values.T) @ values
            values = values.astype(np.float32)
        add_gram(out, values)
    return groups


def _add_narrow_scatter(
    out: Array, block: Array, shift: Array, count: int, space: Workspace
) -> Groups:
    """Rows too short to fill a register are taken `count` at a time, as one wider row."""
    whole, width = len(block) - len(block) % count, block.shape[1]
    wide = np.zeros((count * width, count * width))
    groups = _add_tiled_scatter(
        wide, block[:whole].reshape(-1, len(wide)), None, np.tile(shift, count), None, space
    )
    out += np.einsum("aiaj->ij", wide.reshape(count, width, count, width))
    # Each row that is left over is a group of its own.
    weights = np.concatenate([groups.weights.repeat(count), np.ones(len(block) - whole)])
    return Groups(weights, np.concatenate([groups.means.reshape(-1, width), block[whole:] - shift]))


def _add_tiled_scatter(
    out: Array,
    block: Array,
    weights: Array | None,
    shift: Array,
    probes: Probes | None,
    space: Workspace,
) -> Groups:
    from . import tiled

    rows, width = block.shape
    dtype = np.float64 if probes is None else np.float32
    lanes = _lanes(dtype)
    panels = ceil_div(width, lanes)
    slabs = ceil_div(rows, SLAB_ROWS)
    row_weights = _weights_or_ones(weights, rows)
    vectors = np.empty((0, width)) if probes is None else probes.vectors

    def work(own: Workspace, member: int, members: int) -> tuple[Groups, Array]:
        groups = Groups(np.empty(slabs), np.empty((slabs, width)))
        probed = own.buffer("probed", vectors.shape)
        probed.fill(0)
        centred = own.buffer("rows", (tiled.ROWS_AT_ONCE, panels * lanes))
        # The spare row keeps the panels from all falling into the same cache sets.
        packed = own.buffer("packed", (panels, SLAB_ROWS + 1, lanes), dtype)
        tiled.add_scatter(
            out, block, row_weights, shift, SLAB_ROWS, groups.weights, groups.means,
            vectors, probed, centred, packed, member, members,
        )  # fmt: skip
        return groups, probed

    results = space.share(work, min(width // 32, int(rows * width**2 / THREAD_WORK)))
    if probes is not None:
        probes.probed[:] += sum(probed for _, probed in results)
    return results[0][0]


def padded(matrix: Array, dtype: Any, row_factors: Array | None = None) -> Array:
    """A copy with zero columns up to a whole panel: the form in which the products take a basis."""
    out = aligned((len(matrix), round_up(matrix.shape[1], _lanes(dtype))), dtype)
    np.multiply(
        matrix, 1 if row_factors is None else row_factors[:, None], out=out[:, : matrix.shape[1]]
    )
    return out


def _strip(space: Workspace, dtype: Any) -> Array:
    strip = space.buffer("strip", (SLAB_ROWS, SLAB_ROWS + _lanes(dtype)), dtype)
    strip.fill(0)  # tiles read past the data, and stale denormals there would be slow
    return strip


def _shares(size: int, member: int, members: int) -> slice:
    return slice(size * member // members, size * (member + 1) // members)


def _tiled_scores(
    block: Array, roots: Array, shift: Array, mean: Array, basis: Array, space: Workspace
) -> Array:
    from . import tiled

    out = space.buffer("scores", (len(block), basis.shape[1]))

    def work(own: Workspace, member: int, members: int) -> None:
        rows = _shares(len(block), member, members)
        out[rows] = 0
        strip = _strip(own, basis.dtype)
        tiled.add_scores(out[rows], block[rows], roots[rows], shift, mean, basis, strip, SLAB_ROWS)

    space.share(work, min(len(block) // 8, int(len(block) * basis.size / THREAD_WORK)))
    return out


def project(block: Array, shift: Array, mean: Array, basis: Array, space: Workspace) -> Array:
    """(block - shift - mean) @ basis in float64, for a `padded` basis."""
    if space.tiled:
        return _tiled_scores(_plain(block, space), np.ones(len(block)), shift, mean, basis, space)
    return centred_on(block, shift, mean, space) @ basis


def add_product(
    out: Array,
    sums: Array,
    block: Array,
    weights: Array | None,
    shift: Array,
    basis: Array,
    space: Workspace,
) -> Groups:
    """For the centred block Z, add Z.T @ Z @ basis to `out` and Z's column squares to `sums`.

    The products have the precision of the `padded` basis.
    """
    if not space.tiled:
        values, groups = centre(block, weights, shift, space)
        sums += squares(values)
        with quiet():
            values = values.astype(basis.dtype, copy=False)
            out += values.T @ (values @ basis[:, : out.shape[1]])
        return groups
    from . import tiled

    block = _plain(block, space)
    row_weights = _weights_or_ones(weights, len(block))
    roots, mean = np.sqrt(row_weights), np.empty(block.shape[1])
    total = tiled.column_means(block, row_weights, shift, mean)
    with quiet():
        scores = padded(_tiled_scores(block, roots, shift, mean, basis, space), basis.dtype)

    def work(own: Workspace, member: int, members: int) -> None:
        columns = _shares(block.shape[1], member, members)
        tiled.add_loadings(
            out, sums, block, roots, shift, mean, scores,
            _strip(own, basis.dtype), SLAB_ROWS, columns.start, columns.stop,
        )  # fmt: skip

    space.share(work, int(len(block) * basis.size / THREAD_WORK))
    return Groups(np.array([total]), mean[None])


def all_finite(block: Array) -> bool:
    if block.dtype.kind != "f":
        return True
    if block.dtype.char in "fd" and block.dtype.isnative and block.flags.forc:
        flat = block.ravel("K")
        if math.isfinite(np.vdot(flat, flat)):  # one read and no temporary; overflow falls through
            return True
    elif block.dtype in (np.float32, np.float64) and block.strides[0] == block.itemsize:
        with quiet():
            if np.isfinite(np.vecdot(block.T, block.T)).all():
                return True
    elif block.dtype == np.float16:  # NumPy tests these one at a time
        return bool((block.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7C00)
    return bool(np.isfinite(block).all())


def row_slices(rows: int, most: int) -> Iterator[slice]:
    """Near-equal slices of at most `most` rows."""
    pieces = ceil_div(rows, max(1, most))
    return (_shares(rows, piece, pieces) for piece in range(pieces))
