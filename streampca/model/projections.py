"""A model's functions of rows: scores, distances from its subspace, and reconstructions."""

from collections.abc import Callable
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from ..errors import GapError, OptionError
from ..kernels import blocks, dense
from ..kernels.blocks import Block, Matrix
from ..kernels.ops import ops_for
from ..kernels.workspace import Workspace, quiet
from ..options import ModelOptions
from .results import Model

Array = np.ndarray

FAR_CENTRE = 100  # standard deviations; a nearer centre may be subtracted after the product
SCORE_ERROR = 1e-5  # of the first score's standard deviation
SHORT_SUM_ERROR = 1e-6  # in float32, of the product of its two factors' lengths


def _kept_with_model[T](make: Callable[..., T]) -> Callable[..., T]:
    """A model never changes, and setting a function up would outweigh applying it to a few rows."""
    kept: WeakKeyDictionary[Model, T] = WeakKeyDictionary()
    return lambda model, *rest: kept.get(model) or kept.setdefault(model, make(model, *rest))


class _OnUsedFeatures:
    """A function of blocks that hold a model's used features. Rows that have none give NaN."""

    def __init__(self, shift: Array, remainder: Array, missing: str, width: int) -> None:
        self.shift, self.remainder, self.missing, self.width = shift, remainder, missing, width

    def _values(self, block: Block, space: Workspace) -> Array:
        """Not finite for a row that is not."""
        raise NotImplementedError

    def __call__(self, block: Block, space: Workspace) -> Array:
        with quiet():
            out = self._values(block, space)
        # The results are far fewer to check than the data.
        if dense.all_finite(out) or blocks.all_finite(block.data):
            return out
        done = 0
        for piece in block.dense_pieces():
            gaps = piece.gaps()
            scattered = gaps & ~gaps.all(axis=1, keepdims=True)
            if self.missing != "drop_samples" and scattered.any():
                raise GapError(
                    f"{piece.place(*blocks.find(gaps, scattered))} is missing (NaN or masked), and "
                    "the model needs that feature. Leave the sample out with `samples`, or fit the "
                    'model with missing="mean" to fill such gaps or "drop_samples" to get NaN rows'
                )
            out[done + np.flatnonzero(gaps.any(axis=1))] = np.nan
            done += len(piece)
        return out


class Projection(_OnUsedFeatures):
    """(x - shift - remainder) @ basis + level. Float32 products may leave up to `error` in it."""

    def __init__(
        self,
        shift: Array,
        remainder: Array,
        var: Array,
        basis: Array,
        missing: str,
        level: Array | None = None,
        error: float = 0.0,
    ) -> None:
        super().__init__(shift, remainder, missing, basis.shape[1])
        self.basis, self.level, self.error, self.total_var = basis, level, error, var.sum()
        self.far = np.flatnonzero((shift + remainder) ** 2 > FAR_CENTRE**2 * var)

    @cached_property
    def _padded(self) -> Array:
        return dense.padded(self.basis, np.float64)

    @cached_property
    def _in_float32(self) -> tuple[Array, float] | None:
        """The basis, and the squared length up to which a centred row's scores are good enough."""
        pieces = np.arange(0, len(self.basis), dense.SHORT_SUM)
        length = np.sqrt(np.add.reduceat(self.basis**2, pieces).max(initial=0))
        if not (1e-12 < length < 1e12 and 1e-12 < self.error / length < 1e6):
            return None
        most = (self.error / length / SHORT_SUM_ERROR) ** 2
        return (dense.padded(self.basis, np.float32), most) if self.total_var < 0.8 * most else None

    def _exactly(self, data: Matrix, space: Workspace) -> Array:
        basis, project = (
            self._padded if space.compiled else self.basis,
            ops_for(data, space).project,
        )
        return project(data, self.shift, self.remainder, basis, self.far, space)

    def _values(self, block: Block, space: Workspace) -> Array:
        data = block.data
        if space.tiled and blocks.is_dense(data) and data.dtype.char in "ef" and self._in_float32:
            from ..kernels.tiled import project_in_float32

            basis, most = self._in_float32
            out, squares = project_in_float32(data, self.shift, self.remainder, basis, space)
            if len(long := np.flatnonzero(squares > most)):
                out[long, : self.width] = self._exactly(data[long], space.inner)[:, : self.width]
        else:
            out = self._exactly(data, space)
        return out[:, : self.width] if self.level is None else out[:, : self.width] + self.level


class SquaredDistances(_OnUsedFeatures):
    """From the residual itself: the difference of two squared lengths would cancel."""

    def __init__(self, model: Model, missing: str) -> None:
        used = model.used
        super().__init__(model.shift[used], model.remainder[used], missing, 1)
        if len(model.components) >= len(self.shift):
            raise OptionError(
                f"the {len(model.components)} components span all the features, so every "
                "reconstruction error is zero; fit fewer"
            )
        self.multiplier, self.basis = model.multiplier[used], model.components[:, used]

    def _values(self, block: Block, space: Workspace) -> Array:
        distances = []
        for piece in block.dense_pieces():
            values = dense.centred_on(piece.data, self.shift, self.remainder, space)
            values *= self.multiplier
            values -= (values @ self.basis.T) @ self.basis
            distances.append(dense.squares(values.T))
        return np.concatenate(distances)[:, None]


def _reciprocal(values: Array) -> Array:
    return 1 / np.where(values == 0, np.inf, values)


class Reconstruction:
    """From scores back to features. A feature whose factor is zero comes back as its centre."""

    def __init__(self, model: Model, poisson: bool) -> None:
        self.width, self.poisson = len(model.shift), poisson
        # The centre is a last row, which a column of ones adds within the product.
        self.basis = np.empty((len(model.components) + 1, self.width))
        np.multiply(model.components, _reciprocal(model.multiplier), out=self.basis[:-1])
        self.basis[:-1] *= _reciprocal(model.whitening)[:, None]
        self.basis[-1] = np.where(model.feature_mask, model.shift + model.remainder, np.nan)

    def __call__(self, block: Block, space: Workspace) -> Array:
        if not blocks.all_finite(block.data):
            block.refuse_infinity()
        out = self.of_scores(blocks.to_dense(block.data), space)
        if self.poisson:  # a row of counts over the root of its sum adds up to that root
            out *= np.nansum(out, axis=1, keepdims=True)
        return out

    def of_scores(self, values: Array, space: Workspace) -> Array:
        scores = np.ones((len(values), len(self.basis)))
        scores[:, :-1] = values
        out = space.buffer("reconstruction", (len(scores), self.width))
        return np.matmul(scores, self.basis, out=out)


class RoundTrip:
    """From the data to its scores and back, with what the steps took out of it put back in."""

    def __init__(self, model: Model, options: ModelOptions) -> None:
        self.there, self.effects = projection_of(model, options.missing), model.effects
        self.back = reconstruction_of(model, options.scale == "poisson")
        self.width = self.back.width

    def __call__(self, block: Block, space: Workspace) -> Array:
        out = self.back.of_scores(self.there(block, space), space)
        if self.back.poisson:
            out *= np.asarray(block.data.sum(axis=1)).reshape(-1, 1)
        if self.effects:
            out += self.effects.fitted(block)
        return out


@_kept_with_model
def projection_of(model: Model, missing: str) -> Projection:
    used = model.used
    basis = model.components[:, used].T * model.multiplier[used, None] * model.whitening
    error = SCORE_ERROR * (np.sqrt(model.explained_variance) * model.whitening).max(initial=0)
    moments = model.shift[used], model.remainder[used], model.var[used]
    return Projection(*moments, basis, missing, error=error)


reconstruction_of = _kept_with_model(Reconstruction)
