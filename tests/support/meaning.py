"""Small labelled data, for the tests of gaps, labels and units."""

import anndata
import numpy as np
import pandas as pd
import xarray as xr
from numpy.testing import assert_allclose
from scipy import sparse

RECIPE = [{"normalize_total": 1e4}, "log1p"]


def data(n, d, seed=0):
    return np.random.default_rng(seed).standard_normal((n, d)) * np.linspace(3, 1, d)


def agrees(model, X):
    singular = np.linalg.svd(X - X.mean(0), compute_uv=False)[: model.n_components_]
    assert_allclose(model.explained_variance_, singular**2 / (len(X) - 1), rtol=1e-5)


def field(seed=0, start="2000", name="tas", units="K", **scalars):
    coords = {"time": xr.date_range(start, periods=12, freq="MS"), "x": range(6), **scalars}
    return xr.DataArray(data(12, 6, seed), coords, ("time", "x"), name, {"units": units})


def cells(n=300, d=60):
    rng = np.random.default_rng(0)
    counts = sparse.csr_matrix(rng.poisson(rng.random(d) * 3, (n, d)).astype("f8"))
    return anndata.AnnData(counts, var=pd.DataFrame(index=[f"g{i}" for i in range(d)]))
