"""What the Gram solver, and Krylov on the samples' side, do with each block of features."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..errors import GapError
from ..kernels import blocks, calls, dense
from ..kernels.blocks import Block, Matrix
from ..kernels.effects import Effects
from ..kernels.workspace import Workspace, aligned, quiet
from ..options import ModelOptions
from ..passes.layouts import without_values
from ..summaries.accumulator import Accumulator
from ..summaries.covariance import Covariance
from ..summaries.least_squares import GappyLeastSquares
from ..summaries.moments import Moments, mean_weight
from ..summaries.trial import Trial
from .scaling import EXPLAINED, Scaling, feature_scale

Array = np.ndarray


def stays_packed(options: ModelOptions, has_sides: bool) -> bool:
    """Whether packed calls are standardised through their four values, without being expanded."""
    return not (has_sides or options.clip)


def _means(data: Array, gaps: Array, weights: Array | None) -> Array:
    """Of the values that each row has; exactly the value, where there is only one."""
    counted = ~gaps if weights is None else ~gaps & (weights > 0)
    shift = np.nan_to_num(data[np.arange(len(data)), counted.argmax(axis=1)].astype(np.float64))
    weights = dense.weights_or_ones(weights, data.shape[1])
    totals = counted @ weights
    return shift + np.where(counted, data - shift[:, None], 0) @ weights / (totals + (totals == 0))


@dataclass(eq=False)
class Removal:
    """Takes groups and covariates out of a block of features, by its own fit or a `known` one."""

    sides: Mapping[str, Array]
    fit: GappyLeastSquares
    known: Effects | None

    @classmethod
    def of(cls, sides: dict[str, Array], levels: Array | None, known: Effects | None) -> Self:
        sides = {name: v if name == "covariates" else v[:, 0] for name, v in sides.items()}
        if "groups" in sides:
            sides["groups"] = sides["groups"].astype(np.intp)
        return cls(sides, GappyLeastSquares.of(levels, sides.get("covariates")), known)

    def __call__(self, block: Block, at: slice, space: Workspace) -> tuple[Block, Array]:
        """The residuals, and the rows that `effects` takes."""
        if not blocks.all_finite(block.data):
            block.refuse_infinity()
        samples = Block(block.data.T, block.origin, range(block.data.shape[1]), sides=self.sides)
        if self.known:
            found = self.known.changed(lambda values: values[..., at])
        else:
            (fit := replace(self.fit)).update(samples, space)
            found = fit.effects()
        rows = np.vstack([found.shift, found.explained, found.slopes, found.offsets])
        return block.with_data(found.residuals(samples, space).T), rows

    def effects(self, rows: Array) -> Effects:
        slopes, offsets = np.split(rows[2:], [len(self.fit.origin)])
        return self.known or Effects(
            self.fit.levels, rows[0], offsets, self.fit.origin, slopes, rows[1]
        )


@dataclass(eq=False)
class Standardiser:
    """Turns a block of features into columns of the scaled space.

    A block holds all of its features' samples, so it settles their moments, and fills their gaps,
    by itself. Only dropping gaps, and clipping, need a `known` scaling from an earlier pass.
    """

    options: ModelOptions
    factor: Array | None
    kept: Array | None = None  # the samples in use, of those that are read
    weights: Array | None = None
    known: Scaling | None = None
    removal: Removal | None = None

    @property
    def may_meet_empty_samples(self) -> bool:
        return self.options.missing == "mean" and self.kept is None and not self.known

    def __call__(self, block: Block, space: Workspace) -> tuple[Matrix, Array]:
        """Scaled values (features × samples); rows of shift, remainder, squares and presence,
        followed by those of the effects."""
        at = slice(block.position, block.position + len(block))
        if self.kept is not None:
            block = block.with_data(blocks.take_columns(block.data, self.kept))
        if not stays_packed(self.options, self.weights is not None or self.removal is not None):
            block = block.with_data(blocks.to_dense(block.data))
        if self.removal:
            block, fitted = self.removal(block, at, space)
        packed = blocks.is_packed(block.data)
        # Of packed calls, `values` are the four that each variant's codes stand for.
        values, moments = self._packed(block.data, at) if packed else self._dense(block, at, space)
        mean = moments[0] + moments[1]
        if not self.options.center:
            roots = np.sqrt(dense.weights_or_ones(self.weights, values.shape[1]))
            values += np.outer(mean, roots)
        if self.removal:
            moments, mean = np.vstack([moments, fitted]), mean + fitted[0]
            moments[2] *= moments[2] > EXPLAINED * fitted[1]
        multiplier = None if self.factor is None else self.factor[at]
        if self.known:
            multiplier = self.known.multiplier[at]
        elif self.options.scale:
            weight = block.data.shape[1] if self.weights is None else self.weights.sum()
            divisor = Moments(weight=weight, mean_weight=mean_weight(self.weights)).divisor
            with quiet():
                var = moments[2] / np.maximum(divisor(self.options.ddof), 1e-300)
            scale = feature_scale(self.options.scale, mean, var)
            multiplier = (1 if multiplier is None else multiplier) / scale
        if multiplier is not None:
            values *= multiplier[:, None]
        return replace(block.data, values=values) if packed else values, moments

    def _present(self, at: slice, any_value: Array, any_gap: Array) -> Array:
        present = self.known.used[at] if self.known else any_value
        if self.options.missing != "mean" and (present & any_gap).any():
            raise GapError("the gaps need a survey")
        return present

    def _packed(self, data: calls.Calls, at: slice) -> tuple[Array, Array]:
        counts, shift, remainder, centred = data.moments()
        called = counts.sum(axis=1)
        present = self._present(at, called > 0, called < data.width)
        moments = np.array([shift, remainder, (counts * centred**2).sum(axis=1), present])
        return centred * present[:, None], moments * present

    def _dense(self, block: Block, at: slice, space: Workspace) -> tuple[Array, Array]:
        data = block.data
        present = self.known.used[at] if self.known else np.ones(len(data), bool)
        if not blocks.all_finite(data):
            gaps = block.gaps()
            present = self._present(at, ~gaps.all(axis=1), gaps.any(axis=1))
            if self.options.missing == "mean":
                fill = self.known.mean[at] if self.known else _means(data, gaps, self.weights)
                data = np.where(gaps, fill[:, None], data)
        if self.known and self.known.bounds is not None:
            data = np.clip(data, *self.known.bounds[:, at, None])
        if not present.all():
            data = np.where(present[:, None], data, 0)
        first = 0 if self.weights is None else np.argmax(self.weights > 0)
        shift = data[:, first].astype(np.float64)
        values, groups = dense.centre(data.T, self.weights, shift, space)
        return values.T, np.array([shift, groups.means[0], dense.squares(values), present])


@dataclass(eq=False)
class Columns:
    """Each feature's moments, and the Gram matrix, or its `product` with the `left` vectors, or
    the features' `loadings` on them. Where gaps are filled, `unseen` samples have no value."""

    gram: Accumulator | None = None
    pieces: tuple[Array, ...] = ()
    loadings: tuple[Array, ...] = ()
    product: Array | None = None
    unseen: Array | None = None

    def __post_init__(self) -> None:
        self.standardise: Standardiser | None = None
        self.left: Array | None = None

    def update(self, block: Block, space: Workspace) -> None:
        assert self.standardise
        if self.standardise.may_meet_empty_samples:
            self.unseen = without_values(block, self.unseen)
        values, moments = self.standardise(block, space)
        self.pieces += (moments,)
        if self.gram:
            # The product has buffers of its own, since `values` lies in those of `space`.
            scaled = replace(block, data=blocks.to_dense(values), columns=None)
            self.gram.update(scaled, space.inner)
            return
        assert self.left is not None
        values = calls.in_precision(values, self.left.dtype)
        with quiet():
            loadings = calls.times(values, self.left, space)
            if self.product is None:
                self.loadings += (loadings,)
            else:
                loadings = dense.padded(loadings, self.left.dtype)
                calls.add_transposed_times(self.product, values, loadings, space)

    def finish(self, space: Workspace) -> None:
        self.standardise = self.left = None
        if self.gram:
            self.gram.finish(space.inner)

    def merge(self, other: Self) -> None:
        self.pieces, self.loadings = self.pieces + other.pieces, self.loadings + other.loadings
        if self.gram and other.gram:
            self.gram.merge(other.gram)
        if self.product is not None:
            self.product += other.product
        if other.unseen is not None:
            mine = other.unseen if self.unseen is None else self.unseen
            self.unseen = np.intersect1d(mine, other.unseen)


def new_columns(
    standardise: Standardiser, trial: Trial | None, left: Array | None, product: int
) -> Columns:
    """`left` is `padded`, and `product` counts its vectors if the Gram matrix is to be applied."""
    fold = Columns(Accumulator(Covariance(trial=trial)) if left is None else None)
    fold.standardise, fold.left = standardise, left
    if left is not None and product:
        fold.product = aligned((len(left), product))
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
