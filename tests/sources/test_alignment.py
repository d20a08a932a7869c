"""Two things that both have labels are matched by them, and never by position."""

import os
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from meaning import agrees, cells, data, field
from numpy.testing import assert_allclose

import streampca
from streampca import StreamPCAError


def test_weights_in_a_series_follow_its_index():
    frame = pd.DataFrame(data(30, 4), index=[f"s{i}" for i in range(30)])
    weights = pd.Series(np.arange(1, 31), frame.index)
    model = streampca.fit(frame, 2, sample_weight=weights[::-1])
    agrees(model, np.repeat(frame.values, weights, axis=0))


def test_mask_in_a_data_array_follows_its_axes():
    cube = xr.DataArray(data(36, 4).reshape(6, 6, 4), dims=("y", "x", "energy"))
    mask = cube.isel(energy=0) > 0
    model = streampca.fit(cube, 2, sample_axes=("y", "x"), samples=mask.transpose("x", "y"))
    agrees(model, cube.values[mask.values])


@pytest.mark.parametrize("library", ["polars", "pyarrow"])
def test_frames_name_their_columns(library):
    module = pytest.importorskip(library)
    frame = getattr(module, "DataFrame", None) or module.table
    columns = dict(zip("abc", data(50, 3).T, strict=True))
    model = streampca.fit(frame(columns), 2)
    reverse = dict(reversed(columns.items()))
    assert_allclose(model.transform(frame(reverse)), model.transform(frame(columns)))


def test_callable_step_sees_the_models_column_order():
    frame = pd.DataFrame(data(50, 3), columns=list("abc"))
    model = streampca.fit(frame, 2, preprocess=lambda block: block * [1, 10, 100])
    assert_allclose(model.transform(frame[list("cba")]), model.transform(frame))


def test_scores_follow_their_component_coordinate():
    model = streampca.fit(field(), 3)
    scores = model.transform(field(), labeled=True)
    reverse = scores.isel(component=[2, 1, 0])
    assert_allclose(model.inverse_transform(reverse), model.inverse_transform(scores))


def test_named_factor_stays_named_in_a_model_file(tmp_path):
    frame = pd.DataFrame(data(50, 3), columns=list("abc"))
    factor = pd.Series([1.0, 10, 100], list("abc"))
    streampca.fit(frame, 2, feature_factor=factor).save(tmp_path / "m.h5")
    agrees(streampca.load(tmp_path / "m.h5").fit(frame[list("cba")]), (frame * factor).values)


def test_square_batch_keeps_the_orientation_of_the_others():
    X, model = data(26, 6), streampca.StreamingPCA(2)
    model.partial_fit(X[:10].T, sample_axes=1).partial_fit(X[10:20].T)
    agrees(model.partial_fit(X[20:].T), X)


def test_scikit_learn_wrapper_takes_rows_as_samples():
    from streampca.sklearn import IncrementalPCA

    X = field().T
    agrees(IncrementalPCA(2).fit(X), X.values)


def test_files_that_disagree_on_a_named_mask(tmp_path):
    for i in range(2):
        part = cells()
        part.var["highly_variable"] = np.arange(60) % 2 == i
        part.write_h5ad(tmp_path / f"{i}.h5ad")
    with pytest.raises(StreamPCAError, match="highly_variable"):
        streampca.fit(f"{tmp_path}/*.h5ad", 2, features="highly_variable")


INGEST = """
import anndata, scanpy, sys, unittest.mock
sys.modules["pynndescent"] = unittest.mock.Mock()  # whose search the projection does not use
adata = anndata.read_h5ad(sys.argv[1])
scanpy.pp.neighbors(adata, method="gauss")
query = adata.copy()
scanpy.tl.ingest(query, adata, embedding_method="pca")
assert abs(query.obsm["X_pca"] - adata.obsm["X_pca"]).max() < 1e-6
"""


def test_scanpy_can_ingest_with_our_result(tmp_path):
    """In a process without numba, which would take most of a minute to compile for scanpy."""
    adata = cells()
    adata.X = adata.X.toarray()
    adata.var["highly_variable"] = np.arange(60) < 40
    streampca.fit(adata, 5, features="highly_variable").to_anndata(adata)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    command = [sys.executable, "-c", INGEST, tmp_path / "cells.h5ad"]
    subprocess.run(command, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}, check=True)


def test_frame_with_a_text_column_that_is_not_a_feature():
    frame = pd.DataFrame(data(50, 3), columns=list("abc")).assign(name="x")
    agrees(streampca.fit(frame, 2, features=list("abc")), frame[list("abc")].values)


WEIGHTS = np.arange(12) % 4


@pytest.mark.parametrize("calendar", ["standard", "noleap"])
def test_weights_meet_the_times_of_files_that_count_them_differently(tmp_path, calendar):
    whole = field().convert_calendar(calendar)
    whole[:5].to_netcdf(tmp_path / "1.nc", encoding={"time": {"units": "hours since 1900-01-01"}})
    whole[5:].to_netcdf(tmp_path / "2.nc")
    weights = whole["time"].copy(data=WEIGHTS).rename("w")[::-1]
    weights.to_netcdf(tmp_path / "w.cdf")
    for given in (weights, tmp_path / "w.cdf"):
        model = streampca.fit(tmp_path / "*.nc", 2, sample_weight=given)
        agrees(model, np.repeat(whole.values, WEIGHTS, axis=0))
    with pytest.raises(streampca.DataError, match="sample_weight lacks 1 of the samples"):
        streampca.fit(tmp_path / "*.nc", 2, sample_weight=weights[1:])


@pytest.mark.parametrize("stack", [list, iter])
def test_frames_that_each_count_their_rows_from_zero(stack):
    X = data(12, 3)
    frames = [pd.DataFrame(X[:6]), pd.DataFrame(X[6:])]
    model = streampca.fit(stack(frames), 2, sample_weight=pd.Series(WEIGHTS))
    agrees(model, np.repeat(X, WEIGHTS, axis=0))
    with pytest.raises(streampca.DataError, match="labels that repeat"):
        streampca.fit(stack(frames), 2, sample_weight=pd.Series(WEIGHTS)[::-1])


def test_labels_that_repeat_match_only_in_the_same_order():
    frame = pd.DataFrame(data(12, 3), list("aabbccddeeff"))
    weights = pd.Series(WEIGHTS, frame.index)
    agrees(streampca.fit(frame, 2, sample_weight=weights), np.repeat(frame.values, WEIGHTS, axis=0))
    with pytest.raises(streampca.DataError, match="several samples named 'a'"):
        streampca.fit(frame, 2, sample_weight=weights[::-1])


def test_a_weight_for_each_time_serves_every_member():
    runs = xr.concat([field(seed) for seed in range(3)], "member")
    weights = runs["time"].copy(data=WEIGHTS)
    model = streampca.fit(runs, 2, sample_axes=("member", "time"), sample_weight=weights)
    agrees(model, np.repeat(runs.values.reshape(36, 6), np.tile(WEIGHTS, 3), axis=0))


def test_a_multiindex_survives_and_can_be_unstacked(tmp_path):
    rows = pd.MultiIndex.from_product([list("abc"), range(4)], names=["mouse", "trial"])
    columns = pd.MultiIndex.from_product([["nose", "tail"], ["x", "y"]], names=["part", "axis"])
    frame = pd.DataFrame(data(12, 4), rows, columns)
    streampca.fit(frame, 2).save(tmp_path / "m.h5")
    model = streampca.load(tmp_path / "m.h5")
    scores = model.transform(frame.iloc[:, ::-1], labeled=True)
    assert scores.indexes["index"].equals(rows)
    assert_allclose(scores, model.transform(frame.values))
    assert model.components_labeled().unstack().sizes == {"component": 2, "part": 2, "axis": 2}


def test_a_stacked_query_meets_a_model_of_the_grid():
    grid = xr.DataArray(
        data(20, 6).reshape(20, 2, 3), {"y": [5, 1], "x": [0, 1, 2]}, ("time", "y", "x")
    )
    model = streampca.fit(grid, 2)
    assert_allclose(model.transform(grid.stack(place=("x", "y"))), model.transform(grid))


def test_scores_go_to_their_own_cells():
    adata = cells()
    model = streampca.fit(adata, 3)
    turned = adata[::-1].copy()
    model.to_anndata(turned, model.transform(adata, labeled=True)[:, ::-1])
    assert_allclose(turned.obsm["X_pca"], model.transform(turned))


@pytest.mark.parametrize("name", ["cells.h5ad", "cells.zarr"])
def test_to_anndata_of_a_path_is_a_new_object_without_values(tmp_path, name):
    adata = cells()
    adata.obs["donor"] = pd.Categorical(["a", "b"] * 150)
    getattr(adata, f"write_{name[-4:]}")(tmp_path / name)
    model = streampca.fit(tmp_path / name, 3)
    made = model.to_anndata(tmp_path / name)
    assert made.X is None
    pd.testing.assert_frame_equal(made.obs, adata.obs)
    assert_allclose(made.obsm["X_pca"], model.transform(adata))


def test_to_anndata_follows_the_reading_of_one_file_or_several(tmp_path):
    adata = cells()
    adata.obs["kept"] = kept = np.arange(300) % 3 > 0
    for at, half in enumerate((adata[:100], adata[100:])):
        half = half.copy()
        half.raw = half
        half[:, :4].copy().write_h5ad(tmp_path / f"{at}.h5ad")
    model, options = streampca.fit(adata, 3), {"dataset": "raw/X", "samples": "kept"}
    for files, rows in ((tmp_path / "*.h5ad", 300), (tmp_path / "0.h5ad", 100)):
        made, expected = model.to_anndata(files, **options), adata[:rows][kept[:rows]].copy()
        pd.testing.assert_frame_equal(made.obs, expected.obs)
        assert list(made.var_names) == list(adata.var_names)
        assert_allclose(made.obsm["X_pca"], model.transform(expected), atol=1e-5)


def test_colours_go_to_their_own_points():
    frame = pd.DataFrame(data(12, 3), list("abcdefghijkl"))
    scores = streampca.fit(frame, 2).transform(frame, labeled=True)
    figure = streampca.plot.scores(scores, color=frame[0][::-1])
    assert_allclose(figure.axes[0].collections[0].get_array(), frame[0])
