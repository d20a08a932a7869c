"""Whole jobs from the command line, against the same calls in Python or NumPy."""

import json

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import xarray as xr
from click.testing import CliRunner
from reference import assert_accurate, planted, residuals

import streampca
from streampca.cli import commands as cli


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(line):
    result = CliRunner().invoke(cli.main, line.split(), catch_exceptions=False)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout


def test_a_climate_job():
    time, lat = xr.date_range("1990-01-01", periods=240, freq="MS"), np.linspace(60, -60, 5)
    u, v = np.split(planted(240, 80).reshape(240, 2, 2, 5, 4), 2, axis=1)
    dims, coords = ("time", "level", "lat", "lon"), {"time": time, "level": [500, 850], "lat": lat}
    winds = xr.Dataset({"u": (dims, u[:, 0]), "v": (dims, v[:, 0])}, coords)
    winds.to_netcdf("winds.nc")
    box = "--dataset u --dataset v --sel lat=-30:30 --sel level=850 --sel time=1991:2005"
    known = "--groups time.month --covariates time --feature-factor coslat"
    run(f"fit winds.nc -k 3 -o m.h5 {box} {known}")
    chosen = winds.sel(lat=slice(30, -30), level=850, time=slice("1991", "2005"))
    values = np.hstack([chosen[name].values.reshape(180, -1) for name in "uv"])
    left = residuals(values, chosen.time.dt.month, (time - time[0]).days[12:192].values)
    factor, pca = np.tile(np.cos(np.deg2rad(lat[1:4])).repeat(4), 2) ** 0.5, streampca.load("m.h5")
    assert_accurate(pca, left, factor=factor)
    assert "180 × 3" in run(f"transform m.h5 winds.nc -o pcs.nc {box}")
    scores = xr.load_dataarray("pcs.nc")
    np.testing.assert_allclose(scores, left * factor @ pca.components_.T, atol=1e-9)
    np.testing.assert_array_equal(scores.time, chosen.time)
    run("components m.h5 -o maps.nc --scaling correlation")
    first = xr.load_dataarray("maps.nc")[0].values.ravel()
    np.testing.assert_allclose(first, np.corrcoef(scores[:, 0], left.T)[0, 1:], atol=1e-9)


def test_a_single_cell_job():
    rng = np.random.default_rng(0)
    counts = scipy.sparse.csr_matrix(rng.poisson(rng.lognormal(size=200), (300, 200)))
    obs = pd.DataFrame({"batch": pd.Categorical(["a", "b"] * 150)}, [f"c{at}" for at in range(300)])
    anndata.AnnData(counts, obs).write_h5ad("cells.h5ad")
    steps = "--preprocess normalize_total=median --preprocess log1p --groups batch"
    run(f"variable-features cells.h5ad -n 40 -o genes.npy {steps}")
    run(f"fit --scale cells.h5ad -k 4 -o m.h5 --features genes.npy {steps}")
    recipe = {"preprocess": [{"normalize_total": "median"}, "log1p"], "groups": "batch"}
    genes, totals = streampca.variable_features("cells.h5ad", 40, **recipe), counts.sum(axis=1).A
    logged = np.log1p(counts.toarray() / totals * np.median(totals))
    assert_accurate(streampca.load("m.h5"), residuals(logged[:, genes], obs.batch), scale=True)
    run("transform m.h5 cells.h5ad -o scores.csv")
    assert list(pd.read_csv("scores.csv", index_col=0).index) == list(obs.index)


def test_a_denoising_job():
    rng = np.random.default_rng(0)
    clean = rng.random((30, 20, 3)) @ rng.gamma(1, 20, (3, 50))
    np.save("cube.npy", counts := rng.poisson(clean))
    run("fit cube.npy --sample-axes 0,1 --scale poisson --no-center -o m.h5")
    assert json.loads(run("revise m.h5 --estimate-rank -o few.h5 --json"))["n_components"] == 3
    run("reconstruct few.h5 cube.npy -o clean.npy")
    rows = counts.reshape(600, 50)
    roots = np.sqrt(np.outer(rows.sum(axis=1), rows.sum(axis=0)))
    left, singular, right = np.linalg.svd(rows / roots, full_matrices=False)
    expected = (left[:, :3] * singular[:3]) @ right[:3] * roots
    np.testing.assert_allclose(np.load("clean.npy"), expected.reshape(clean.shape), atol=1e-8)


def test_a_table_with_named_columns():
    values, year = planted(90, 4), 2000 + np.arange(90) % 3
    table = pd.DataFrame(values, columns=list("abcd")).assign(year=year, w=1 + year % 2, id=range(90))
    table.to_csv("t.csv", index=False)
    run("fit t.csv --ids id --groups year --sample-weight w -o m.h5")
    rows = np.repeat(range(90), table.w)
    assert_accurate(streampca.load("m.h5"), residuals(values[rows], year[rows]))
    run("transform m.h5 t.csv --ids id -o s.parquet")
    assert list(pd.read_parquet("s.parquet").id) == list(range(90))
