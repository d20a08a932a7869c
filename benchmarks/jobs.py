"""Whole jobs, from a field's raw files to its result: their data, references and contenders."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

GENES = 2000
GRID = {"lat": np.arange(-89.0, 90, 2), "lon": np.arange(1.0, 360, 2)}


@dataclass(frozen=True)
class Job:
    """`write` and `exact` take a workload and a path, and `contenders` are as in contenders.py."""

    write: Callable
    exact: Callable
    contenders: dict


def _variances(scores):
    return lambda: np.asarray(scores).var(axis=0, ddof=1, dtype=float)


def write_counts(workload, path):
    """Poisson counts of 64 types of cell. Genes' rates and cells' depths are log-normal."""
    import anndata
    import scipy.sparse
    from scipy.optimize import brentq

    rng, width = np.random.default_rng(0), workload.width
    markers = rng.lognormal(0, 1, (64, width)) ** (rng.random(width) < 0.15)
    rates = rng.lognormal(0, 2, width) * markers
    rates *= brentq(lambda by: -np.expm1(-by * rates).mean() - workload.density, 0, 100)
    shares, pieces = (rates / rates.sum(axis=1, keepdims=True)).cumsum(axis=1), []
    for kind in rng.integers(64, size=workload.rows):
        molecules = rng.random(rng.poisson(rates[kind].sum() * rng.lognormal(0, 0.3)))
        genes = shares[kind, :-1].searchsorted(np.sort(molecules))
        pieces.append(np.array(np.unique(genes, return_counts=True), np.int32))
    indices, counts = np.concatenate(pieces, axis=1)
    bounds = np.cumsum([0, *(piece.shape[1] for piece in pieces)])
    matrix = scipy.sparse.csr_matrix((counts.astype("f4"), indices, bounds), (len(pieces), width))
    anndata.AnnData(matrix).write_h5ad(path)


def _variable_genes(cells):
    import scanpy as sc

    sc.pp.normalize_total(cells)
    sc.pp.log1p(cells)
    sc.pp.highly_variable_genes(cells, n_top_genes=GENES)
    return cells[:, cells.var["highly_variable"].to_numpy()].copy()


def exact_recipe(workload, path):
    """scanpy's choice of genes in float64, and NumPy's eigenvalues. One other gene would show."""
    import anndata

    logs = _variable_genes(anndata.AnnData(anndata.read_h5ad(path).X.astype(float))).X
    mean, scatter = np.asarray(logs.mean(axis=0)), 0
    for first in range(0, workload.rows, 5000):
        block = logs[first : first + 5000].toarray() - mean
        scatter += block.T @ block
    spread = np.sqrt(np.diag(scatter))
    return np.linalg.eigvalsh(scatter / np.outer(spread, spread))[::-1]


def our_recipe(workload, path, notes):
    import streampca

    def run():
        recipe = [{"normalize_total": "median"}, "log1p"]
        genes = streampca.variable_features(path, GENES, preprocess=recipe)
        pca = streampca.fit(path, workload.k, preprocess=recipe, features=genes, scale=True)
        return _variances(pca.to_anndata(path).obsm["X_pca"])

    return [run]


def _scanpy_recipe(read, k):
    import scanpy as sc

    cells = _variable_genes(read())
    sc.pp.scale(cells)  # zero_center=False would keep them sparse, and the PCA is then slower
    sc.pp.pca(cells, k, svd_solver="covariance_eigh")
    return _variances(np.asarray(cells.obsm["X_pca"]))


def scanpy_in_memory(workload, path, notes):
    import anndata

    return [partial(_scanpy_recipe, partial(anndata.read_h5ad, path), workload.k)]


def scanpy_on_dask(workload, path, notes):
    import anndata
    import h5py

    def read(rows):
        stored = h5py.File(path)
        lazy = anndata.experimental.read_elem_lazy(stored["X"], chunks=(rows, workload.width))
        return anndata.AnnData(lazy, *(anndata.io.read_elem(stored[key]) for key in ("obs", "var")))

    return [partial(_scanpy_recipe, partial(read, rows), workload.k) for rows in (5000, 20_000)]


def write_years(workload, path):
    """Daily fields near 288: a seasonal cycle, a trend, modes of falling spread, and noise."""
    import xarray as xr

    rng, shape = np.random.default_rng(0), [len(axis) for axis in GRID.values()]
    spreads = np.r_[10, 10, 1, np.arange(1, 101) ** -workload.decay]
    patterns = (rng.standard_normal((len(spreads), workload.width)) * spreads[:, None]).astype("f4")
    times = xr.date_range("2001-01-01", periods=workload.rows)
    path.mkdir()
    for year in np.unique(times.year):
        days = np.flatnonzero(times.year == year)
        angle, series = 2 * np.pi * days / 365.25, rng.standard_normal((len(days), 100))
        values = np.c_[np.sin(angle), np.cos(angle), days / len(times), series].astype("f4")
        values = values @ patterns + rng.standard_normal((len(days), workload.width), "f4") + 288
        field = xr.DataArray(values.reshape(-1, *shape), {"time": times[days], **GRID}, name="tas")
        field.to_netcdf(path / f"tas_{year}.nc")


def _months_and_days(field):
    time = field["time"]
    days = ((time - time.mean()) / np.timedelta64(len(time), "D")).to_numpy()
    return np.c_[time.dt.month.to_numpy()[:, None] == np.arange(1, 13), days]


def exact_anomalies(workload, path):
    import xarray as xr
    from scipy.sparse.linalg import svds

    field = xr.concat(map(xr.load_dataarray, sorted(path.iterdir())), "time")
    values = field.to_numpy().reshape(workload.rows, -1).astype(float)
    basis = np.linalg.qr(_months_and_days(field))[0]
    for columns in np.array_split(values, 30, axis=1):
        columns -= basis @ (basis.T @ columns)
    found = svds(values, workload.k, tol=1e-10, return_singular_vectors=False)
    return np.sort(found)[::-1] ** 2 / (workload.rows - 1)


def our_anomalies(workload, path, notes):
    import streampca

    def run():
        pca = streampca.fit(f"{path}/*.nc", workload.k, groups="time.month", covariates="time")
        notes.update(solver=pca.info_.solver, passes=pca.info_.passes)
        return pca.explained_variance_

    return [run]


def xeofs(workload, path, notes):
    """In memory, with the months' means and the trend fitted jointly, as ours are."""
    import xarray as xr
    from xeofs.single import EOF

    def run():
        field = xr.concat(map(xr.load_dataarray, sorted(path.iterdir())), "time")
        days = field["time"].copy(data=_months_and_days(field)[:, -1].astype("f4"))
        field, days = (
            x.groupby("time.month") - x.groupby("time.month").mean() for x in (field, days)
        )
        field -= days * (xr.dot(field, days, dim="time") / (days @ days))
        model = EOF(n_modes=workload.k, random_state=0).fit(field.drop_vars("month"), "time")
        return model.explained_variance().to_numpy()

    return [run]


JOBS = {
    "recipe": Job(
        write_counts,
        exact_recipe,
        {"streampca": our_recipe, "scanpy": scanpy_in_memory, "scanpy on Dask": scanpy_on_dask},
    ),
    "anomalies": Job(write_years, exact_anomalies, {"streampca": our_anomalies, "xeofs": xeofs}),
}
