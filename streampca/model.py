"""A fitted model: the choice of k, signs, whitening and projection, the same for every solver."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from .errors import OptionError
from .features import Features
from .kernels import blocks, dense
from .kernels.blocks import Block
from .kernels.workspace import Workspace
from .options import ModelOptions
from .scaling import Scaling
from .summaries.accumulator import gap_error

Array = np.ndarray

SIGN_TIE = 1e-4
ONE_PASS_RESOLUTION = 1e-13  # of λ₁: below this, an eigenvalue of a float64 scatter is rounding


@dataclass(frozen=True)
class Info:
    """How a model was computed.

    Attributes
    ----------
    solver, precision : the solver, and the precision of its products
    passes : data read ÷ data size
    variance_error_bound : each true variance is at most this much above the reported one
    residuals : from "krylov", each component's ‖Cv - λv‖
    absent_chunks : chunks that do not exist and were read as the fill value
    missing_samples, missing_features : those that had no value at all
    dropped_samples, dropped_features : those that `missing` left out for their gaps
    """

    solver: str
    precision: str
    passes: float = 1.0
    variance_error_bound: float = 0.0
    residuals: Array | None = field(default=None, compare=False)
    absent_chunks: int = 0
    missing_samples: int = 0
    missing_features: int = 0
    dropped_samples: int = 0
    dropped_features: int = 0


class Spectrum(NamedTuple):
    """A solver's answer: leading eigenpairs of the scatter in the scaled space."""

    values: Array  # largest first; may be more than are wanted
    vectors: Array  # rows, over the chosen features; at least as many as are wanted, or as exist
    solver: str
    precision: str = "float64"
    bound: float = 0.0
    residuals: Array | None = None
    resolution: float = ONE_PASS_RESOLUTION


def wanted(values: Array, options: ModelOptions, scaling: Scaling) -> int:
    """How many components to return. More than len(values) if those do not reach the share."""
    most = options.count(min(scaling.rows, int(scaling.used.sum())))
    if options.share is None:
        return most
    return min(
        most, int(np.searchsorted(values.cumsum(), options.share * scaling.energy.sum())) + 1
    )


def _orthonormal(vectors: Array, count: int, scaling: Scaling) -> Array:
    """`count` orthonormal rows, which load on a constant feature only once all else is spanned."""
    active = scaling.active
    inside = min(count, int(active.sum()))
    out = np.zeros((count, len(active)))
    np.multiply(vectors[:inside], active, out=out[: min(inside, len(vectors))])
    if not np.allclose(np.einsum("ij,ij->i", out[:inside], out[:inside]), 1, 0, 1e-13):
        out[:inside, active] = np.linalg.qr(out[:inside, active].T)[0].T
    out[np.arange(inside, count), np.flatnonzero(scaling.used & ~active)[: count - inside]] = 1
    return out


def _fix_signs(components: Array) -> None:
    for row in components:
        sizes = np.abs(row)
        if row[np.argmax(sizes >= sizes.max() * (1 - SIGN_TIE))] < 0:
            np.subtract(0, row, out=row)


def rounding_variance(scaling: Scaling, epsilon: float) -> Array:
    """Per feature, a few times the variance that rounding to the input's dtype adds."""
    size = scaling.mean**2 + scaling.var
    arithmetic = 4 * min(epsilon, 2.0**-23) ** 2 * scaling.var
    return (epsilon**2 * size / 4 + arithmetic) * scaling.multiplier**2


@dataclass(frozen=True, eq=False)
class Model:
    """The results, in arrays over all d features.

    Scores are ((x - shift - remainder) * multiplier) @ components.T * whitening, where x has been
    preprocessed and clipped to `bounds`.
    """

    components: Array
    explained_variance: Array
    explained_variance_ratio: Array
    singular_values: Array
    noise_variance: float
    mean: Array
    var: Array
    scale: Array
    feature_mask: Array
    shift: Array
    remainder: Array
    multiplier: Array
    whitening: Array
    bounds: Array | None
    n_samples_seen: int
    info: Info

    @classmethod
    def of(
        cls,
        spectrum: Spectrum,
        scaling: Scaling,
        features: Features,
        options: ModelOptions,
        epsilon: float,
    ) -> "Model":
        count, divisor = wanted(spectrum.values, options, scaling), scaling.weight - options.ddof
        available = min(scaling.rows, int(scaling.used.sum()))
        known = np.maximum(spectrum.values[:available], 0)
        values = np.concatenate([known, np.zeros(max(0, count - len(known)))])[:count]
        components = _orthonormal(spectrum.vectors, count, scaling)
        _fix_signs(components)
        total, variances = scaling.energy.sum(), values / divisor
        exact = not spectrum.bound and len(known) >= min(available, scaling.active.sum())
        rest = known[count:].sum() if exact else max(0.0, total - values.sum())
        noise = float(rest / divisor / (available - count)) if available > count else 0.0
        whitening = np.ones(count)
        if options.whiten:
            rounding = np.einsum(
                "ij,ij,j->i", components, components, rounding_variance(scaling, epsilon)
            )
            real = variances > np.maximum(rounding, spectrum.resolution * variances[0])
            whitening = real / np.sqrt(np.where(real, variances, 1))
        residuals = None if spectrum.residuals is None else spectrum.residuals[:count] / divisor
        info = Info(
            spectrum.solver,
            spectrum.precision,
            variance_error_bound=float(spectrum.bound / divisor),
            residuals=residuals,
            missing_samples=scaling.empty_rows,
            missing_features=scaling.absent_features,
            dropped_samples=scaling.dropped_rows,
            dropped_features=int((~scaling.used).sum()) - scaling.absent_features,
        )
        return cls(
            components=features.widen(components, 0),
            explained_variance=variances,
            explained_variance_ratio=values / (total or 1),
            singular_values=np.sqrt(values),
            noise_variance=noise,
            mean=features.widen(np.where(scaling.used, scaling.mean, np.nan), np.nan),
            var=features.widen(np.where(scaling.used, scaling.var, np.nan), np.nan),
            scale=features.widen(scaling.scale, 1),
            feature_mask=features.widen(scaling.used, False),
            shift=features.widen(scaling.shift, 0),
            remainder=features.widen(scaling.remainder, 0),
            multiplier=features.widen(scaling.multiplier, 0),
            whitening=whitening,
            bounds=None if scaling.bounds is None else features.widen(scaling.bounds, 0),
            n_samples_seen=scaling.rows,
            info=info,
        )

    def after_reading(self, passes: float, absent_chunks: int) -> "Model":
        return replace(self, info=replace(self.info, passes=passes, absent_chunks=absent_chunks))

    def affine(self) -> tuple[Array, Array]:
        if self.bounds is not None:
            raise OptionError("a model with clip is not an affine map; use transform")
        matrix = (self.components * self.multiplier).T * self.whitening
        return matrix, -(self.shift @ matrix + self.remainder @ matrix)

    def covariance(self) -> Array:
        excess = np.maximum(self.explained_variance - self.noise_variance, 0)
        matrix = (self.components.T * excess) @ self.components
        matrix.flat[:: len(matrix) + 1] += self.noise_variance * self.feature_mask
        return matrix


class _OnUsedFeatures:
    """A function of blocks that hold a model's used features. Rows that have none give NaN."""

    def __init__(self, shift: Array, remainder: Array, missing: str, width: int) -> None:
        self.shift, self.remainder, self.missing, self.width = shift, remainder, missing, width

    def _of_finite(self, block: Block, space: Workspace) -> Array:
        raise NotImplementedError

    def __call__(self, block: Block, space: Workspace) -> Array:
        if blocks.all_finite(block.data):
            return self._of_finite(block, space)
        out, done = np.full((len(block), self.width), np.nan), 0
        for piece in block.dense_pieces():
            gaps = piece.gaps()
            whole, scattered = ~gaps.any(axis=1), gaps & ~gaps.all(axis=1, keepdims=True)
            if self.missing != "drop_samples" and scattered.any():
                raise gap_error(piece.place(*blocks.find(gaps, scattered)))
            if whole.any():
                out[done + np.flatnonzero(whole)] = self._of_finite(piece.take(whole), space)
            done += len(piece)
        return out


class Projection(_OnUsedFeatures):
    """(x - shift - remainder) @ basis + level."""

    def __init__(
        self,
        shift: Array,
        remainder: Array,
        var: Array,
        basis: Array,
        missing: str,
        level: Array | None = None,
    ) -> None:
        super().__init__(shift, remainder, missing, basis.shape[1])
        self.basis, self.level = dense.padded(basis, np.float64), level
        self.offset = np.flatnonzero((shift + remainder) ** 2 > 1e4 * var)

    @classmethod
    def of(cls, model: Model, missing: str) -> "Projection":
        used = model.feature_mask
        basis = (model.components[:, used] * model.multiplier[used]).T * model.whitening
        return cls(model.shift[used], model.remainder[used], model.var[used], basis, missing)

    def _of_finite(self, block: Block, space: Workspace) -> Array:
        out = blocks.project(
            block.data, self.shift, self.remainder, self.basis, self.offset, space
        )[:, : self.width]
        return out if self.level is None else out + self.level


class SquaredDistances(_OnUsedFeatures):
    """From the residual itself: the difference of two squared lengths would cancel."""

    def __init__(self, model: Model, missing: str) -> None:
        used = model.feature_mask
        super().__init__(model.shift[used], model.remainder[used], missing, 1)
        if len(model.components) >= used.sum():
            raise OptionError(
                f"the {len(model.components)} components span all the features, so every "
                "reconstruction error is zero; fit fewer"
            )
        self.multiplier, self.basis = model.multiplier[used], model.components[:, used]

    def _of_finite(self, block: Block, space: Workspace) -> Array:
        distances = []
        for piece in block.dense_pieces():
            values = dense.centred_on(piece.data, self.shift, self.remainder, space)
            values *= self.multiplier
            values -= (values @ self.basis.T) @ self.basis
            distances.append(dense.squares(values.T))
        return np.concatenate(distances)[:, None]


class Reconstruction:
    """From scores back to features. A feature whose factor is zero comes back as its centre."""

    def __init__(self, model: Model) -> None:
        def reciprocal(values: Array) -> Array:
            return np.divide(1, values, out=np.zeros(len(values)), where=values != 0)

        self.basis = (
            model.components * reciprocal(model.whitening)[:, None] * reciprocal(model.multiplier)
        )
        self.centre = np.where(model.feature_mask, model.shift + model.remainder, np.nan)
        self.width = len(self.centre)

    def __call__(self, block: Block, space: Workspace) -> Array:
        if not blocks.all_finite(block.data):
            block.refuse_infinity()
        out = space.buffer("reconstruction", (len(block), self.width))
        np.matmul(blocks.to_dense(block.data).astype(np.float64), self.basis, out=out)
        out += self.centre
        return out
