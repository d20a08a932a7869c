"""Each way of doing a workload. `setup(...)` is not timed, and returns the calls that are.

A peer gives one call for each batch size worth trying, and its best is kept. A call returns the
variances that it found, or a function that works them out afterwards.
"""

import subprocess
import sys
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import numpy as np

from . import data, genotypes


def _batches(workload, path):
    return np.split(np.load(path), workload.rows // workload.batch)


def _batch_rows(workload):
    return sorted(
        {max(2**22 // workload.width, workload.width), max(2**24 // workload.width, workload.width)}
    )


@cache
def _cluster():
    from distributed import Client, LocalCluster

    return Client(LocalCluster(n_workers=2, threads_per_worker=1, dashboard_address=None))


def _stream(make, batches):
    model = make()
    for batch in batches:
        model.partial_fit(batch)
    return model.explained_variance_


def _score_variances(scores):
    if isinstance(scores, Path):
        import zarr

        scores = zarr.open_array(scores, mode="r")
    return lambda: np.asarray(scores[:]).var(axis=0, ddof=1, dtype=float)


def _options(workload):
    options = dict(workload.options)
    if workload.variant == "weights":
        options["sample_weight"] = data.weights(workload)
    elif workload.variant == "masks":
        options["samples"], options["features"] = data.masks(workload)
    elif workload.variant == "l2":
        options["preprocess"] = "l2"
    elif workload.variant == "pipeline":
        steps = [{"normalize_total": 1e4}, "log1p"]
        options.update(preprocess=steps, features=data.chosen_genes(workload), scale=True)
    return options


def _inverse(model, source):
    scores = model.transform(source)

    def call():
        restored = model.inverse_transform(scores)
        return lambda: _score_variances(model.transform(restored))()

    return [call]


def ours(workload, path, notes):
    import streampca

    task, k, options = workload.task, workload.k, _options(workload)
    if task in ("stream", "estimator"):
        make = streampca.StreamingPCA if task == "stream" else streampca.sklearn.IncrementalPCA
        return [partial(_stream, partial(make, k), _batches(workload, path))]
    source = f"{path}/*.h5" if workload.storage.startswith("files") else path
    source = np.load(path) if workload.storage == "memory" else source
    if task == "regress":
        y = data.targets(workload, path)
        return [lambda: streampca.regress(source, y).coef_[:10]]
    if task == "command":
        model = path.with_name("model.h5")
        command = [sys.executable, "-m", "streampca", "fit", path, "-k", str(k), "-o", model]
        return [
            lambda: (
                subprocess.run(command, check=True, capture_output=True)
                and (lambda: streampca.load(model).explained_variance_)
            )
        ]
    if task == "cluster":
        options["client"] = _cluster()

    def fit():
        pca = streampca.fit(source, k, **options)
        state = pca._fitted.state
        rounded = state and getattr(state.summary, "rounding", None)
        precision = "int16" if rounded else pca.info_.precision
        notes.update(solver=pca.info_.solver, precision=precision, passes=pca.info_.passes)
        return pca

    if task in ("fit", "cluster"):
        return [lambda: fit().explained_variance_]
    model, out = fit(), path.with_name("scores.zarr") if task == "transform" else None
    if task == "inverse":
        return _inverse(model, source)
    return [lambda: _score_variances(model.transform(source, out=out, overwrite=True))]


def _read_loop(kind, workload, path, sizes):
    make = partial(kind, n_components=workload.k)
    if workload.batch:
        return [partial(_stream, make, _batches(workload, path))]
    return [lambda rows=rows: _stream(make, data.read_loop(workload, path, rows)) for rows in sizes]


def sklearnex(workload, path, notes):
    from sklearnex.linear_model import IncrementalLinearRegression
    from sklearnex.preview.decomposition import IncrementalPCA

    if workload.task == "command":  # a whole script, as the command line is a whole process
        fitting = replace(workload, task="fit")
        script = (
            f"from benchmarks import contenders as c, workloads as w; from pathlib import Path; "
            f"print(*c.sklearnex(w.{fitting!r}, Path({str(path)!r}), None)[0]())"
        )
        return [
            lambda: np.array(subprocess.check_output([sys.executable, "-c", script]).split(), float)
        ]
    if workload.task != "regress":
        return _read_loop(IncrementalPCA, workload, path, _batch_rows(workload))
    y = data.targets(workload, path)

    def regress(rows):
        model, done = IncrementalLinearRegression(), 0
        for batch in data.read_loop(workload, path, rows):
            model.partial_fit(batch, y[done : (done := done + len(batch))])
        return np.ravel(model.coef_)[:10]

    return [partial(regress, rows) for rows in _batch_rows(workload)]


def scikit_learn(workload, path, notes):
    from sklearn.decomposition import IncrementalPCA

    return _read_loop(IncrementalPCA, workload, path, _batch_rows(workload)[:1])


def sklearn_pca(workload, path, notes, dtype=float):
    """By default on float64, and with an exact solver, which is what it takes to be as accurate."""
    from sklearn.decomposition import PCA

    values = np.load(path)
    if workload.task == "fit":
        model = partial(
            PCA, workload.k, svd_solver="auto" if len(values) > workload.width else "arpack"
        )
        return [lambda: model().fit(np.asarray(values, float)).explained_variance_]
    model = PCA(workload.k).fit(values.astype(dtype))
    if workload.task == "inverse":
        return _inverse(model, values)
    return [lambda: _score_variances(model.transform(values))]


def _lazy(workload, path, rows):
    import dask.array as da

    if workload.task == "cluster":
        _cluster()
    array = data.open_array(workload, path)
    lazy = da.from_array(array, chunks=(data.whole_chunks(array, rows), -1))
    return data.prepared(workload, lazy, 0)


def scanpy(workload, path, notes):
    import anndata
    import h5py
    import scanpy as sc

    def pca(matrix):
        cells = anndata.AnnData(matrix)
        if workload.variant == "pipeline":
            sc.pp.normalize_total(cells, target_sum=1e4)
            sc.pp.log1p(cells)
            cells = cells[:, data.chosen_genes(workload)].copy()
            sc.pp.scale(cells)
        # On Dask the scores stay lazy, so only the fit is timed.
        sc.pp.pca(cells, workload.k or cells.n_vars, svd_solver="covariance_eigh")
        return cells.uns["pca"]["variance"]

    if not workload.density:
        return [partial(pca, _lazy(workload, path, rows)) for rows in _batch_rows(workload)]
    if workload.storage.endswith("csc"):  # which its Dask route does not take
        return [lambda: pca(anndata.read_h5ad(path).X.tocsr())]
    lazily = partial(anndata.experimental.read_elem_lazy, h5py.File(path)["X"])
    return [
        lambda rows=rows: pca(lazily(chunks=(rows, workload.width))) for rows in (10_000, 25_000)
    ]


def dask_ml(workload, path, notes):
    from dask_ml.decomposition import PCA

    array = _lazy(workload, path, _batch_rows(workload)[0])
    return [lambda: PCA(workload.k, random_state=0).fit(array).explained_variance_]


def svd_compressed(workload, path, notes):
    """With the cheapest settings that reach 1e-5, found before the timing."""
    import dask.array as da

    def fit(iterations, oversamples):
        array = _lazy(workload, path, 1).persist()
        centred = array - array.mean(axis=0)
        values = da.linalg.svd_compressed(
            centred,
            workload.k,
            n_power_iter=iterations,
            n_oversamples=oversamples,
            iterator="QR",
            seed=0,
        )[1]
        return values.compute().astype(float) ** 2 / (workload.rows - 1)

    expected = data.reference(workload, path)[: workload.k]
    for settings in ((1, 200), (2, 200), (4, 100), (8, 100)):
        if np.abs(fit(*settings) / expected - 1).max() <= 1e-5:
            break
    notes.update(iterations=settings[0], oversamples=settings[1])
    return [partial(fit, *settings)]


def dask(workload, path, notes):
    import streampca

    model = streampca.fit(path, workload.k)
    mean, basis, out = (
        model.mean_.astype("f4"),
        model.components_.T.astype("f4"),
        path.with_name("peer.zarr"),
    )

    def transform(rows):
        scores = (_lazy(workload, path, rows) - mean) @ basis
        if workload.task == "scores":
            return _score_variances(scores.compute())
        scores.to_zarr(out, mode="w")
        return _score_variances(out)

    return [partial(transform, rows) for rows in _batch_rows(workload)]


CONTENDERS = {
    "streampca": ours,
    "sklearnex": sklearnex,
    "scikit-learn": scikit_learn,
    "sklearn PCA": sklearn_pca,
    "sklearn float32": partial(sklearn_pca, dtype="f4"),
    "scanpy": scanpy,
    "dask-ml": dask_ml,
    "svd_compressed": svd_compressed,
    "dask": dask,
    "plink2": genotypes.plink2,
}
