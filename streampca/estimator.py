"""`StreamingPCA`, the class that users hold."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, Self, Unpack

import numpy as np

from . import display, labelled, persistence, streams
from .errors import DataError, NotFittedError, OptionError, UnsupportedDataError
from .execution.progress import Progress
from .fitting import Fitted, fit_source
from .io.opening import Batches, Request, open_data
from .io.source import Source
from .kernels.blocks import Block
from .kernels.workspace import Workspace
from .mapping import Output, RowFunction, map_rows
from .model import Info, Model, Projection, Reconstruction, SquaredDistances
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

Array = np.ndarray

_DEFAULT_RUN = RunOptions()


def _result(name: str, doc: str) -> Any:
    return property(lambda self: getattr(self._model, name), doc=doc)


class StreamingPCA:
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
        self._fitted: Fitted | None = None
        self._space = Workspace()

    @classmethod
    def _of(cls, fitted: Fitted | None, options: ModelOptions) -> Self:
        pca = cls()
        pca.options, pca._fitted = options, fitted
        return pca

    def __getattr__(self, name: str) -> Any:
        if name in ModelOptions.__dataclass_fields__:
            return getattr(self.options, name)
        return object.__getattribute__(self, name)  # for its error, such as a property's own

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ModelOptions.__dataclass_fields__:
            raise OptionError(f"{name} is fixed once a model is made; make a new StreamingPCA")
        object.__setattr__(self, name, value)

    @property
    def _seen(self) -> Fitted:
        if self._fitted is None:
            raise NotFittedError("the model has seen no data yet; call fit or partial_fit first")
        return self._fitted

    @property
    def _model(self) -> Model:
        fitted = self._seen
        if fitted.model is None:
            fitted.model = streams.solve(fitted, self.options, self._space)
        return fitted.model

    components_: Array = _result("components", "(k, d) orthonormal rows; zero in unused features.")
    explained_variance_: Array = _result("explained_variance", "(k,) variances, largest first.")
    explained_variance_ratio_: Array = _result(
        "explained_variance_ratio", "(k,) shares of the total."
    )
    singular_values_: Array = _result("singular_values", "(k,) of the centred, scaled data.")
    noise_variance_: float = _result(
        "noise_variance", "The mean of the variances that were left out."
    )
    mean_: Array = _result(
        "mean", "(d,) after `preprocess`, before scaling; NaN in unused features."
    )
    var_: Array = _result("var", "(d,) with `ddof`, before scaling; NaN in unused features.")
    scale_: Array = _result("scale", "(d,) what each feature is divided by; ones without `scale`.")
    feature_mask_: Array = _result("feature_mask", "(d,) the features that are used.")
    info_: Info = _result("info", "How the model was computed, and how good it is.")

    @property
    def n_components_(self) -> int:
        return len(self._model.components)

    @property
    def n_features_in_(self) -> int:
        return self._seen.features.total

    @property
    def n_samples_seen_(self) -> int:
        """The rows used, whatever their weights."""
        state = self._seen.state
        return state.rows if state else self._model.n_samples_seen

    @property
    def feature_shape_(self) -> tuple[int, ...]:
        return self._seen.features.labels.shape

    @property
    def feature_names_in_(self) -> Array:
        """Exists only if the data named its features."""
        if self._seen.features.names is None:
            raise AttributeError("the data that this model was fitted on did not name its features")
        return self._seen.features.names

    def _open(self, data: Any, reading: ReadOptions, name: str = "the array") -> Source | Batches:
        return open_data(
            data, Request(reading, self._fitted.features.labels if self._fitted else None), name
        )

    def fit(self, data: Any, **options: Unpack[FitKeywords]) -> Self:
        """Fit afresh. If that fails, the model is as it was.

        Data that can be read again gets an exact answer, in the passes and memory that
        `streampca.plan` gives. An iterable of batches is read once, as by `partial_fit`.
        """
        reading, run = split_call(options, FitKeywords)
        self._fit(open_data(data, Request(reading)), reading, run)
        return self

    def _fit(self, data: Source | Batches, reading: ReadOptions, run: RunOptions) -> None:
        if isinstance(data, Batches):
            fresh = self._of(None, self.options)
            fresh._add_batches(data, reading, run)
            fresh._model  # noqa: B018  too few rows is an error of this call
            self._fitted = fresh._fitted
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
        if not options and self._takes_directly(data):
            assert self._fitted is not None
            streams.add_block(
                self._fitted, Block(data, "the batch", range(len(data))), _DEFAULT_RUN, self._space
            )
            return self
        reading, run = split_call(options, FitKeywords)
        opened = self._open(data, reading, "the batch")
        if isinstance(opened, Batches):
            draft = self._of(
                self._fitted and replace(self._fitted, state=self._finished_state()), self.options
            )
            draft._add_batches(opened, reading, run)
            self._fitted = draft._fitted
        else:
            self._add(opened, reading, run)
        return self

    def _takes_directly(self, data: Any) -> bool:
        """Whether a batch is so like the last that opening it, the main cost of a small one, adds nothing."""
        fitted = self._fitted
        return (
            type(data) is np.ndarray
            and fitted is not None
            and fitted.state is not None
            and data.dtype == fitted.plain_dtype
            and data.shape[1:] == (fitted.features.total,)
            and 0 < data.size <= streams.BATCH_VALUES
        )

    def _add(self, source: Source, reading: ReadOptions, run: RunOptions) -> None:
        fitted = self._fitted or streams.begin(source, self.options, run)
        streams.add_source(fitted, source, self.options, reading, run, self._space)
        plain = (
            fitted.features.chosen is None
            and not self.options.preprocess
            and self.options.missing != "mean"
        )
        fitted.plain_dtype = (
            source.dtype if plain and fitted.features.labels.dims != ("dim_0",) else np.dtype("V1")
        )
        self._fitted = fitted

    def _add_batches(self, batches: Batches, reading: ReadOptions, run: RunOptions) -> None:
        if run.checkpoint is not None or run.sample_weight is not None:
            raise OptionError(
                "an iterable takes neither checkpoint nor sample_weight; call partial_fit on each batch "
                "with its weights, and save the model from time to time"
            )
        with Progress(run.progress, None) as progress:
            for source in batches:
                self._add(source, reading, replace(run, progress=False))
                progress.advance(source.shape[0] or 0)

    def _finished_state(self) -> Any:
        return self._seen.state and self._seen.state.finished(self._space)

    def _steps_for(self, source: Source) -> Steps:
        model, mask = self._model, self._model.feature_mask
        columns = self._seen.features.columns_in(
            source, None if mask.all() else np.flatnonzero(mask)
        )
        fill = model.mean[mask] if self.options.missing == "mean" else None
        return Steps(
            self.options.preprocess,
            columns,
            fill,
            None if model.bounds is None else model.bounds[:, mask],
        )

    def _scores(
        self, data: Source | Batches, run: RunOptions, output: Output | None, labeled: bool
    ) -> Any:
        scores = Projection.of(self._model, self.options.missing)
        values = map_rows(
            RowFunction(scores, scores.width, self._steps_for, "scores", scores.basis.size),
            data,
            run,
            output,
        )
        return labelled.scores(values, data) if labeled else values

    @staticmethod
    def _output(
        out: PathLike | None, overwrite: bool, data: Source | Batches, labeled: bool
    ) -> Output | None:
        if labeled and out is not None:
            raise OptionError(
                "labeled=True returns an xarray DataArray, so it cannot go with out=; use its to_zarr"
            )
        return Output.of(out, overwrite, data)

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
        reading, run = split_call(options, PassKeywords)
        opened = self._open(data, reading) if self._model else data
        return self._scores(opened, run, self._output(out, overwrite, opened, labeled), labeled)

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
                "fit_transform reads the data twice, and an iterator allows once; call fit, then transform"
            )
        output = self._output(out, overwrite, opened, labeled)
        self._fit(opened, reading, run)
        return self._scores(opened, run, output, labeled)

    def inverse_transform(
        self,
        scores: Any,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        **options: Unpack[PassKeywords],
    ) -> Any:
        """The (n, d) data that scores stand for. Undoes all but `preprocess` and `clip`; unused features are NaN."""
        reading, run = split_call(options, PassKeywords)
        function, count = Reconstruction(self._model), self.n_components_

        def steps_for(source: Source) -> Steps:
            if source.shape[1] != count:
                raise DataError(
                    f"{source.name} has {source.shape[1]} columns, but the model has {count} components"
                )
            return Steps()

        opened = open_data(scores, Request(reading, labelled.component_labels(count)), "the scores")
        rows = RowFunction(function, function.width, steps_for, "data", function.basis.size)
        return map_rows(rows, opened, run, Output.of(out, overwrite, opened))

    def reconstruction_error(
        self,
        data: Any,
        *,
        out: PathLike | None = None,
        overwrite: bool = False,
        **options: Unpack[PassKeywords],
    ) -> Any:
        """(n,) each sample's squared distance from the components' subspace, in the scaled space."""
        reading, run = split_call(options, PassKeywords)
        function = SquaredDistances(self._model, self.options.missing)
        rows = RowFunction(
            function, 1, self._steps_for, "error", 2 * function.basis.size, flat=True
        )
        opened = self._open(data, reading)
        return map_rows(rows, opened, run, Output.of(out, overwrite, opened))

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
        """Fill obsm["X_pca"], varm["PCs"] and uns["pca"]. Without `scores`, they are computed from `adata`."""
        scores = self.transform(adata) if scores is None else scores
        labelled.fill_anndata(adata, scores, self._model, self._seen.features, self.options)

    def save(self, path: PathLike, *, state: bool = True, overwrite: bool = False) -> None:
        """Write an HDF5 model file, atomically. Only another model file is replaced unasked.

        `state=False` leaves out what `partial_fit` and `merge` need, which is most of the size.
        """
        with suppress(*[NotFittedError] * (state and self._fitted is not None)):
            self._model  # noqa: B018  a stream that is too short for results can still be saved
        kept = replace(self._seen, state=self._finished_state() if state else None)
        persistence.save(path, kept, self.options, overwrite)

    def __repr__(self) -> str:
        return display.text(self)

    def _repr_html_(self) -> str:
        return display.html(self)

    def changed_options(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        given = ((field, getattr(self.options, field.name)) for field in fields(ModelOptions))
        return {f.name: v for f, v in given if type(v) is not type(f.default) or v != f.default}


def load(path: PathLike) -> StreamingPCA:
    """Read a model file. No code in it is run."""
    return StreamingPCA._of(*persistence.load(path))


def merge(models: Sequence[StreamingPCA], weights: Sequence[float] | None = None) -> StreamingPCA:
    """The model of all the models' rows. The inputs are unchanged.

    `weights` multiplies each model's sample weights, so a value below 1 forgets.
    """
    models = list(models)
    if not models or not all(isinstance(model, StreamingPCA) for model in models):
        raise OptionError(
            "merge needs a list of one or more StreamingPCA models; use streampca.load for files"
        )
    pairs = zip(models, streams.checked_weights(weights, len(models)), strict=True)
    begun = [((model._fitted, model.options), weight) for model, weight in pairs if model._fitted]
    if not begun:
        return StreamingPCA._of(None, models[0].options)
    return StreamingPCA._of(streams.merge(*zip(*begun, strict=True)), begun[0][0][1])
