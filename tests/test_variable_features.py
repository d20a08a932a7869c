"""`variable_features` against scanpy's `highly_variable_genes`."""

import sys
from contextlib import closing

import anndata
import anndata.acc
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from reference import SAMPLES
from scipy import sparse

import streampca
from streampca import variable_features

scanpy = pytest.importorskip("scanpy")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

RECIPE = [{"normalize_total": "median"}, "log1p"]
STEPS = {"seurat": RECIPE, "seurat_v3": None}
flavors = pytest.mark.parametrize("flavor", STEPS)
batches = pytest.mark.parametrize("groups", [None, "batch"])


@pytest.fixture(scope="module")
def cells():
    """With genes that are never seen, one that only one batch has, and outliers that get cut."""
    rng = np.random.default_rng(0)
    rates = rng.lognormal(-1.5, 1.3, 500) * rng.lognormal(0, 0.5, (6, 500))
    counts = rng.poisson(rates[rng.integers(6, size=900)] * rng.lognormal(0, 0.4, (900, 1)))
    batch = rng.choice(["b", "a", "c"], 900, p=[0.5, 0.3, 0.2])
    counts[:, :15] = counts[batch != "c", 15] = 0
    counts[rng.integers(900, size=40), np.arange(20, 60)] += rng.integers(5, 80, 40)
    obs = {"batch": batch, "kept": (batch != "a") & (rng.random(900) < 0.9)}
    return anndata.AnnData(sparse.csr_matrix(counts, dtype=np.float32), obs)


def by_scanpy(adata, n, flavor, groups=None, logged=False, target=None):
    adata = adata.copy()
    adata.X = sparse.csr_matrix(adata.X, dtype=float)
    if flavor == "seurat" and not logged:
        scanpy.pp.normalize_total(adata, target_sum=target)
        scanpy.pp.log1p(adata)
    batch = groups and anndata.acc.A.obs[groups]
    scanpy.pp.highly_variable_genes(adata, n_top_genes=n, flavor=flavor, batch=batch)
    chosen = adata.var["highly_variable"].to_numpy()
    return with_ties_by_position(adata, chosen, groups) if flavor == "seurat_v3" else chosen


def with_ties_by_position(adata, chosen, groups):
    """scanpy's rounding errors order the genes that tie, so its scores are ranked again."""
    scores, n = {}, chosen.sum()
    for name, rows in adata.obs.groupby(groups or (lambda _: 0)).indices.items():
        own = adata[rows].copy()
        scanpy.pp.highly_variable_genes(own, n_top_genes=n, flavor="seurat_v3")
        scores[name] = own.var["variances_norm"].to_numpy().round(9)
    ranks = pd.DataFrame(scores).rank(method="first", ascending=False)
    ranks = ranks[ranks <= n]
    keys = pd.DataFrame({"median": ranks.median(axis=1), "votes": -ranks.count(axis=1)})
    settled = keys.index.isin(keys.sort_values(["median", "votes"]).index[:n])
    assert (chosen & ~settled).sum() <= 0.05 * n
    return settled


def assert_same(found, expected):
    assert found.dtype == bool and found.shape == expected.shape
    assert np.flatnonzero(found).tolist() == np.flatnonzero(expected).tolist()


@flavors
@batches
def test_every_storage_gives_scanpys_genes(cells, flavor, groups, both_routes, tmp_path):
    expected = by_scanpy(cells, 100, flavor, groups)
    cells.copy().write_h5ad(tmp_path / "csr.h5ad")
    anndata.AnnData(cells.X.tocsc(), cells.obs.copy()).write_h5ad(tmp_path / "csc.h5ad")
    for at, half in enumerate((cells[:400], cells[400:])):
        half.copy().write_h5ad(tmp_path / f"half{at}.h5ad")
    for data in (cells, tmp_path / "csr.h5ad", tmp_path / "csc.h5ad", tmp_path / "half*.h5ad"):
        assert_same(variable_features(data, 100, flavor, groups, STEPS[flavor]), expected)
    dense, labels = cells.X.toarray().astype(np.uint16), groups and cells.obs[groups].to_numpy()
    for data in (dense, da.from_array(dense, (250, 200))):
        assert_same(variable_features(data, 100, flavor, labels, STEPS[flavor]), expected)


@flavors
@batches
@pytest.mark.parametrize("n", [1, 30, 300])
def test_among_some_of_the_cells(cells, flavor, groups, n):
    found = variable_features(cells, n, flavor, groups, STEPS[flavor], samples="kept")
    assert_same(found, by_scanpy(cells[cells.obs["kept"]], n, flavor, groups))


def test_on_a_cluster(cells, tmp_path):
    cells.copy().write_h5ad(path := tmp_path / "cells.h5ad")
    cluster = LocalCluster(
        n_workers=1, threads_per_worker=2, host="127.0.0.1", dashboard_address=None,
        local_directory=tmp_path,
    )  # fmt: skip
    with cluster, closing(Client(cluster, set_as_default=False)) as client:
        for flavor, steps in STEPS.items():
            found = variable_features(path, 100, flavor, "batch", steps, client=client)
            assert_same(found, by_scanpy(cells, 100, flavor, "batch"))


@pytest.mark.parametrize(("flavor", "passes"), [("seurat", 1), ("seurat_v3", 2)])
def test_the_median_takes_no_pass_of_its_own(cells, flavor, passes):
    done = []
    variable_features(cells, 9, flavor, "batch", STEPS[flavor], progress=lambda *a: done.append(a))
    assert done[-1] == (900 * passes, 900 * passes)


def test_other_steps(cells):
    expected = by_scanpy(cells, 100, "seurat", target=1e4)
    steps = [{"normalize_total": 1e4}, "log1p"]
    for preprocess in (steps, [*steps, lambda block: block], [steps[0], lambda x: x, "log1p"]):
        assert_same(variable_features(cells, 100, preprocess=preprocess), expected)
    logs = scanpy.pp.log1p(scanpy.pp.normalize_total(cells, target_sum=1e4, copy=True), copy=True)
    with pytest.raises(streampca.DataError, match="has been logged"):
        variable_features(logs, 100, preprocess=RECIPE)


@pytest.mark.parametrize("base", [None, 2, 10.0])
def test_the_base_of_the_logarithms_counts(cells, base, tmp_path):
    logs = scanpy.pp.normalize_total(cells, target_sum=1e4, copy=True)
    scanpy.pp.log1p(logs, base=base)
    logs.write_h5ad(tmp_path / "logs.h5ad")
    logs.write_zarr(tmp_path / "logs.zarr")
    for data in (logs, tmp_path / "logs.h5ad", tmp_path / "logs.zarr"):
        assert_same(variable_features(data, 100), by_scanpy(logs, 100, "seurat", logged=True))


def test_ties_and_constant_genes(cells, both_routes):
    """Each gene has a twin, and one has the same count in every cell."""
    counts = cells.X.toarray()
    twins = anndata.AnnData(np.c_[counts, counts, np.full(900, 3)], cells.obs)
    twins.X[5] = 0
    for data in (twins.X, sparse.csr_array(twins.X)):
        found = variable_features(data, 101, preprocess=RECIPE)
        assert found.sum() == 102
        assert_same(found, by_scanpy(twins, 101, "seurat"))
        assert_same(variable_features(data, 101, "seurat_v3"), by_scanpy(twins, 101, "seurat_v3"))
    found = variable_features(twins, 101, "seurat", "batch", RECIPE)
    assert_same(found, by_scanpy(twins, 101, "seurat", "batch"))
    twins.X[5, -1] = 3
    varying = twins.X.var(axis=0) > 0
    found = variable_features(np.log1p(twins.X, dtype=float), 1001)
    assert found.sum() > 950 and not found[~varying].any()


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs files written by other software")
@pytest.mark.filterwarnings("ignore::anndata.OldFormatWarning")
def test_real_cells():
    tenx = scanpy.io.read_10x_h5(SAMPLES / "tenx_v3.h5")
    tenx.obs["batch"] = batch = np.where(np.arange(tenx.n_obs) % 2, "odd", "even")
    for flavor, steps in STEPS.items():
        for groups, labels in ((None, None), ("batch", batch)):
            found = variable_features(SAMPLES / "tenx_v3.h5", 40, flavor, labels, steps)
            assert_same(found, by_scanpy(tenx, 40, flavor, groups))
    pbmc = anndata.read_h5ad(path := SAMPLES / "pbmc68k_old.h5ad").raw.to_adata()
    for groups, labels in ((None, None), ("phase", pbmc.obs["phase"].to_numpy())):
        found = variable_features(path, 200, groups=labels, dataset="raw.X")
        assert_same(found, by_scanpy(pbmc, 200, "seurat", groups, logged=True))
    with pytest.raises(streampca.DataError, match="never negative"):
        variable_features(path, 200)


def with_value(counts, value):
    counts = counts.copy()
    counts[7, 30] = value
    return counts


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x: with_value(x, 0.5), {"flavor": "seurat_v3"}, "row 7, feature 30 is 0.5.*whole"),
        (None, {"flavor": "seurat_v3", "preprocess": RECIPE}, "whole counts"),
        (lambda x: with_value(np.log1p(x), 800), {}, "feature 30 is 800.*needs logarithms"),
        (lambda x: np.minimum(x, 20), {}, "only whole numbers.*needs logarithms"),
        (lambda x: with_value(x, -2), {"preprocess": RECIPE}, "feature 30 is -2.*never negative"),
        (lambda x: with_value(x, np.nan), {"preprocess": RECIPE}, "feature 30 is nan"),
        (lambda x: 0 * x, {"preprocess": RECIPE}, "positive total"),
        (lambda x: 0 * x, {}, "no feature .* varies"),
        (lambda x: x[:, :25], {"flavor": "seurat_v3"}, "only 10 features vary"),
        (lambda x: np.eye(900, 40), {"flavor": "seurat_v3"}, "cannot fit a trend"),
        (lambda x: x[:1], {}, "1 sample"),
        (None, {"n": 501}, "n=501.* 500 features"),
        (None, {"n": 0}, "n=0"),
        (None, {"n": 0.5}, "n=0.5"),
        (None, {"flavor": "cell_ranger"}, "seurat_v3"),
        (None, {"groups": "donor"}, "donor"),
        (None, {"groups": ["lone"] + ["rest"] * 899}, "'lone' .* 1 sample.*`samples`"),
        (None, {"groups": np.r_[np.ones(899), np.nan]}, "no value for .* row 899"),
        (None, {"memory": "1MB"}, "Raise `memory`"),
    ],
)
def test_bad_input(cells, change, options, message):
    counts = (change or np.array)(cells.X.toarray())
    for data in (counts, sparse.csr_array(counts)):
        with pytest.raises(streampca.StreamPCAError, match=message):
            variable_features(data, **{"n": 10} | options)


def test_a_missing_loess_is_named(cells, monkeypatch):
    monkeypatch.setitem(sys.modules, "skmisc.loess", None)
    with pytest.raises(streampca.StreamPCAError, match="pip install scikit-misc"):
        variable_features(cells, 10, "seurat_v3")
