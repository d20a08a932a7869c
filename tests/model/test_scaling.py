"""Poisson scaling, the latitude's factor, and stand-ins for absent features."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from reference import assert_accurate, planted
from surroundings import store

import streampca
from streampca import DataError, OptionError

RNG = np.random.default_rng(0)
COUNTS = RNG.poisson(RNG.random((900, 3)) @ RNG.gamma(0.5, 4, (3, 50))).astype(np.uint16)
COUNTS[7] = COUNTS[:, 11] = 0
SOLVERS = ["covariance", "incremental", "krylov", "gram"]


def hyperspy_scaled(counts):
    roots = np.sqrt(np.outer(counts.sum(axis=1), counts.sum(axis=0)))
    return counts / np.where(roots > 0, roots, 1)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_poisson_scaling(tmp_path, both_routes, solver, center, sparse):
    data = scipy.sparse.csr_array(COUNTS) if sparse else store(tmp_path / "x.zarr", COUNTS, 64)
    pca = streampca.fit(data, 3, scale="poisson", center=center, solver=solver)
    matrix = hyperspy_scaled(COUNTS)
    assert_accurate(pca, matrix, center=center)
    expected = (matrix - center * matrix.mean(axis=0)) @ pca.components_.T
    np.testing.assert_allclose(pca.transform(data), expected, atol=1e-9)


def test_poisson_scaling_of_chosen_features_weights_batches_and_merges(tmp_path):
    options, weights = {"scale": "poisson", "features": slice(5, 40)}, 1 + np.arange(900) % 3
    expected = hyperspy_scaled(np.repeat(COUNTS, weights, 0)[:, 5:40])
    first = streampca.fit(COUNTS[:300], 3, sample_weight=weights[:300], **options)
    first.save(tmp_path / "m.h5")
    rest = streampca.fit(
        iter(np.split(COUNTS[300:], 60)), 3, sample_weight=weights[300:], **options
    )
    assert_accurate(streampca.merge([streampca.load(tmp_path / "m.h5"), rest]), expected)


def test_poisson_scores_go_back_to_counts():
    pca = streampca.fit(COUNTS, 3, scale="poisson", center=False)
    left, singular, right = np.linalg.svd(hyperspy_scaled(COUNTS), full_matrices=False)
    roots = np.sqrt(np.outer(COUNTS.sum(axis=1), COUNTS.sum(axis=0)))
    expected = (left[:, :3] * singular[:3]) @ right[:3] * roots
    np.testing.assert_allclose(pca.inverse_transform(pca.transform(COUNTS)), expected, atol=1e-8)


def test_what_poisson_scaling_refuses():
    with pytest.raises(DataError, match="row 0, feature .* not negative"):
        streampca.fit(COUNTS - 1.0, scale="poisson")
    with pytest.raises(OptionError, match="missing='mean'"):
        streampca.fit(COUNTS, scale="poisson", missing="mean")


@pytest.mark.parametrize("grid", ["regular", "curvilinear", "radians"])
def test_coslat_comes_from_the_coordinate(grid):
    values, lat = planted(100, 30).reshape(100, 5, 6), np.linspace(90, -90, 5, dtype=np.float32)
    angles = np.broadcast_to(lat[:, None], (5, 6)) * (
        np.linspace(1, 0.5, 6) if grid == "curvilinear" else 1
    )
    coords = {
        "regular": {"y": ("y", lat, {"units": "degrees_north"})},
        "curvilinear": {"nav_lat": (("x", "y"), angles.T), "y": np.arange(5)},
        "radians": {"lat": ("y", np.deg2rad(lat.astype(float)), {"units": "radians"})},
    }[grid]
    pca = streampca.fit(
        xr.DataArray(values, coords, ("time", "y", "x")), 3, feature_factor="coslat"
    )
    factor = np.sqrt(np.cos(np.deg2rad(angles.astype(float)))).ravel()
    assert_accurate(pca, values.reshape(100, 30), factor=factor)
    with pytest.raises(OptionError, match="needs one latitude"):
        streampca.fit(values.reshape(100, 30), feature_factor="coslat")


@pytest.mark.parametrize("preprocess", [(), [{"normalize_total": 100}, "log1p"], np.sqrt])
@pytest.mark.parametrize("sparse", [False, True])
def test_absent_features(preprocess, sparse):
    import anndata

    frame = pd.DataFrame(COUNTS.astype(float), columns=[f"g{at}" for at in range(50)])
    pca = streampca.fit(frame, 3, preprocess=preprocess, scale=True, features=slice(1, None))
    query, zeroed = frame.drop(columns=["g3", "g20"]).iloc[:, ::-1], frame.assign(g3=0.0, g20=0.0)
    if sparse:
        query = anndata.AnnData(
            scipy.sparse.csr_matrix(query.values), var=pd.DataFrame(index=query.columns)
        )
    with pytest.raises(DataError, match="lacks 2 .* 'g3', 'g20'.*absent="):
        pca.transform(query)
    zeros = pca.transform(zeroed)
    np.testing.assert_allclose(pca.transform(query, absent="zero"), zeros, atol=1e-10)
    means = (pca.mean_ / pca.scale_)[[3, 20]] @ pca.components_[:, [3, 20]].T
    np.testing.assert_allclose(pca.transform(query, absent="mean"), zeros + means, atol=1e-10)
    with pytest.raises(DataError, match="lacks 49"):
        pca.transform(frame.add_prefix("other "), absent="zero")
