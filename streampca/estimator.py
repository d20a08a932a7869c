"""`StreamingPCA`, the class that users hold."""

import copy
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, Self, Unpack

import numpy as np

from . import display, labelled, merging, persistence, streams
from .attributes import Attributes
from .errors import DataError, NotFittedError, OptionError, PrecisionError, UnsupportedDataError
from .fitting import Fitted, fit_source
from .io.opening import Batches, Request, open_data
from .io.source import Source
from .kernels.workspace import Workspace
from .mapping import Output, RowFunction, apply, map_rows
from .options import (
    Components,
    FitKeywords,
    ModelKeywords,
    ModelOptions,
    PassKeywords,
    PathLike,
    ReadOptions,
    RunOptions,
    check_keywords,
    split_call,
)
from .preprocessing import Steps
from .projections import Projection, Reconstruction, SquaredDistances

Array = np.ndarray


def _refuse_labelled_file(out: PathLike | None) -> None:
    if out is not None:
        raise OptionError(
            "labeled=True returns an xarray DataArray, which out= cannot hold; use its to_zarr"
        )


class StreamingPCA(Attributes):
    """PCA of data of any size, from files, arrays or batches.

    Parameters
    ----------
    n_components : int, float, None or "auto"
        A count, a share of the variance in (0, 1), None for all, or "auto" for min(n, d, 50).
    **options
        The model's options: `solver`, `center`, `scale`, `whiten`, `clip`, `ddof`, `features`,
        `feature_factor`, `preprocess`, `missing`, `sketch_size`, `tol`, `max_passes` and
        `random_state`. They are fixed once the model is made, and readable as attributes.

    Notes
    -----
    After `partial_fit`, results are computed when they are first read, and reading them does not
    change later ones.
    """

    def __init__(self, n_components: Components = "auto", **options: Unpack[ModelKeywords]) -> None:
        check_keywords(options, ModelKeywords)
        self.options = ModelOptions(n_components, **options)
        self._fitted = None
        self._space = Workspace()

    @classmethod
    def _of(cls, fitted: Fitted | None, options: ModelOptions) -> Self:
        pca = cls()
        pca.options, pca._fitted = options, fitted
        return pca

    def _open(self, data: Any, reading: ReadOptions, name: str = "the array") -> Source | Batches:
        expected = self._fitted.features.labels if self._fitted else None
        return open_data(data, Request(reading, expected), name)

    def fit(self, data: Any, **options: Unpack[FitKeywords]) -> Self:
        """Fit afresh. If that fails, the model is as it was.

        Data that can be read again gets an exact answer, in the passes and memory that
        `streampca.plan` gives. An iterable of batches is read once, as by `partial_fit`.
        """
        if not options and (fitted := streams.fit_directly(data, self.options)):
            self._fitted = fitted
            return self
        reading, run = split_call(options, FitKeywords)
        self._fit(open_data(data, Request(reading)), reading, run)
        return self

    def _fit(self, data: Source | Batches, reading: ReadOptions, run: RunOptions) -> None:
        if isinstance(data, Batches):
            fitted = streams.add_batches(None, data, self.options, reading, run, Workspace())
            streams.solved(fitted, self.options)  # too few rows is an error of this call
            self._fitted = fitted
            return
        fitted, error = fit_source(data, self.options, reading, run)
        if error:
            error.model = self._of(fitted, self.options)
            raise error
        self._fitted = fitted

    def partial_fit(self, data: Any, **options: Unpack[FitKeywords]) -> Self:
        """Add rows: a batch of any size, or any other data. The caller may reuse its buffer.

        Products are float64. A rejected batch, or iterable of them, leaves the model as it was.
        """
        fitted = self._fitted
        if fitted and not options and streams.takes_directly(data, fitted.features, self.options):
            streams.add_plain(fitted, data, self.options, self._space)
            return self
        reading, run = split_call(options, FitKeywords)
        opened = self._open(data, reading, "the batch")
        add: Any = streams.add_batches if isinstance(opened, Batches) else streams.add_source
        self._fitted = add(fitted, opened, self.options, reading, run, self._space)
        return self

    def _steps_for(self, source: Source | None) -> Steps:
        model, mask = self._model, self._model.feature_mask
        fill = model.mean[mask] if self.options.missing == "mean" else None
        bounds = None if model.bounds is None else model.bounds[:, mask]
        columns = self._seen.features.used_in(source, mask)
        return Steps(self.options.preprocess, columns, fill, bounds)

    def _projection(self) -> RowFunction:
        scores = Projection.of(self._model, self.options.missing)
        return RowFunction(scores, scores.width, self._steps_for, "scores", scores.basis.size)

    def transform(
        self,
        data: Any,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        labeled: bool = False,
        **options: Unpack[PassKeywords],
    ) -> Any:
        """The (n, k) scores, in one pass.

        Returns a NumPy array; a lazy Dask array for a Dask input; an xarray DataArray if `labeled`;
        or, with `out` (.zarr, .h5 or .npy), the path that they were streamed to.
        """
        rows = self._projection()
        if not labeled:
            return apply(rows, data, self._seen.features.labels, out, overwrite, options)
        _refuse_labelled_file(out)
        reading, run = split_call(options, PassKeywords)
        opened = self._open(data, reading)
        return labelled.scores(map_rows(rows, opened, run, None), opened)

    def fit_transform(
        self,
        data: Any,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        labeled: bool = False,
        **options: Unpack[FitKeywords],
    ) -> Any:
        """`fit`, then `transform` in one more pass."""
        reading, run = split_call(options, FitKeywords)
        opened = open_data(data, Request(reading))
        if isinstance(opened, Batches):
            raise UnsupportedDataError(
                "fit_transform reads the data twice, and an iterator can be read only once; "
                "call fit, then transform"
            )
        if labeled:
            _refuse_labelled_file(out)
        output = Output.of(out, overwrite, opened)
        self._fit(opened, reading, run)
        scores = map_rows(self._projection(), opened, run, output)
        return labelled.scores(scores, opened) if labeled else scores

    def inverse_transform(
        self,
        scores: Any,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        **options: Unpack[PassKeywords],
    ) -> Any:
        """The (n, d) data that scores stand for.

        Undoes all but `preprocess` and `clip`. Unused features are NaN.
        """
        function, count = Reconstruction(self._model), self.n_components_

        def steps_for(source: Source | None) -> Steps:
            if source and source.shape[1] != count:
                raise DataError(
                    f"{source.name} has {source.shape[1]} columns, "
                    f"but the model has {count} components"
                )
            return Steps()

        size = function.basis.size
        rows = RowFunction(
            function, function.width, steps_for, "data", size, input_name="the scores"
        )
        return apply(rows, scores, labelled.component_labels(count), out, overwrite, options)

    def reconstruction_error(
        self,
        data: Any,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        **options: Unpack[PassKeywords],
    ) -> Any:
        """(n,) each sample's squared distance from the subspace, in the scaled space."""
        function = SquaredDistances(self._model, self.options.missing)
        size = 2 * function.basis.size
        rows = RowFunction(function, 1, self._steps_for, "error", size, flat=True)
        return apply(rows, data, self._seen.features.labels, out, overwrite, options)

    def get_covariance(self) -> Array:
        """(d, d) the probabilistic PCA model's covariance, in the scaled space."""
        return self._model.covariance()

    def affine(self) -> tuple[Array, Array]:
        """W (d, k) and b (k,) with scores = preprocessed X @ W + b."""
        return self._model.affine()

    def components_labeled(self) -> Any:
        """The components as an xarray DataArray with the input's feature axes and coordinates."""
        return labelled.components(self._model, self._seen.features)

    def to_anndata(self, adata: Any, scores: Any = None) -> None:
        """Fill obsm["X_pca"], varm["PCs"] and uns["pca"]. `scores` default to `adata`'s."""
        scores = self.transform(adata) if scores is None else scores
        labelled.fill_anndata(adata, scores, self._model, self._seen.features, self.options)

    def save(self, path: PathLike, *, state: bool = True, overwrite: bool = False) -> None:
        """Write an HDF5 model file, atomically. Only another model file is replaced unasked.

        `state=False` leaves out what `partial_fit` and `merge` need, which is most of the size.
        """
        fitted = self._seen
        # A stream that has no results at present may have them later.
        with suppress(NotFittedError, PrecisionError) if state else nullcontext():
            streams.solved(fitted, self.options)
        kept = fitted.state.finished() if state and fitted.state else None
        persistence.save(path, replace(fitted, state=kept), self.options, overwrite)

    def __copy__(self) -> Self:
        """`partial_fit` works in place, so two models never share a state."""
        return copy.deepcopy(self)

    def __repr__(self) -> str:
        return display.text(self)

    def _repr_html_(self) -> str:
        return display.html(self)


def load(path: PathLike) -> StreamingPCA:
    """Read a model file. No code in it is run."""
    return StreamingPCA._of(*persistence.load(path))


def merge(models: Iterable[StreamingPCA], weights: Sequence[float] | None = None) -> StreamingPCA:
    """The model of all the models' rows. The inputs are unchanged.

    `weights` multiplies each model's sample weights, so a value below 1 forgets.
    """
    models = list(models) if isinstance(models, Iterable) else []
    if not models or not all(isinstance(model, StreamingPCA) for model in models):
        raise OptionError(
            "merge needs a list of one or more StreamingPCA models; use streampca.load for files"
        )
    merged = merging.merge([(model._fitted, model.options) for model in models], weights)
    first = next((model for model in models if model._fitted), models[0])
    return StreamingPCA._of(merged, first.options)
