"""A scikit-learn estimator that stands in for `sklearn.decomposition.IncrementalPCA`."""

import copy
import os
import threading
from collections.abc import Iterator
from numbers import Integral
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np

from . import api
from .errors import DataError, OptionError, needing
from .estimator import StreamingPCA
from .model.results import Info
from .options import Data
from .solvers.planning import CONTINUABLE_WIDTH

with needing("--upgrade scikit-learn", "streampca.sklearn needs scikit-learn 1.6 or later"):
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils import Tags
    from sklearn.utils.validation import check_array, check_is_fitted, validate_data

__all__ = ["IncrementalPCA"]

Array = np.ndarray

# A lock for each estimator's first batch. It cannot hold one itself, since it must pickle.
_BEGINNING: WeakKeyDictionary[object, threading.Lock] = WeakKeyDictionary()
_STORING_PACKAGES = {"anndata", "dask", "h5py", "streampca", "xarray", "zarr"}


def _is_stored(data: Data) -> bool:
    """Whether data may exceed memory, so that scikit-learn's checks must not convert it."""
    if isinstance(data, list | tuple):
        return bool(data) and _is_stored(data[0])
    packages = {kind.__module__.partition(".")[0] for kind in type(data).__mro__}
    return isinstance(data, str | os.PathLike | Iterator) or bool(packages & _STORING_PACKAGES)


def _fitted(name: str) -> Any:
    return property(lambda self: getattr(self._model, name), doc=f"See `StreamingPCA.{name}`.")


def _spectrum(pca: StreamingPCA) -> tuple[Array, float, int, bool]:
    """Variances along the components and across them, how many lie across, and if any is zero."""
    noise, across = pca.noise_variance_, int(pca.feature_mask_.sum()) - pca.n_components_
    along = np.maximum(pca.explained_variance_, noise)
    return along, noise, across, not (noise if across else along[-1]) > 0


class IncrementalPCA(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """PCA in batches, with the arguments and attributes of scikit-learn's class.

    X may also be a path, a Zarr, HDF5 or Dask array, or the result of `streampca.open`; those
    are read a block at a time. Up to 4096 features the answer is exact whatever the batches.
    Wider data is truncated, within `info_.variance_error_bound`.

    Parameters
    ----------
    n_components : int or None
        None for as many as the first batch has rows or features, whichever is fewer.
    whiten : bool
        Whether scores have unit variance.
    copy : bool
        Has no effect: X is never changed.
    batch_size : int or None
        The rows of `fit`'s first batch, 5 for each feature by default. It only limits
        `n_components=None`; the blocks that are read have the size that is fastest.

    Examples
    --------
    >>> import numpy as np
    >>> from streampca.sklearn import IncrementalPCA
    >>> IncrementalPCA(2).fit_transform(np.random.default_rng(0).random((50, 4))).shape
    (50, 2)
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        whiten: bool = False,
        copy: bool = True,
        batch_size: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.whiten = whiten
        self.copy = copy
        self.batch_size = batch_size

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return "_pca" in vars(self)

    _pca: StreamingPCA
    batch_size_: int

    @property
    def _model(self) -> StreamingPCA:
        check_is_fitted(self)
        return self._pca

    components_: Array = _fitted("components_")
    explained_variance_: Array = _fitted("explained_variance_")
    explained_variance_ratio_: Array = _fitted("explained_variance_ratio_")
    singular_values_: Array = _fitted("singular_values_")
    noise_variance_: float = _fitted("noise_variance_")
    mean_: Array = _fitted("mean_")
    n_samples_seen_: int = _fitted("n_samples_seen_")
    n_components_: int = _fitted("n_components")  # the option, which needs no solve
    info_: Info = _fitted("info_")
    _n_features_out: int = n_components_

    @property
    def var_(self) -> Array:
        """Each feature's variance with ddof=0, unlike `explained_variance_`."""
        now = self._model._frozen()
        return now.var_ * (1 - 1 / now.n_samples_seen_)

    def _is_plain_batch(self, X: Data) -> bool:
        """Whether `validate_data`, which costs more than a small batch does, has nothing to do."""
        return (
            type(X) is np.ndarray
            and X.dtype.kind in "iuf"
            and X.shape[1:] == (self.n_features_in_,)
            and not hasattr(self, "feature_names_in_")
            and 0 < X.size < 2**20
            and bool(np.isfinite(X).all())
        )

    def _checked(self, X: Data, reset: bool, least_rows: int = 1) -> Data:
        if not reset and self._is_plain_batch(X):
            return X
        if not _is_stored(X):
            return validate_data(
                self, X, reset=reset, accept_sparse=("csr", "csc"), ensure_min_samples=least_rows
            )
        # As everywhere in scikit-learn, the rows of a matrix are its samples, whatever their name.
        source = api.open(X, sample_axes=0 if getattr(X, "ndim", 0) == 2 else None)
        names = source.feature_names
        if reset:
            self.n_features_in_ = source.shape[1]
            self.__dict__.pop("feature_names_in_", None)
            if names is not None:
                self.feature_names_in_ = names
        elif names is not None and list(names) != list(getattr(self, "feature_names_in_", names)):
            raise DataError("X has other feature names than the fitted data, or another order")
        return source

    def _new_model(self, first_rows: int | None) -> StreamingPCA:
        for name in ("n_components", "batch_size"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, Integral) and int(value) >= 1):
                raise OptionError(f"{name}={value!r} is not valid; give a positive count or None")
        width = self.n_features_in_
        count = self.n_components or min(first_rows or width, width)
        return StreamingPCA(count, whiten=self.whiten)

    def fit(self, X: Data, y: object = None) -> Self:
        """Fit afresh. `partial_fit` can continue the result.

        Parameters
        ----------
        X : array, sparse matrix, path or stored array
            n samples of d features.
        y : None
            Ignored.

        Returns
        -------
        IncrementalPCA
            This estimator.
        """
        draft = copy.copy(self)  # so that a fit that fails leaves the model as it was
        X = draft._checked(X, reset=True, least_rows=2)
        rows, width = X.shape
        batch_rows = self.batch_size if isinstance(self.batch_size, Integral) else 5 * width
        pca = draft._new_model(min(filter(None, (rows, batch_rows))))
        # Float32 products, and the exact solvers for wide data, could refuse to be continued.
        if width <= CONTINUABLE_WIDTH:
            pca.fit(X, precision="float64", progress=False)
        else:
            pca.fit(iter([X]), progress=False)
        draft._pca, draft.batch_size_ = pca, batch_rows
        self.__dict__ = dict(vars(draft))
        return self

    def partial_fit(self, X: Data, y: object = None, check_input: bool = True) -> Self:
        """Add a batch of any size. Results are computed when they are next read.

        Parameters
        ----------
        X : array, sparse matrix, path or stored array
            n samples of d features.
        y : None
            Ignored.
        check_input : bool
            Has no effect: the checks are cheap, and always made.

        Returns
        -------
        IncrementalPCA
            This estimator.
        """
        if not self.__sklearn_is_fitted__():
            with _BEGINNING.setdefault(self, threading.Lock()):
                if not self.__sklearn_is_fitted__():
                    X = self._checked(X, reset=True)
                    self._pca = self._new_model(X.shape[0]).partial_fit(X)
                    return self
        options = self._pca._options
        if self.n_components not in (None, options.n_components) or self.whiten != options.whiten:
            raise OptionError(
                f"the stream began with n_components={options.n_components} and "
                f"whiten={options.whiten}; set them back, or call fit to begin again"
            )
        self._pca.partial_fit(self._checked(X, reset=False))
        return self

    def transform(self, X: Data) -> Data:
        """Project samples onto the components, in one pass.

        Parameters
        ----------
        X : array, sparse matrix, path or stored array
            n samples of d features.

        Returns
        -------
        array (n, k)
            The scores.
        """
        return self._model.transform(self._checked(X, reset=False), progress=False)

    def inverse_transform(self, X: Data) -> Data:
        """The data that scores stand for.

        Parameters
        ----------
        X : array, path or stored array
            n rows of k scores.

        Returns
        -------
        array (n, d)
            The reconstruction.
        """
        scores = X if _is_stored(X) else check_array(X)
        return self._model.inverse_transform(scores, progress=False)

    def get_covariance(self) -> Array:
        """The probabilistic PCA model's covariance.

        Returns
        -------
        ndarray (d, d)
        """
        return self._model.get_covariance()

    def get_precision(self) -> Array:
        """The inverse of `get_covariance()`.

        Returns
        -------
        ndarray (d, d)
        """
        pca = self._model._frozen()
        along, noise, across, singular = _spectrum(pca)
        if singular:
            raise DataError("the model's covariance is singular; fit fewer components")
        elsewhere = 1 / noise if across else 0.0
        matrix = (pca.components_.T * (1 / along - elsewhere)) @ pca.components_
        matrix.flat[:: len(matrix) + 1] += elsewhere * pca.feature_mask_
        return matrix

    def score_samples(self, X: Data) -> Data:
        """Each sample's log-likelihood under the probabilistic PCA model.

        Parameters
        ----------
        X : array, sparse matrix, path or stored array
            n samples of d features.

        Returns
        -------
        array (n,)
            -inf if the model is singular.
        """
        pca, X = self._model._frozen(), self._checked(X, reset=False)
        squares = pca.transform(X, progress=False).astype(np.float64) ** 2
        along, noise, across, singular = _spectrum(pca)
        if singular:
            return np.where(np.isnan(squares[:, 0]), np.nan, -np.inf)
        units = pca.explained_variance_ if pca.options.whiten else 1
        total = squares @ (units / along) + np.log(2 * np.pi * along).sum()
        if across:
            distances = pca.reconstruction_error(X, progress=False).astype(np.float64)
            total = total + distances / noise + across * np.log(2 * np.pi * noise)
        return -total / 2

    def score(self, X: Data, y: object = None) -> float:
        """The mean log-likelihood of the samples.

        Parameters
        ----------
        X : array, sparse matrix, path or stored array
            n samples of d features.
        y : None
            Ignored.

        Returns
        -------
        float
        """
        return float(np.nanmean(self.score_samples(X)))
