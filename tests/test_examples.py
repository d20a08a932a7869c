"""Each example runs as a script, and agrees with its field's own tool."""

import runpy
from pathlib import Path

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from anndata.acc import A
from eofs.standard import Eof
from reference import assert_accurate, scaled
from scipy.spatial import KDTree

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def run(name, capsys, printed):
    """The example's functions, once it has run as a script."""
    functions = runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
    assert printed in capsys.readouterr().out
    return functions


def assert_same_scores(found, expected, pca):
    signs = np.sign(np.sum(found * expected, axis=0))
    tolerance = 1e-5 * np.sqrt(pca.explained_variance_[0])
    np.testing.assert_allclose(found, expected * signs, rtol=0, atol=tolerance)


@pytest.mark.filterwarnings("ignore:zero-centering")
def test_single_cell_agrees_with_scanpy(tmp_path, capsys, monkeypatch):
    scanpy = pytest.importorskip("scanpy")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    example = run("single_cell", capsys, "200 of 2000 genes")
    assert len(list(tmp_path.glob("single-cell-*/*.png"))) == 3
    example["write_counts"](tmp_path / "counts.h5ad", cells=2000)
    del example["READING"]["memory"]  # a small file is read through HDF5's own, larger buffers
    pca, result = example["analyse"](tmp_path / "counts.h5ad")
    adata = anndata.read_h5ad(tmp_path / "counts.h5ad")
    adata = adata[adata.obs["passed_qc"]].copy()
    adata.X = adata.X.toarray().astype(np.float64)
    scanpy.pp.normalize_total(adata)
    scanpy.pp.log1p(adata)
    scanpy.pp.highly_variable_genes(adata, n_top_genes=200, batch=A.obs["donor"], subset=True)
    assert list(result.var_names[pca.feature_mask_]) == list(adata.var_names)
    assert list(result.obs_names) == list(adata.obs_names)
    assert scaled(adata.X, scale=True).max() > 10  # so the clip matters
    scanpy.pp.scale(adata, max_value=10)
    scanpy.pp.pca(adata, 10, dtype="float64")
    for key in ("variance", "variance_ratio"):
        np.testing.assert_allclose(result.uns["pca"][key], adata.uns["pca"][key], rtol=1e-5)
    assert_same_scores(result.obsm["X_pca"], adata.obsm["X_pca"], pca)


def test_climate_agrees_with_eofs(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = run("climate", capsys, "degC at longitude 2")
    example["write_decades"](tmp_path, [2000, 2010], 10)
    sst = xr.concat(map(xr.load_dataarray, sorted(tmp_path.glob("sst_*"))), "time")
    pca, series = example["analyse"](tmp_path)
    sst, series = sst.sel(lat=slice(30, -30)), xr.load_dataarray(series)
    days = (sst["time"] - sst["time"][0]).dt.days
    design = np.column_stack([np.eye(12)[sst["time.month"] - 1], days])
    anomalies = sst.values - np.tensordot(design @ np.linalg.pinv(design), sst.values, 1)
    eof = Eof(anomalies, np.sqrt(np.cos(np.deg2rad(sst["lat"].values)))[:, None])
    np.testing.assert_allclose(pca.explained_variance_, eof.eigenvalues(6), rtol=1e-5)
    np.testing.assert_allclose(pca.explained_variance_ratio_, eof.varianceFraction(6), rtol=1e-5)
    assert_same_scores(series.values, eof.pcs(npcs=6), pca)
    maps, expected = pca.components_labeled("covariance"), eof.eofsAsCovariance(6)
    signs = np.sign(np.nansum(maps.values * expected, axis=(1, 2), keepdims=True))
    np.testing.assert_allclose(maps, signs * expected, atol=1e-5)  # land is NaN in both
    np.testing.assert_array_equal(series["time"], sst["time"])


def test_the_spectrum_image_agrees_with_hyperspys_formula(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = run("spectrum_image", capsys, "3 components stand above the noise")
    example["write_scan"]("eds.hspy", 40)
    _, signal = example["denoise"]("eds.hspy", "clean.npy")
    with h5py.File("eds.hspy") as file:
        counts = file["Experiments/EDS/data"][...].reshape(1600, -1).astype(float)
    weights, rank = np.sqrt(np.outer(counts.sum(axis=1), counts.sum(axis=0))), signal.n_components_
    left, values, right = np.linalg.svd(counts / weights, False)
    expected = (left * values)[:, :rank] @ right[:rank] * weights
    np.testing.assert_allclose(np.load("clean.npy"), expected.reshape(40, 40, -1), atol=1e-5)


def test_embeddings_keep_their_ids_and_neighbours(tmp_path, capsys):
    example = run("embeddings", capsys, "nearest to doc-0-7\n")
    shards, reduced = tmp_path / "shards", tmp_path / "reduced"
    example["write_shards"](shards)
    pca, vectors = example["reduce"](shards, reduced), example["vectors_in"](shards)
    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    assert_accurate(pca, unit)
    assert pd.read_parquet(reduced)["id"].equals(pd.read_parquet(shards)["id"])
    scores = scaled(unit) @ np.linalg.svd(scaled(unit), full_matrices=False)[2][:32].T
    assert_same_scores(example["vectors_in"](reduced), scores, pca)
    before, after = (KDTree(x).query(x[:200], 11)[1][:, 1:] for x in (unit, scores))
    kept = np.mean([len(np.intersect1d(a, b)) for a, b in zip(before, after, strict=True)])
    assert example["surviving"](shards, reduced) == pytest.approx(kept, abs=0.02)
