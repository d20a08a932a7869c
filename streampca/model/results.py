"""A fitted model: the choice of k, signs and whitening, the same for every solver."""

from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from ..kernels.dense import row_slices
from ..kernels.effects import Effects
from ..options import ModelOptions
from ..solvers.scaling import Scaling
from ..solvers.spectrum import ONE_PASS_RESOLUTION, Spectrum, wanted
from ..sources.features import Features

Array = np.ndarray

SIGN_TIE = 1e-4


@dataclass(frozen=True)
class Info:
    """How a model was computed.

    Attributes
    ----------
    solver, precision : str
        The solver, and the precision of its products: "float64", or "float32" for the
        cheaper, audited ones, which may be of 16-bit integers.
    passes : float
        Data read ÷ data size.
    variance_error_bound : float
        Each true variance is at most this much above the reported one. It is 0 from an
        exact solver, and an estimate from krylov.
    residuals : ndarray (k,) or None
        From krylov, each component's ‖Cv - λv‖.
    absent_chunks : int
        Chunks that do not exist and were read as the fill value.
    missing_samples, missing_features : int
        Those that had no value at all.
    dropped_samples, dropped_features : int
        Those that `missing` left out for their gaps.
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


def _orthonormal(vectors: Array, count: int, scaling: Scaling) -> Array:
    """`count` orthonormal rows, which load on a constant feature only once all else is spanned."""
    active = scaling.active
    inside = min(count, int(np.count_nonzero(active)))
    out = np.zeros((count, len(active)))
    np.multiply(vectors[:inside], active, out=out[: min(inside, len(vectors))])
    if np.abs(np.vecdot(out[:inside], out[:inside]) - 1).max(initial=0) > 1e-13:
        out[:inside, active] = np.linalg.qr(out[:inside, active].T)[0].T
    if inside < count:
        out[np.arange(inside, count), np.flatnonzero(scaling.used & ~active)[: count - inside]] = 1
    return out


def _fix_signs(components: Array) -> None:
    for rows in row_slices(len(components), 2**16 // components.shape[1]):
        some = components[rows]
        sizes = np.abs(some)
        leading = (sizes >= sizes.max(axis=1, keepdims=True) * (1 - SIGN_TIE)).argmax(axis=1)
        some *= np.sign(some[np.arange(len(some)), leading])[:, None]
        some += 0.0  # no negative zeros


def rounding_variance(scaling: Scaling | Model, epsilon: float) -> Array:
    """Per feature, a few times the variance that rounding to the input's dtype adds."""
    size = scaling.mean**2 + scaling.var + (scaling.effects.shift**2 if scaling.effects else 0)
    arithmetic = 4 * min(epsilon, 2.0**-23) ** 2 * scaling.var
    return (epsilon**2 * size / 4 + arithmetic) * scaling.multiplier**2


@dataclass(eq=False)
class Model:
    """The results, in arrays over all d features.

    Scores are ((x - shift - remainder) * multiplier) @ components.T * whitening, where x has been
    preprocessed, freed of `effects` and clipped to `bounds`.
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
    effects: Effects | None = None
    resolution: float = ONE_PASS_RESOLUTION  # of λ₁: a smaller variance is only rounding

    @classmethod
    def of(
        cls,
        spectrum: Spectrum,
        scaling: Scaling,
        features: Features,
        options: ModelOptions,
        epsilon: float,
        passes: float,
        absent_chunks: int,
    ) -> Model:
        count = wanted(spectrum.values, options, scaling)
        divisor, available = scaling.divisor, scaling.available
        known = np.maximum(spectrum.values[:available], 0)
        values = np.zeros(count)
        values[: len(known)] = known[:count]
        components = _orthonormal(spectrum.vectors, count, scaling)
        _fix_signs(components)
        total, variances = scaling.energy.sum(), values / divisor
        rank = min(available, int(np.count_nonzero(scaling.active)))
        exact = not spectrum.bound and len(known) >= rank
        rest = known[count:].sum() if exact else max(0.0, total - values.sum())
        noise = float(rest / divisor / (available - count)) if available > count else 0.0
        residuals = None if spectrum.residuals is None else spectrum.residuals[:count] / divisor
        info = Info(
            spectrum.solver,
            spectrum.precision,
            passes,
            absent_chunks=absent_chunks,
            variance_error_bound=float(spectrum.bound / divisor),
            residuals=residuals,
            missing_samples=scaling.empty_rows,
            missing_features=scaling.absent_features,
            dropped_samples=scaling.dropped_rows,
            dropped_features=int(np.count_nonzero(~scaling.used)) - scaling.absent_features,
        )
        model = cls(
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
            whitening=np.ones(count),
            bounds=None if scaling.bounds is None else features.widen(scaling.bounds, 0),
            n_samples_seen=scaling.rows,
            info=info,
            effects=scaling.effects and scaling.effects.changed(lambda x: features.widen(x, 0)),
            resolution=spectrum.resolution,
        )
        return model.leading(count, True, epsilon) if options.whiten else model

    @property
    def available(self) -> int:
        """How many components there are in all."""
        return min(self.n_samples_seen, int(np.count_nonzero(self.feature_mask)))

    def leading(self, count: int, whiten: bool, epsilon: float) -> Model:
        """The model of the first few components."""
        components, variances = self.components[:count], self.explained_variance[:count]
        whitening, noise = np.ones(count), self.noise_variance
        if whiten:
            per_feature = np.nan_to_num(rounding_variance(self, epsilon))
            rounding = np.einsum("ij,ij,j->i", components, components, per_feature)
            real = variances > np.maximum(rounding, self.resolution * variances[0])
            whitening = real / np.sqrt(np.where(real, variances, 1))
        if count < len(self.components):
            rest = noise * (self.available - len(self.components))
            noise = float(rest + self.explained_variance[count:].sum()) / (self.available - count)
        residuals = None if self.info.residuals is None else self.info.residuals[:count]
        return replace(
            self,
            components=components,
            explained_variance=variances,
            explained_variance_ratio=self.explained_variance_ratio[:count],
            singular_values=self.singular_values[:count],
            noise_variance=noise,
            whitening=whitening,
            info=replace(self.info, residuals=residuals),
        )

    @property
    def used(self) -> Array | slice:
        """What picks the used features, without a copy if that is all of them."""
        return slice(None) if self.used_numbers is None else self.feature_mask

    @cached_property
    def used_numbers(self) -> Array | None:
        """The used features, or None if that is all of them."""
        return None if self.feature_mask.all() else np.flatnonzero(self.feature_mask)

    def affine(self) -> tuple[Array, Array]:
        matrix = (self.components * self.multiplier).T * self.whitening
        return matrix, -(self.shift @ matrix + self.remainder @ matrix)

    def covariance(self) -> Array:
        excess = np.maximum(self.explained_variance - self.noise_variance, 0)
        matrix = (self.components.T * excess) @ self.components
        matrix.flat[:: len(matrix) + 1] += self.noise_variance * self.feature_mask
        return matrix
