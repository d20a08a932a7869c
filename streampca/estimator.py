"""`StreamingPCA`, the class that users hold."""

import os
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Self, Unpack

import numpy as np

from .errors import NotFittedError, OptionError, PrecisionError, UnsupportedDataError
from .kernels.workspace import Workspace
from .model import files, merging, streams
from .model.attributes import Attributes, unshared
from .model.fitting import Fitted, fit_source
from .model.projections import SquaredDistances, projection_of, reconstruction_of
from .model.results import Model
from .options import (
    Components,
    Data,
    FitKeywords,
    ModelKeywords,
    ModelOptions,
    PassKeywords,
    PathLike,
    ReadOptions,
    RunOptions,
    check_keywords,
    documented,
    split_call,
)
from .outputs import display, labelled
from .outputs.mapping import Output, RowFunction, apply, map_rows
from .passes.runner import compare_passes
from .solvers.planning import check_solver
from .sources.batches import Batches
from .sources.building import Request
from .sources.features import Features
from .sources.opening import open_data
from .sources.scans import RowScan
from .sources.source import Source
from .sources.steps import Steps


def _refuse_labelled_file(out: PathLike | None) -> None:
    if out is not None:
        raise OptionError(
            "labeled=True returns an xarray DataArray, which out= cannot hold; use its to_zarr"
        )


@documented(ModelKeywords, "n_components")
class StreamingPCA(Attributes):
    """PCA of data of any size, from files, arrays or batches.

    Parameters
    ----------
    {options}

    Attributes
    ----------
    components_ : ndarray (k, d)
        Orthonormal rows; zero in unused features.
    explained_variance_, explained_variance_ratio_, singular_values_ : ndarray (k,)
        Largest first.
    mean_, var_, scale_, feature_mask_ : ndarray (d,)
        Each feature's moments and divisor, and whether it is used.
    info_ : Info
        The solver, the passes and the error bound.

    Notes
    -----
    The options are fixed once the model is made, and readable as attributes. After
    `partial_fit`, results are computed when they are first read, and reading them does not
    change later ones.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> X = np.random.default_rng(0).normal(size=(1000, 20))
    >>> streampca.StreamingPCA(3, scale=True).fit(X).components_.shape
    (3, 20)
    """

    def __init__(self, n_components: Components = "auto", **options: Unpack[ModelKeywords]) -> None:
        check_keywords(options, ModelKeywords)
        check_solver(options.get("solver", "auto"))
        own = unshared(ModelOptions(n_components, **options))
        self.__setstate__({"_fitted": None, "_options": own})

    @classmethod
    def _of(cls, fitted: Fitted | None, options: ModelOptions) -> Self:
        pca = cls.__new__(cls)
        pca.__setstate__({"_fitted": fitted, "_options": options})
        return pca

    def __getstate__(self) -> dict[str, object]:
        """What a pickle or a copy takes: no samples, and no shared state."""
        with self._reading:
            fitted = self._fitted
            if fitted and fitted.state:
                fitted = replace(fitted, state=fitted.state.finished())
        return {**vars(self), "_fitted": fitted, "_space": None, "_feeding": None, "_reading": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._space = Workspace()
        # Rows are added to a draft, which replaces `_fitted` in one step. So a reader never waits
        # for a batch, and a call that fails or is interrupted leaves no trace.
        self._feeding, self._reading = threading.RLock(), threading.RLock()

    def _snapshot(self) -> tuple[Model, Features]:
        """The results at this moment, whatever other threads add afterwards."""
        with self._reading:
            return self._model, self._seen.features

    def _frozen(self) -> Self:
        model, features = self._snapshot()
        return self._of(Fitted(features, 0.0, model), self._options)

    @documented(FitKeywords)
    def fit(self, data: Data, **options: Unpack[FitKeywords]) -> Self:
        """Fit afresh. If that fails, the model is as it was.

        Data that can be read again gets an exact answer, in the passes and memory that
        `streampca.plan` gives. An iterable of batches is read once, as by `partial_fit`.

        Parameters
        ----------
        data : path, URL, glob, array, data frame, Dask collection, Source, list or iterable
            n samples of d features, dense or sparse. A list is stacked by samples, and an
            iterable of batches is read once.
        {options}

        Returns
        -------
        StreamingPCA
            This model.
        """
        reading, run = split_call(options, FitKeywords)
        return self._fit(open_data(data, Request(reading)), reading, run)

    def _fit(self, data: Source | Batches, reading: ReadOptions, run: RunOptions) -> Self:
        if isinstance(data, Batches):
            fitted = streams.with_rows(None, data, self._options, reading, run, Workspace())
            streams.solved(fitted, self._options)  # too few rows is an error of this call
        else:
            fitted, error = fit_source(data, self._options, reading, run)
            if error:
                error.model = self._of(fitted, self._options)
                raise error
        with self._feeding, self._reading:
            self._fitted = fitted
        return self

    @documented(FitKeywords)
    def partial_fit(self, data: Data, **options: Unpack[FitKeywords]) -> Self:
        """Add rows: a batch of any size, or any other data. The caller may reuse its buffer.

        Products are float64. A batch, or an iterable of them, is taken whole or not at all, even
        if the call is interrupted. Calls from several threads take turns.

        Parameters
        ----------
        data : anything that `streampca.fit` takes
            n samples of the d fitted features, which are matched by label where both have
            labels.
        {options}

        Returns
        -------
        StreamingPCA
            This model.

        Notes
        -----
        Up to 4096 features, if memory allows, the model holds a d × d matrix and is exact
        whatever the batches. Wider streams keep `sketch_size` directions, within
        `info_.variance_error_bound`.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> X = np.random.default_rng(0).normal(size=(1000, 20))
        >>> pca = streampca.StreamingPCA(3)
        >>> for batch in np.split(X, 10):
        ...     _ = pca.partial_fit(batch)
        >>> np.allclose(pca.components_, streampca.fit(X, 3).components_)
        True
        """
        if self._feeding._is_owned():  # type: ignore[attr-defined]
            raise OptionError(
                "partial_fit was called from within the same model's partial_fit; "
                "yield that batch from the iterable instead"
            )
        with self._feeding:
            reading, run = split_call(options, FitKeywords)
            fitted, space = self._fitted, self._space
            expected = fitted.features.labels if fitted else None
            opened = open_data(data, Request(reading, expected), "the batch")
            draft = streams.with_rows(fitted, opened, self._options, reading, run, space)
            with self._reading:
                self._fitted = draft
        return self

    def _scan_for(self, model: Model, features: Features, source: Source) -> RowScan:
        steps = features.steps(source, self._options.preprocess, model.used_numbers)
        steps.fill = model.mean[model.used] if self._options.missing == "mean" else None
        steps.bounds = None if model.bounds is None else model.bounds[:, model.used]
        return RowScan(source, steps)

    def _projection(self, model: Model, features: Features) -> RowFunction:
        scores = projection_of(model, self._options.missing)
        scan_for = partial(self._scan_for, model, features)
        return RowFunction(scores, scores.width, scan_for, "scores", scores.basis.size, model=model)

    @documented(PassKeywords)
    def transform(
        self,
        data: Data,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        labeled: bool = False,
        **options: Unpack[PassKeywords],
    ) -> Data:
        """Project samples onto the components, in one pass.

        Parameters
        ----------
        data : anything that `streampca.fit` takes
            n samples of the d fitted features, which are matched by label where both have
            labels.
        out : path, optional
            A .zarr, .h5 or .npy file to stream the result to, so that it need not fit in
            memory.
        overwrite : bool, default False
            Replace an existing `out`. An input is never replaced.
        labeled : bool, default False
            Return an xarray DataArray with the input's sample axes and coordinates.
        {options}

        Returns
        -------
        ndarray, Dask array or Path
            The (n, k) scores. A Dask input gives a lazy Dask array, and `out` gives its path.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> X = np.random.default_rng(0).normal(size=(1000, 20))
        >>> streampca.fit(X, 3).transform(X[:5]).shape
        (5, 3)
        """
        rows = self._projection(*self._snapshot())
        if not labeled:
            return apply(rows, data, self._seen.features.labels, out, overwrite, options)
        _refuse_labelled_file(out)
        reading, run = split_call(options, PassKeywords)
        opened = open_data(data, Request(reading, self._seen.features.labels))
        return labelled.scores(map_rows(rows, opened, run, None), opened)

    @documented(FitKeywords)
    def fit_transform(
        self,
        data: Data,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        labeled: bool = False,
        **options: Unpack[FitKeywords],
    ) -> Data:
        """`fit`, then `transform` in one more pass.

        Parameters
        ----------
        data : anything that `streampca.fit` takes, except an iterator
            n samples of d features.
        out : path, optional
            A .zarr, .h5 or .npy file to stream the result to, so that it need not fit in
            memory.
        overwrite : bool, default False
            Replace an existing `out`. An input is never replaced.
        labeled : bool, default False
            Return an xarray DataArray with the input's sample axes and coordinates.
        {options}

        Returns
        -------
        ndarray, Dask array or Path
            The (n, k) scores. A Dask input gives a lazy Dask array, and `out` gives its path.
        """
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
        compare_passes(opened)
        self._fit(opened, reading, run)
        scores = map_rows(self._projection(*self._snapshot()), opened, run, output)
        return labelled.scores(scores, opened) if labeled else scores

    @documented(PassKeywords)
    def inverse_transform(
        self,
        scores: Data,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        **options: Unpack[PassKeywords],
    ) -> Data:
        """The (n, d) data that scores stand for.

        Undoes all but `preprocess` and `clip`. Unused features are NaN.

        Parameters
        ----------
        scores : array, path or anything else that `transform` returns
            n rows of k scores.
        out : path, optional
            A .zarr, .h5 or .npy file to stream the result to, so that it need not fit in
            memory.
        overwrite : bool, default False
            Replace an existing `out`. An input is never replaced.
        {options}

        Returns
        -------
        ndarray, Dask array or Path
            The (n, d) reconstruction, from one pass. A Dask input gives a lazy Dask array, and
            `out` gives its path.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> X = np.random.default_rng(0).normal(size=(1000, 20))
        >>> pca = streampca.fit(X, None)
        >>> np.allclose(pca.inverse_transform(pca.transform(X)), X)
        True
        """
        model = self._model
        function, count = reconstruction_of(model), len(model.components)

        def scan_for(source: Source) -> RowScan:
            return RowScan(source, Steps(columns=labelled.component_columns(source, count)))

        width, size = function.width, function.basis.size
        rows = RowFunction(function, width, scan_for, "data", size, input_name="the scores")
        return apply(rows, scores, labelled.component_labels(count), out, overwrite, options)

    @documented(PassKeywords)
    def reconstruction_error(
        self,
        data: Data,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        **options: Unpack[PassKeywords],
    ) -> Data:
        """Each sample's squared distance from the subspace, in the scaled space and one pass.

        Parameters
        ----------
        data : anything that `streampca.fit` takes
            n samples of the d fitted features, which are matched by label where both have
            labels.
        out : path, optional
            A .zarr, .h5 or .npy file to stream the result to, so that it need not fit in
            memory.
        overwrite : bool, default False
            Replace an existing `out`. An input is never replaced.
        {options}

        Returns
        -------
        ndarray, Dask array or Path
            The (n,) squared distances. A Dask input gives a lazy Dask array, and `out` gives
            its path.
        """
        model, features = self._snapshot()
        function = SquaredDistances(model, self._options.missing)
        scan_for = partial(self._scan_for, model, features)
        rows = RowFunction(function, 1, scan_for, "error", 2 * function.basis.size, flat=True)
        return apply(rows, data, self._seen.features.labels, out, overwrite, options)

    def get_covariance(self) -> np.ndarray:
        """The covariance of the probabilistic PCA model.

        Returns
        -------
        ndarray (d, d)
            In the scaled space, whatever `whiten` is.
        """
        return self._model.covariance()

    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        """The model as an affine map. A model with `clip` has none.

        Returns
        -------
        W : ndarray (d, k)
        b : ndarray (k,)
            The scores are preprocessed X @ W + b.
        """
        return self._model.affine()

    def components_labeled(self) -> Data:
        """The components with the input's feature axes and coordinates.

        Returns
        -------
        xarray.DataArray
            Of shape (k, *feature_shape_); NaN in unused features.
        """
        return labelled.components(self._model, self._seen.features)

    def to_anndata(self, adata: Data, scores: Data = None) -> Data:
        """Fill an AnnData's obsm["X_pca"], varm["PCs"] and uns["pca"].

        Parameters
        ----------
        adata : AnnData or path
            Its cells and genes are matched by name.
        scores : array or path, optional
            The (n, k) scores. By default they are computed from `adata`, in one pass.

        Returns
        -------
        AnnData or None
            For a path, a new AnnData with the file's `obs` and `var` and no `X`.
        """
        is_path = isinstance(adata, str | os.PathLike)
        model, features = self._snapshot()
        if scores is None:
            rows = self._projection(model, features)
            scores = apply(rows, adata, features.labels, None, False, {})
        filled = labelled.anndata_without_values(adata) if is_path else adata
        labelled.fill_anndata(filled, scores, model, features, self._options)
        return filled if is_path else None

    def save(self, path: PathLike, *, state: bool = True, overwrite: bool = False) -> None:
        """Write an HDF5 model file, atomically. `streampca.load` reads it.

        Parameters
        ----------
        path : path
            A local file.
        state : bool, default True
            Keep what `partial_fit` and `merge` need, which is most of the size.
        overwrite : bool, default False
            Replace any file. Only another model file is replaced unasked.
        """
        with self._reading:
            fitted = self._seen
            # A stream that has no results at present may have them later.
            with suppress(NotFittedError, PrecisionError) if state else nullcontext():
                streams.solved(fitted, self._options)
            kept = fitted.state.finished() if state and fitted.state else None
        files.save(path, replace(fitted, state=kept), self._options, overwrite)

    def __repr__(self) -> str:
        with self._reading:
            return display.text(self)

    def _repr_html_(self) -> str:
        with self._reading:
            return display.html(self)


def load(path: PathLike) -> StreamingPCA:
    """Read a model file. No code in it is run.

    Parameters
    ----------
    path : path
        A file that `StreamingPCA.save` wrote, in this or an earlier release.

    Returns
    -------
    StreamingPCA
        It can take more rows if it was saved with its state.
    """
    return StreamingPCA._of(*files.load(path))


def merge(models: Iterable[StreamingPCA], weights: Sequence[float] | None = None) -> StreamingPCA:
    """The model of all the models' rows, without a pass. The inputs are unchanged.

    Parameters
    ----------
    models : iterable of StreamingPCA
        With the same options and features, and with their state.
    weights : sequence of float, optional
        Multiplies each model's sample weights, so a value below 1 forgets.

    Returns
    -------
    StreamingPCA
        Exact for models of the covariance solver, and otherwise within
        `info_.variance_error_bound`.

    Examples
    --------
    >>> import numpy as np, streampca
    >>> X = np.random.default_rng(0).normal(size=(1000, 20))
    >>> streampca.merge([streampca.fit(half, 3) for half in np.split(X, 2)]).n_samples_seen_
    1000
    """
    models = list(models) if isinstance(models, Iterable) else []
    if not models or not all(isinstance(model, StreamingPCA) for model in models):
        raise OptionError(
            "merge needs a list of one or more StreamingPCA models; use streampca.load for files"
        )
    with ExitStack() as stack:
        for model in sorted(models, key=id):  # in one order, so that two merges cannot deadlock
            stack.enter_context(model._reading)
        merged = merging.merge([(model._fitted, model._options) for model in models], weights)
    first = next((model for model in models if model._fitted), models[0])
    return StreamingPCA._of(merged, first._options)
