"""The products that summaries need, and the choice of who computes them."""

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Protocol

from .blocks import Matrix, is_dense
from .dense import Groups, Shortcut
from .workspace import Array, Workspace


class BlockOps(Protocol):
    """Z is a block less `shift` and the mean of its group of rows, times its weights' roots."""

    def add_squares(
        self, out: Array, block: Matrix, weights: Array | None, shift: Array, space: Workspace
    ) -> Groups:
        """Add the column sums of Z² to `out`."""

    def add_scatter(
        self,
        out: Array,
        block: Matrix,
        weights: Array | None,
        shift: Array,
        shortcut: Shortcut,
        space: Workspace,
    ) -> Groups:
        """Add Z.T @ Z to the upper triangle of `out`; in float64, or by the `shortcut`."""

    def add_product(
        self,
        out: Array,
        sums: Array,
        block: Matrix,
        weights: Array | None,
        shift: Array,
        basis: Array,
        space: Workspace,
    ) -> Groups:
        """Add Z.T @ Z @ basis to `out`, and the column sums of Z² to `sums`."""

    def project(
        self, block: Matrix, shift: Array, mean: Array, basis: Array, far: Array, space: Workspace
    ) -> Array:
        """(block - shift - mean) @ basis in float64. A compiled job's basis must be `padded`.

        `far` lists the features whose centre is too far from zero to subtract after the product.
        """


# Modules that offer `BlockOps`. They are loaded on demand, since numba takes half a second.
BLOCK_OPS: dict[str, Callable[[Matrix, Workspace], bool]] = {
    "sparse_ops": lambda block, space: not is_dense(block),
    "tiled": lambda block, space: space.tiled,
    "dense": lambda block, space: True,
}
_load = cache(lambda name: import_module(f".{name}", __package__))


def ops_for(block: Matrix, space: Workspace) -> BlockOps:
    """The first row that applies. It follows from the job's size and the kind of block alone."""
    return next(_load(name) for name, applies in BLOCK_OPS.items() if applies(block, space))
