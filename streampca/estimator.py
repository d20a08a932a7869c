"""`StreamingPCA`, the class that users hold."""

import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from numbers import Real
from typing import Self, Unpack

import numpy as np

from .errors import NotFittedError, OptionError, PrecisionError, UnsupportedDataError
from .kernels.workspace import Workspace
from .model import files, merging, second_thoughts, streams
from .model.attributes import Attributes, unshared
from .model.fitting import Fitted, fit_source
from .model.projections import (
    Projection,
    RoundTrip,
    SquaredDistances,
    projection_of,
    reconstruction_of,
)
from .model.scans import Scans
from .options import (
    Components,
    Data,
    FitKeywords,
    MapKeywords,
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
from .outputs import descriptions, display, labelled, reconstruction
from .outputs.mapping import Output, RowFunction, apply, map_rows
from .passes.runner import compare_passes
from .solvers.planning import check_solver
from .sources.batches import Batches
from .sources.building import Request
from .sources.designs import side_names, with_design, with_options
from .sources.opening import open_data
from .sources.scans import RowScan
from .sources.source import Source
from .sources.steps import Steps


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

    def _snapshot(self) -> Fitted:
        """The results at this moment, whatever other threads add afterwards."""
        with self._reading:
            return Fitted(self._seen.features, 0.0, self._model, design=self._seen.design)

    def _frozen(self) -> Self:
        return self._of(self._snapshot(), self._options)

    def _opened(
        self,
        data: Data,
        options: Mapping[str, object],
        fitted: Fitted | None,
        allowed: type,
        name: str = "the array",
    ) -> tuple[Source | Batches, ReadOptions, RunOptions]:
        """A call's data and options, with the groups and covariates that the model has."""
        reading, run = split_call(options, allowed)
        if not fitted:
            run = with_options(run, self._options)
        elif options or fitted.design:
            run = with_design(run, fitted.design)
        expected, sides = fitted.features.labels if fitted else None, side_names(run)
        return open_data(data, Request(reading, expected, sides=sides), name), reading, run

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
        return self._fit(*self._opened(data, options, None, FitKeywords))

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
            fitted, space = self._fitted, self._space
            opened, reading, run = self._opened(data, options, fitted, FitKeywords, "the batch")
            draft = streams.with_rows(fitted, opened, self._options, reading, run, space)
            with self._reading:
                self._fitted = draft
        return self

    def _rows(
        self,
        kind: str,
        fitted: Fitted,
        data: Source | Batches,
        reading: ReadOptions,
        run: RunOptions,
    ) -> RowFunction:
        """One of the functions of the model's rows: "scores", "error" or "data"."""
        model, options = streams.solved(fitted, self._options), self._options
        scans = Scans(fitted, options, data, reading, run)
        function: Projection | SquaredDistances | RoundTrip
        if kind == "scores":
            function = projection_of(model, options.missing)
        elif kind == "error":
            function = SquaredDistances(model, options.missing)
        else:
            function = RoundTrip(model, options)
        size, flat = model.components.size * (1 if kind == "scores" else 2), kind == "error"
        rows = RowFunction(
            function, function.width, scans, kind, size, flat, model=model, finish=scans.finish
        )
        if kind == "scores":
            rows.description = descriptions.scores(rows.width, fitted.features.labels, options)
        if kind == "data":
            return reconstruction.like_input(rows, data, fitted.features, options)
        return rows

    def _mapping(
        self, kind: str, data: Data, options: Mapping[str, object]
    ) -> tuple[RowFunction, Source | Batches, RunOptions]:
        fitted = self._snapshot()
        opened, reading, run = self._opened(data, options, fitted, MapKeywords)
        return self._rows(kind, fitted, opened, reading, run), opened, run

    @documented(MapKeywords)
    def transform(
        self,
        data: Data,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        labeled: bool = False,
        **options: Unpack[MapKeywords],
    ) -> Data:
        """Project samples onto the components, in one pass.

        Parameters
        ----------
        data : anything that `streampca.fit` takes
            n samples of the d fitted features, which are matched by label where both have
            labels.
        out : path, optional
            A .zarr, .h5, .npy, .nc, .parquet or .csv file to stream the result to, so that it need
            not fit in memory.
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
        rows, opened, run = self._mapping("scores", data, options)
        return map_rows(rows, opened, run, Output.of(out, overwrite, opened, labeled), labeled)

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
            A .zarr, .h5, .npy, .nc, .parquet or .csv file to stream the result to, so that it need
            not fit in memory.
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
        opened, reading, run = self._opened(data, options, None, FitKeywords)
        if isinstance(opened, Batches):
            raise UnsupportedDataError(
                "fit_transform reads the data twice, and an iterator can be read only once; "
                "call fit, then transform"
            )
        output = Output.of(out, overwrite, opened, labeled)
        compare_passes(opened)
        self._fit(opened, reading, run)
        rows = self._rows("scores", self._snapshot(), opened, reading, run)
        return map_rows(rows, opened, run, output, labeled)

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

        Undoes all but `preprocess`, `clip`, `groups` and `covariates`; `reconstruct` puts the last
        two back. Unused features are NaN.

        Parameters
        ----------
        scores : array, path or anything else that `transform` returns
            n rows of k scores.
        out : path, optional
            A .zarr, .h5, .npy, .nc, .parquet or .csv file to stream the result to, so that it need
            not fit in memory.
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
        function, count = (
            reconstruction_of(model, self._options.scale == "poisson"),
            len(model.components),
        )

        def scan_for(source: Source) -> RowScan:
            return RowScan(source, Steps(columns=labelled.component_columns(source, count)))

        width, size = function.width, function.basis.size
        rows = RowFunction(function, width, scan_for, "data", size, input_name="the scores")
        labels = self._seen.features.labels
        rows.description = descriptions.data(count, labels, self._options, as_input=False)
        return apply(rows, scores, labelled.component_labels(count), out, overwrite, options)

    @documented(MapKeywords)
    def reconstruct(
        self,
        data: Data,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        labeled: bool = False,
        **options: Unpack[MapKeywords],
    ) -> Data:
        """The data as the components give it back, in one pass.

        The result has the input's shape, order of axes and features, and units after
        `preprocess`. Gaps that missing="mean" allows are filled. Unused features are NaN.
        What `groups` and `covariates` removed is put back.

        Parameters
        ----------
        data : anything that `streampca.fit` takes
            n samples of the d fitted features, which are matched by label where both have
            labels.
        out : path, optional
            A .zarr, .h5, .npy, .nc, .parquet or .csv file to stream the result to, so that it need
            not fit in memory.
        overwrite : bool, default False
            Replace an existing `out`. An input is never replaced.
        labeled : bool, default False
            Return an xarray DataArray, whatever the input is.
        {options}

        Returns
        -------
        ndarray, DataArray, DataFrame, Dask array or Path
            A DataArray or a data frame for one, a lazy Dask array for Dask's collections, the
            path for `out`, and otherwise a NumPy array.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> images = np.random.default_rng(0).normal(size=(100, 8, 6))
        >>> streampca.fit(images, 3, sample_axes=0).reconstruct(images).shape
        (100, 8, 6)
        """
        rows, opened, run = self._mapping("data", data, options)
        if out is not None or labeled:
            return map_rows(rows, opened, run, Output.of(out, overwrite, opened, labeled), labeled)
        selected, same_units = options.get("sel") is not None, not self._options.preprocess
        return reconstruction.in_memory(rows, data, opened, run, selected, same_units)

    @documented(MapKeywords)
    def reconstruction_error(
        self,
        data: Data,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        **options: Unpack[MapKeywords],
    ) -> Data:
        """Each sample's squared distance from the subspace, in the scaled space and one pass.

        Parameters
        ----------
        data : anything that `streampca.fit` takes
            n samples of the d fitted features, which are matched by label where both have
            labels.
        out : path, optional
            A .zarr, .h5, .npy, .nc, .parquet or .csv file to stream the result to, so that it need
            not fit in memory.
        overwrite : bool, default False
            Replace an existing `out`. An input is never replaced.
        {options}

        Returns
        -------
        ndarray, Dask array or Path
            The (n,) squared distances. A Dask input gives a lazy Dask array, and `out` gives
            its path.
        """
        rows, opened, run = self._mapping("error", data, options)
        return map_rows(rows, opened, run, Output.of(out, overwrite, opened))

    def with_options(self, **changes: Data) -> Self:
        """A new model with other options, from what this one holds. Nothing is read.

        Parameters
        ----------
        changes : keywords
            Any model can take a smaller `n_components`, and `whiten`. One with its state can
            take more components, and if that state is exact, `scale`, `ddof` and
            `feature_factor`. Anything else is an error that asks for a new fit.

        Returns
        -------
        StreamingPCA
            This model is unchanged.

        Examples
        --------
        >>> import numpy as np, streampca
        >>> X = np.random.default_rng(0).normal(size=(1000, 20))
        >>> streampca.fit(X, 3).with_options(n_components=5, scale=True).components_.shape
        (5, 20)
        """
        check_keywords(changes, ModelKeywords, "n_components")
        fitted, options = second_thoughts.with_options(self._finished(), self._options, changes)
        return self._of(fitted, unshared(options))

    def _finished(self) -> Fitted:
        """A copy that shares no state with this model."""
        with self._reading:
            fitted = self._seen
            return replace(fitted, state=fitted.state and fitted.state.finished())

    def estimate_rank(self) -> int:
        """How many components stand above the noise, by Gavish and Donoho's threshold (2014).

        It assumes noise of one size in all features of the scaled space. A model with an exact
        state takes that size from the median singular value, whatever `n_components` is. Any
        other takes it from what its components leave, and needs some that lie in the noise.

        Returns
        -------
        int

        Examples
        --------
        >>> import numpy as np, streampca
        >>> rng = np.random.default_rng(0)
        >>> X = rng.normal(size=(1000, 4)) @ rng.normal(size=(4, 60)) + rng.normal(size=(1000, 60))
        >>> streampca.fit(X, 2).estimate_rank()
        4
        """
        return second_thoughts.estimate_rank(self._finished(), self._options)

    def sampling_error(self, n_effective: float | None = None) -> np.ndarray:
        """Each variance's sampling error, λ √(2 / n), after North and others (1982).

        Components whose variances lie within these errors of each other are mixed at random.

        Parameters
        ----------
        n_effective : float, optional
            The number of independent samples, which autocorrelation makes smaller than the
            default, `n_samples_seen_`.

        Returns
        -------
        ndarray (k,)
        """
        model = self._model
        if n_effective is not None and not (isinstance(n_effective, Real) and n_effective > 0):
            raise OptionError(f"n_effective={n_effective!r} is not valid; give a positive number")
        return model.explained_variance * np.sqrt(2 / (n_effective or model.n_samples_seen))

    def get_covariance(self) -> np.ndarray:
        """The covariance of the probabilistic PCA model.

        Returns
        -------
        ndarray (d, d)
            In the scaled space, whatever `whiten` is.
        """
        return self._model.covariance()

    def affine(self) -> tuple[np.ndarray, np.ndarray]:
        """The model as an affine map, unless it clips, removes effects or scales counts.

        Returns
        -------
        W : ndarray (d, k)
        b : ndarray (k,)
            The scores are preprocessed X @ W + b.
        """
        if self._options.clip or self._options.scale == "poisson" or self._seen.design:
            raise OptionError(
                'a model with clip, groups, covariates or scale="poisson" is not an affine map; '
                "use transform"
            )
        return self._model.affine()

    def components_labeled(self, scaling: str | None = None) -> Data:
        """The components with the input's feature axes and coordinates.

        Parameters
        ----------
        scaling : {"covariance", "correlation"}, optional
            Give each feature's covariance, in the data's units, or its correlation with each
            score of unit variance. They come from the model, without a pass, so a feature is
            NaN if its `feature_factor` is zero, or too small for the solver to resolve it. Not
            with `clip` or scale="poisson".

        Returns
        -------
        xarray.DataArray
            Of shape (k, *feature_shape_); NaN in unused features.
        """
        now = self._frozen()
        return labelled.components(now._model, now._seen.features, self._options, scaling)

    @documented(MapKeywords)
    def to_anndata(self, adata: Data, scores: Data = None, **options: Unpack[MapKeywords]) -> Data:
        """Fill an AnnData's obsm["X_pca"], varm["PCs"] and uns["pca"].

        Parameters
        ----------
        adata : AnnData, or a path, glob or list of them
            Its cells and genes are matched by name.
        scores : array or path, optional
            The (n, k) scores. By default they are computed from `adata`, in one pass.
        {options}

        Returns
        -------
        AnnData or None
            For a path, a new AnnData with the file's `obs` and `var` and no `X`.
        """
        is_path = isinstance(adata, str | os.PathLike | list | tuple | Source)
        now = self._frozen()
        model, features = now._model, now._seen.features
        if is_path or scores is None:
            rows, opened, run = now._mapping("scores", adata, options)
            scores = map_rows(rows, opened, run, None) if scores is None else scores
        filled = labelled.anndata_without_values(adata, opened) if is_path else adata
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
