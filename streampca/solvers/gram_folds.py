"""What the Gram solver does with each block of features."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..errors import GapError
from ..kernels import blocks, dense
from ..kernels.blocks import Block
from ..kernels.workspace import Workspace, quiet
from ..options import ModelOptions
from ..summaries.accumulator import Accumulator
from ..summaries.audit import Float32Trial
from ..summaries.covariance import Covariance
from ..summaries.moments import Moments, mean_weight
from .scaling import Scaling

Array = np.ndarray


@dataclass(eq=False)
class Standardiser:
    """Turns a block of features into columns of the scaled space.

    A block holds all of its features' samples, so it settles their moments by itself. Only gaps,
    and the bounds for clipping, need a `known` scaling from an earlier pass.
    """

    options: ModelOptions
    factor: Array | None
    kept: Array | None = None  # the samples in use, of those that are read
    weights: Array | None = None
    known: Scaling | None = None

    def __call__(self, block: Block, space: Workspace) -> tuple[Array, Array]:
        """Scaled values (features × samples); rows of shift, remainder, squares and presence."""
        at = slice(block.position, block.position + len(block))
        data = block.data if self.kept is None else block.data[:, self.kept]
        if self.known and self.known.bounds is not None:
            data = np.clip(data, *self.known.bounds[:, at, None])
        present = self.known.used[at] if self.known else np.ones(len(data), bool)
        if not blocks.all_finite(data):
            gaps = replace(block, data=data).gaps()
            present = present if self.known else ~gaps.all(axis=1)
            if gaps[present].any():
                raise GapError("the gaps need a survey")
        if not present.all():
            data = np.where(present[:, None], data, 0)
        first = 0 if self.weights is None else np.argmax(self.weights > 0)
        shift = data[:, first].astype(np.float64)
        values, groups = dense.centre(data.T, self.weights, shift, space)
        squares, remainder = dense.squares(values), groups.means[0]
        if not self.options.center:
            roots = np.sqrt(dense.weights_or_ones(self.weights, len(values)))
            values += np.outer(roots, shift + remainder)
        multiplier = None if self.factor is None else self.factor[at]
        if self.known:
            multiplier = self.known.multiplier[at]
        elif self.options.scale:
            moments = Moments(weight=groups.weights[0], mean_weight=mean_weight(self.weights))
            with quiet():
                spread = np.sqrt(squares / np.maximum(moments.divisor(self.options.ddof), 1e-300))
            multiplier = (1 if multiplier is None else multiplier) / np.where(spread > 0, spread, 1)
        if multiplier is not None:
            values *= multiplier
        return values.T, np.array([shift, remainder, squares, present])


@dataclass(eq=False)
class Columns:
    """Each feature's moments, and either the Gram matrix or the products with `left` vectors."""

    gram: Accumulator | None = None
    pieces: tuple[Array, ...] = ()
    loadings: tuple[Array, ...] = ()

    def __post_init__(self) -> None:
        self.standardise: Standardiser | None = None
        self.left: Array | None = None

    def update(self, block: Block, space: Workspace) -> None:
        assert self.standardise
        values, moments = self.standardise(block, space)
        self.pieces += (moments,)
        if self.gram:
            # The product has buffers of its own, since `values` lies in those of `space`.
            self.gram.update(replace(block, data=values, columns=None), space.inner)
        else:
            self.loadings += (values @ self.left,)

    def finish(self, space: Workspace) -> None:
        self.standardise = self.left = None
        if self.gram:
            self.gram.finish(space.inner)

    def merge(self, other: Self) -> None:
        self.pieces, self.loadings = self.pieces + other.pieces, self.loadings + other.loadings
        if self.gram and other.gram:
            self.gram.merge(other.gram)


def new_columns(
    standardise: Standardiser, trial: Float32Trial | None, left: Array | None
) -> Columns:
    fold = Columns(Accumulator(Covariance(trial=trial)) if left is None else None)
    fold.standardise, fold.left = standardise, left
    return fold


@dataclass(eq=False)
class Presence:
    """For each sample, how many features it has."""

    pieces: tuple[Array, ...] = ()

    def update(self, block: Block, space: Workspace) -> None:
        for piece in block.dense_pieces():
            self.pieces += ((~piece.gaps()).sum(axis=1),)

    def finish(self, space: Workspace) -> None:
        pass

    def merge(self, other: Self) -> None:
        self.pieces += other.pieces
