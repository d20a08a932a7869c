"""Arithmetic on a few very long rows, by strips of columns that stay in cache."""

from collections.abc import Callable

import numpy as np

from . import dense
from .dense import Groups
from .ops import ops_for
from .workspace import Array, Workspace, aligned

STRIP_COLUMNS = 512
THREAD_VALUES = 200_000  # that repay a thread


def _by_strips[T](
    rows: Array, space: Workspace, work: Callable[[Workspace, list[slice]], T]
) -> list[T]:
    """Each thread works on its own strips. BLAS has threads of its own, and prefers one strip."""
    width = rows.shape[1]
    step = STRIP_COLUMNS if space.tiled else width
    strips = [slice(first, first + step) for first in range(0, width, step)]
    return space.share(
        lambda own, member, members: work(
            own, strips[dense.share_of(len(strips), member, members)]
        ),
        min(len(strips), rows.size // THREAD_VALUES),
    )


def centre(
    out: Array,
    squares: Array,
    rows: Array,
    weights: Array | None,
    shift: Array,
    multiplier: Array | None,
    space: Workspace,
) -> Groups:
    """Add the centred rows' squares to `squares`, and put them times `multiplier` in `out`."""
    mean = np.empty((1, len(shift)))

    def work(own: Workspace, strips: list[slice]) -> Array:
        for at in strips:
            values, groups = dense.centre(rows[:, at], weights, shift[at], own)
            squares[at] += dense.squares(values)
            mean[:, at] = groups.means
            np.multiply(values, 1 if multiplier is None else multiplier[at], out=out[:, at])
        return groups.weights

    return Groups(_by_strips(rows, space, work)[0], mean)


def gram(rows: Array, space: Workspace) -> Array:
    """rows @ rows.T."""
    if not space.tiled:
        return rows @ rows.T

    def work(own: Workspace, strips: list[slice]) -> Array:
        out, add, zeros = (
            aligned([len(rows)] * 2),
            ops_for(rows, own).add_scatter,
            np.zeros(len(rows)),
        )
        groups = [add(out, rows[:, at].T, None, zeros, None, own) for at in strips]
        weights, means = map(np.concatenate, zip(*groups, strict=True))
        dense.add_gram(out, means * np.sqrt(weights)[:, None])  # which undoes the centring
        return out

    total = np.sum(_by_strips(rows, space, work), axis=0)
    dense.mirror(total)
    return total


def combine(factors: Array, rows: Array, space: Workspace) -> Array:
    """factors @ rows, valid until the next call."""
    out = space.buffer("combined", (len(factors), rows.shape[1]))
    if not space.tiled:
        return np.matmul(factors, rows, out=out)
    basis, zeros = dense.padded(factors.T, np.float64), np.zeros(len(rows))

    def work(own: Workspace, strips: list[slice]) -> None:
        for at in strips:
            scores = ops_for(rows, own).project(rows[:, at].T, zeros, zeros, basis, zeros[:0], own)
            out[:, at] = scores[:, : len(out)].T

    _by_strips(rows, space, work)
    return out
