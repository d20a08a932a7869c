"""Fitting groups and covariates in the same pass as the summary of their residuals.

Each block is fitted by itself, and its residuals go to the summary. Joining its fit to the fit so
far leaves a few more rows of residuals, as the mean-shift merge does for a mean. So only positive
terms are ever summed, and nothing cancels, however much the effects explain.
"""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ..kernels import dense
from ..kernels.blocks import Block
from ..kernels.effects import Effects, Terms, group_codes, subtract_fit
from ..kernels.workspace import Workspace
from .moments import unset

Array = np.ndarray

COLLINEAR = 1e-12  # of the covariates' own sizes: a direction this short is only their rounding


def _span(rows: Array, sizes: Array, complete: bool) -> tuple[Array, int]:
    """Orthonormal columns, of which the first few span the covariates `rows`; and how many do."""
    left, lengths, _ = np.linalg.svd(rows / np.where(sizes > 0, sizes, 1), full_matrices=complete)
    return left, int((lengths > COLLINEAR).sum())


@dataclass(eq=False)
class LeastSquares:
    """Of the covariates and then the features, side by side, less `shift`.

    Each group has its `weights` and `means`. `factor` is a few rows whose Gram matrix holds the
    covariates' scatter within groups, and their products with the features.
    """

    levels: Array | None = None  # the labels of the groups that blocks give by number
    shift: Array = field(default_factory=unset)
    weights: Array = field(default_factory=unset)
    means: Array = field(default_factory=unset)
    factor: Array = field(default_factory=unset)
    squares: Array = field(default_factory=unset)  # of the covariates, about zero

    @property
    def count(self) -> int:
        return len(self.squares)

    def copy(self) -> Self:
        return replace(self, weights=self.weights.copy(), means=self.means.copy())

    def _begin(self, shift: Array) -> None:
        self.shift = shift
        self.means = self.factor = np.zeros((0, len(shift)))

    def update(self, block: Block, space: Workspace) -> tuple[Array, Array]:
        """A dense block's residuals from its own fit, and the rows that joining that fit leaves."""
        design, weights = Terms.of(block), dense.weights_or_ones(block.weights, len(block))
        squares, count = weights @ design.covariates**2, design.covariates.shape[1]
        self.squares = squares + (self.squares if len(self.shift) else 0)
        if not len(self.shift):
            self._begin(np.concatenate([design.covariates[0], block.data[0]]))
        totals, roots = np.bincount(design.places, weights), np.sqrt(weights)[:, None]
        averaging = design.indicator(weights / totals[design.places])
        covariates = design.covariates - self.shift[:count]
        centred = roots * (covariates - (averaging.T @ covariates)[design.places])
        basis, rank = _span(centred, np.sqrt(squares), complete=False)
        # Rounding must not tilt a faint direction towards the groups' means.
        basis = basis[:, :rank] / roots
        basis = np.linalg.qr(roots * (basis - (averaging.T @ basis)[design.places]))[0]
        fit = np.column_stack([weights / totals[design.places], basis * roots])
        terms, found = (
            design._replace(covariates=basis / roots),
            np.zeros((len(totals) + rank, block.data.shape[1])),
        )
        residuals = subtract_fit(block.data, self.shift[count:], terms, fit, found, space)
        found = np.hstack([design.matrix(fit).T @ covariates, found])
        return residuals, self._join(design.groups, totals, *np.split(found, [len(totals)]))

    def _join(self, groups: Array, weights: Array, means: Array, factor: Array) -> Array:
        if lacking := (1 if self.levels is None else len(self.levels)) - len(self.weights):
            self.weights = np.pad(self.weights, (0, lacking))
            self.means = np.pad(self.means, ((0, lacking), (0, 0)))
        before, apart = self.weights[groups], means - self.means[groups]
        self.weights[groups] += weights
        share = weights / np.where(weights > 0, before + weights, 1)
        self.means[groups] += apart * share[:, None]
        between = (apart * np.sqrt(before * share)[:, None])[before * share > 0]
        rows = np.vstack([self.factor, factor, between])
        if not self.count:
            return rows
        basis, rank = _span(rows[:, : self.count], np.sqrt(self.squares), complete=False)
        self.factor = basis[:, :rank].T @ rows
        return rows[:, self.count :] - basis[:, :rank] @ self.factor[:, self.count :]

    def merge(self, other: Self) -> Array | None:
        """Returns the rows of residuals that this leaves."""
        if not len(other.shift):
            return None
        self.squares = other.squares + (self.squares if len(self.shift) else 0)
        if not len(self.shift):
            self._begin(other.shift)
        means = (other.shift - self.shift) + other.means
        groups = np.zeros(1, np.intp)
        if other.levels is not None:
            groups, self.levels = group_codes(other.levels, self.levels)
        return self._join(groups[: len(means)], other.weights, means, other.factor)

    def scale_weights(self, factor: float) -> None:
        self.weights, self.squares = self.weights * factor, self.squares * factor
        self.factor = self.factor * np.sqrt(factor)

    def conceal(self) -> None:
        """Move the shift, which began as a sample, to the mean."""
        if self.weights.any():
            shift = self.shift + self.weights @ self.means / self.weights.sum()
            self.means, self.shift = self.means - (shift - self.shift), shift

    def effects(self) -> Effects:
        """Collinear covariates share their slope. A group that had no row has NaN."""
        done, count = self.copy(), self.count
        done._join(np.zeros(0, np.intp), unset(), self.means[:0], self.factor[:0])  # every group
        done.conceal()
        sizes = np.sqrt(np.where(self.squares > 0, self.squares, 1))
        inverse = np.linalg.pinv(self.factor[:, :count] / sizes, rcond=0) / sizes[:, None]
        slopes = inverse @ self.factor[:, count:]
        offsets = done.means[:, count:] - done.means[:, :count] @ slopes
        offsets[done.weights == 0] = np.nan
        explained = (done.weights @ done.means**2 + dense.squares(self.factor))[count:]
        origin, shift = np.split(done.shift, [count])
        return Effects(self.levels, shift, offsets, origin, slopes, explained)


@dataclass(eq=False)
class GappyLeastSquares:
    """The same fit over the values that each feature has, from its own normal equations.

    With t = (1, (covariates - origin) @ basis), `design` holds each group's and feature's Σ w t tᵀ,
    and `products` its Σ w t x.
    """

    levels: Array | None
    origin: Array
    basis: Array
    design: Array = field(default_factory=unset)
    products: Array = field(default_factory=unset)

    @classmethod
    def of(cls, levels: Array | None, covariates: Array | None) -> Self:
        """The basis makes the covariates orthonormal, so that their squares lose no digits."""
        if covariates is None:
            return cls(levels, unset(), np.zeros((0, 0)))
        rows = covariates[np.isfinite(covariates).all(axis=1)]
        origin, sizes = rows.sum(axis=0) / max(1, len(rows)), np.sqrt(dense.squares(rows))
        sizes[sizes == 0] = 1
        _, lengths, turn = np.linalg.svd((rows - origin) / sizes, full_matrices=False)
        real = lengths > COLLINEAR
        return cls(levels, origin, (turn[real] / sizes).T / lengths[real])

    def update(self, block: Block, space: Workspace) -> None:
        size = 1 + self.basis.shape[1]
        if not len(self.design):
            groups = 1 if self.levels is None else len(self.levels)
            self.design = np.zeros((size, size, groups, block.data.shape[1]))
            self.products = np.zeros(self.design.shape[1:])
        for piece in block.dense_pieces():
            design, gaps = Terms.of(piece), piece.gaps()
            present = np.logical_not(gaps if gaps.any() else gaps[:, :1]).astype(float)
            values, turned = (
                np.where(gaps, 0.0, piece.data),
                (design.covariates - self.origin) @ self.basis,
            )
            terms = np.column_stack([np.ones(len(piece)), turned]).T
            weighted = terms * dense.weights_or_ones(piece.weights, len(piece))
            for a in range(size):
                self.products[a, design.groups] += design.indicator(weighted[a]).T @ values
                for b in range(size):
                    sums = design.indicator(weighted[a] * terms[b]).T @ present
                    self.design[a, b, design.groups] += sums

    def finish(self, space: Workspace) -> None:
        pass

    def merge(self, other: Self) -> None:
        if len(other.design):
            self.design = other.design + (self.design if len(self.design) else 0)
            self.products = other.products + (self.products if len(self.products) else 0)

    def effects(self) -> Effects:
        """NaN where a feature has no value in a group."""
        weights = self.design[0, 0]
        inverse = 1 / np.where(weights > 0, weights, np.inf)
        centres, means = self.design[0, 1:] * inverse, self.products[0] * inverse
        within = self.design[1:, 1:].sum(axis=2) - np.einsum(
            "agf,bgf->abf", self.design[0, 1:], centres
        )
        cross = self.products[1:].sum(axis=1) - np.einsum("agf,gf->af", self.design[0, 1:], means)
        sizes = np.sqrt(np.einsum("aagf->af", self.design[1:, 1:]))
        sizes[sizes == 0] = 1
        values, vectors = np.linalg.eigh((within / sizes / sizes[:, None]).T)
        along = np.einsum("fab,af->fb", vectors, cross / sizes)
        along /= np.where(values > COLLINEAR, values, np.inf)
        slopes = np.einsum("fab,fb->af", vectors, along) / sizes
        shift = self.products[0].sum(axis=0) / np.maximum(weights.sum(axis=0), 1e-300)
        offsets = means - shift - np.einsum("agf,af->gf", centres, slopes)
        explained = (weights * (means - shift) ** 2).sum(axis=0) + (slopes * cross).sum(axis=0)
        offsets[weights == 0] = np.nan
        return Effects(self.levels, shift, offsets, self.origin, self.basis @ slopes, explained)
