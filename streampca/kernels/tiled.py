"""`BlockOps` for the dense blocks of large jobs, through our own tiles instead of BLAS."""

from functools import lru_cache

import numpy as np
from numpy.typing import DTypeLike

from ..sizes import ceil_div, round_up
from . import dense
from .compiled import dense_loops, layout, rounding_loops
from .compiled.vectors import DOUBLES, VECTOR_BYTES
from .dense import (
    PROBES,
    SHORT_SUM,
    SLAB_ROWS,
    THREAD_WORK,
    Groups,
    Probes,
    Rounding,
    Shortcut,
    read_only,
    share_of,
)
from .dense import add_squares as add_squares
from .workspace import CACHE_LINE, Array, Workspace, aligned, quiet

NARROW_WIDTH = 32
DITHER_VALUES = 4096


def _converted(block: Array, out: Array) -> Array:
    if block.dtype == np.float16 and block.flags.aligned and block.strides[1] == block.itemsize:
        whole = block.flags.c_contiguous
        for target, halves in [(out, block)] if whole else zip(out, block, strict=True):
            layout.widen_halves(target.reshape(-1), read_only(halves.reshape(-1).view(np.uint16)))
    else:
        np.copyto(out, block)
    return out


def plain(block: Array, space: Workspace) -> Array:
    """The block as read-only, row-major, native floats: the only form that is compiled for."""
    dtype = dense.exact_float(block.dtype)
    ready = block.dtype == dtype and block.flags.aligned
    if ready and block.flags.c_contiguous:
        return read_only(block)
    staged = space.buffer("plain", block.shape, dtype)
    if block.strides[0] != block.itemsize or block.flags.c_contiguous:
        return read_only(_converted(block, staged))
    columns = block.T
    if not ready or block.strides[1] % block.itemsize:
        columns = _converted(columns, space.buffer("plain columns", columns.shape, dtype))
    layout.transpose(staged, read_only(columns))
    return read_only(staged)


def slab_buffer(width: int, dtype: DTypeLike, space: Workspace) -> Array:
    """Room for a slab in panels, as wide as those of float32. Integers hold two rows each."""
    dtype = np.dtype(dtype)
    panels = round_up(width, VECTOR_BYTES // 4) * dtype.itemsize // VECTOR_BYTES
    # An odd count, so that panels do not all share their cache sets.
    terms = SLAB_ROWS // (1 + (dtype.kind == "i")) + 1
    return space.buffer(
        f"slab {dtype.kind}", (panels, terms, VECTOR_BYTES // dtype.itemsize), dtype
    )


@lru_cache(2)
def _dither(count: int) -> Array:
    """Evenly spread between -½ and ½ and shuffled, twice over, so that a run may begin anywhere."""
    return np.tile((np.random.default_rng(0).permutation(count) + 0.5) / count - 0.5, 2).astype(
        "f4"
    )


def add_scatter(
    out: Array,
    block: Array,
    weights: Array | None,
    shift: Array,
    shortcut: Shortcut,
    space: Workspace,
    until_gap: bool = False,
) -> Groups:
    """With `until_gap` it stops short of any value that is not finite, as the groups then show."""
    block = plain(block, space)
    rows, width = block.shape
    if 2 * width <= NARROW_WIDTH < rows and weights is None and not shortcut and not until_gap:
        return _add_narrow_scatter(out, block, shift, space)
    data = block, dense.weights_or_ones(weights, rows), shift
    slabs, full_width = ceil_div(rows, SLAB_ROWS), round_up(width, VECTOR_BYTES // 4)
    probes = shortcut if isinstance(shortcut, Probes) else None
    if rounding := shortcut if isinstance(shortcut, Rounding) else None:
        dither = _dither(max(DITHER_VALUES, full_width))
        draws = rounding.rng.integers(len(dither) // 2, size=rows + 3)

    def work(own: Workspace, member: int, members: int) -> tuple[Groups, Array]:
        packed = slab_buffer(width, np.float32 if probes else np.float64, own)
        totals, means = np.empty(slabs), aligned((slabs, full_width))
        vectors, probed, centred = aligned((3, PROBES if probes else 0, full_width))
        add, more = dense_loops.add_scatter, [vectors, probed, centred]
        if probes:
            vectors[:, :width] = probes.vectors
        elif rounding:
            add, more = (
                rounding_loops.add_scatter,
                [rounding.limits, dither, draws, rounding.record],
            )
            more += [aligned((3, full_width)), slab_buffer(width, np.int32, own)]
        done = add(out, *data, totals, means, *more, packed, until_gap, member, members)
        return Groups(totals[:done], means[:done, :width]), probed[:, :width]

    results = space.share(work, min(width // 32, int(rows * width**2 / THREAD_WORK)))
    if probes:
        probes.probed[:] += sum(probed for _, probed in results)
    return results[0][0]


def _add_narrow_scatter(out: Array, block: Array, shift: Array, space: Workspace) -> Groups:
    """Rows too short to fill a register are taken several at a time, as one wider row."""
    width = block.shape[1]
    count = NARROW_WIDTH // width
    whole, wide = len(block) - len(block) % count, np.zeros((count * width, count * width))
    joined = block[:whole].reshape(-1, len(wide))
    groups = add_scatter(wide, joined, None, np.tile(shift, count), None, space)
    out += np.einsum("aiaj->ij", wide.reshape(count, width, count, width))
    # Each row that is left over is a group of its own.
    weights = np.concatenate([groups.weights.repeat(count), np.ones(len(block) - whole)])
    return Groups(weights, np.concatenate([groups.means.reshape(-1, width), block[whole:] - shift]))


def strip_buffer(space: Workspace, dtype: np.dtype) -> Array:
    strip = space.buffer("strip", (SLAB_ROWS, SLAB_ROWS + CACHE_LINE // dtype.itemsize), dtype)
    strip.fill(0)  # tiles read past the data, and stale denormals there would be slow
    return strip


def _scores(
    block: Array,
    roots: Array,
    shift: Array,
    mean: Array,
    basis: Array,
    space: Workspace,
    squares: Array | None = None,
) -> Array:
    out = space.buffer("scores", (len(block), basis.shape[1]))
    squares, depth = (np.zeros(0), SLAB_ROWS) if squares is None else (squares, SHORT_SUM)

    def work(own: Workspace, member: int, members: int) -> None:
        rows, strip = share_of(len(block), member, members), strip_buffer(own, basis.dtype)
        out[rows] = 0
        data = block[rows], roots[rows], shift, mean
        dense_loops.add_scores(out[rows], squares[rows], *data, basis, strip, depth)

    space.share(work, min(len(block) // 8, int(len(block) * basis.size / THREAD_WORK)))
    return out


def project(
    block: Array, shift: Array, mean: Array, basis: Array, far: Array, space: Workspace
) -> Array:
    return _scores(plain(block, space), np.ones(len(block)), shift, mean, basis, space)


def project_in_float32(
    block: Array, shift: Array, mean: Array, basis: Array, space: Workspace
) -> tuple[Array, Array]:
    """The scores from a float32 basis, and the centred rows' squares, which bound their error."""
    ones, squares = np.ones(len(block)), np.zeros(len(block))
    return _scores(plain(block, space), ones, shift, mean, basis, space, squares), squares


def add_product(
    out: Array,
    sums: Array,
    block: Array,
    weights: Array | None,
    shift: Array,
    basis: Array,
    space: Workspace,
) -> Groups:
    block, (rows, width) = plain(block, space), block.shape
    row_weights = dense.weights_or_ones(weights, rows)
    roots, mean = np.sqrt(row_weights), aligned([round_up(width, DOUBLES)])
    total = dense_loops.weighted_mean(block, row_weights, shift, 0, rows, mean)
    with quiet():
        scores = dense.padded(_scores(block, roots, shift, mean, basis, space), basis.dtype)

    def work(own: Workspace, member: int, members: int) -> None:
        columns, strip = share_of(width, member, members), strip_buffer(own, basis.dtype)
        dense_loops.add_loadings(
            out, sums, block, roots, shift, mean, scores, strip, columns.start, columns.stop
        )

    space.share(work, int(rows * basis.size / THREAD_WORK))
    return Groups(np.array([total]), mean[None, :width])
