"""Wide data: the Krylov and Gram solvers' hard cases, and the planner."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import zarr
from reference import assert_accurate, planted

import streampca
from streampca.solvers import covariance, gram
from streampca.solvers.feature_passes import FeaturePasses


def stored(path, data, chunks):
    zarr.create_array(path, data=data, chunks=chunks)
    return path


def described(path, shape, chunks):
    """A store with no chunks, which is enough to plan for."""
    zarr.create_array(path, shape=shape, chunks=chunks, dtype="f4")
    return path


@pytest.mark.parametrize("solver", ["auto", "krylov"])
def test_flat_spectrum(solver):
    data = np.random.default_rng(0).random((1000, 1000))
    assert_accurate(streampca.fit(data, 5, solver=solver), data)


@pytest.mark.parametrize("strength", [300, 40])
def test_a_feature_that_is_active_only_in_the_last_rows(tmp_path, as_large_job, strength):
    data = planted(2000, 1200, dtype=np.float32)
    data[:, 777] = 0
    data[-20:, 777] = strength * (-1) ** np.arange(20)
    pca = streampca.fit(stored(tmp_path / "x.zarr", data, (50, 1200)), 5, solver="krylov")
    assert_accurate(pca, data)
    assert np.abs(pca.components_[:, 777]).max() > 0.9


def test_rows_sorted_by_class(tmp_path, as_large_job):
    rng = np.random.default_rng(0)
    centres = rng.standard_normal((25, 900)) * np.geomspace(0.3, 3, 25)[:, None]
    data = (np.repeat(centres, 80, axis=0) + rng.standard_normal((2000, 900))).astype(np.float32)
    assert_accurate(
        streampca.fit(stored(tmp_path / "x.zarr", data, (40, 900)), 10, solver="krylov"), data
    )


def test_krylov_moves_to_float64_when_float32_cannot_resolve(as_large_job):
    data = planted(600, 500, decay=3.0, noise=1e-4)
    pca = streampca.fit(data, 12, solver="krylov")
    assert_accurate(pca, data)
    assert pca.info_.precision == "float64"


def test_krylov_reports_its_residuals():
    data = planted(500, 800)
    pca = streampca.fit(data, 5, solver="krylov", tol=1e-3)
    residuals = (
        pca.components_ @ np.cov(data.T) - pca.explained_variance_[:, None] * pca.components_
    )
    np.testing.assert_allclose(
        pca.info_.residuals, np.linalg.norm(residuals, axis=1), rtol=1e-3, atol=1e-9
    )


def test_running_out_of_passes_raises_with_the_best_model():
    data = np.random.default_rng(0).random((400, 900))
    with pytest.raises(streampca.ConvergenceError, match="max_passes=3") as caught:
        streampca.fit(data, 5, solver="krylov", max_passes=3)
    best = caught.value.model
    assert best.components_.shape == (5, 900) and best.info_.passes == 3
    assert best.info_.variance_error_bound > 0


def test_few_samples_of_very_many_features():
    data = planted(103, 207_400, dtype=np.float32)
    tracemalloc.start()
    pca = streampca.fit(data, 10)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert pca.info_.solver == "gram" and pca.info_.passes == 2
    assert peak < 2 * data.nbytes
    centred = data - data.mean(axis=0, dtype=float)
    np.testing.assert_allclose(
        pca.explained_variance_, np.linalg.eigvalsh(centred @ centred.T)[:-11:-1] / 102, rtol=1e-5
    )


@pytest.mark.parametrize(("chunks", "split"), [((2, 60_000), True), ((240, 500), False)])
def test_gram_under_a_ceiling(tmp_path, chunks, split):
    data = planted(240, 60_000, dtype=np.float32)
    options = {"solver": "gram", "memory": "65MB"}
    path = stored(tmp_path / "x.zarr", data, chunks)
    pca = streampca.fit(path, 3, **options)
    assert pca.info_.passes == streampca.plan(path, 3, **options).passes
    assert (pca.info_.passes > 2) == split
    np.testing.assert_allclose(
        pca.explained_variance_,
        streampca.fit(data, 3, solver="krylov").explained_variance_,
        rtol=1e-5,
    )


@pytest.mark.parametrize(
    ("shape", "chunks", "options", "solver"),
    [
        ((10**6, 256), (10**4, 256), {}, "covariance"),
        ((100, 4096), (100, 4096), {}, "covariance"),
        ((10**5, 4096), (100, 4096), {"memory": "150MB"}, "krylov"),
        ((10**5, 10**5), (100, 10**5), {}, "krylov"),
        ((300, 10**6), (300, 10**4), {}, "gram"),
    ],
)
def test_the_automatic_choice(tmp_path, shape, chunks, options, solver):
    plan = streampca.plan(
        described(tmp_path / "x.zarr", shape, chunks), 20, **{"memory": "4GB", **options}
    )
    assert plan.solver == solver and plan.memory <= plan.ceiling
    assert all(word in repr(plan) for word in (solver, "because", "passes", "memory"))


def test_streams_choose_by_width():
    solvers = [
        streampca.plan(streampca.open(iter([np.zeros((2, width))])), 20).solver
        for width in (4096, 20_000)
    ]
    assert solvers == ["covariance", "incremental"]


def test_a_job_that_cannot_fit_is_refused_with_a_size_that_is_enough(tmp_path):
    path = described(tmp_path / "x.zarr", (10**5, 3000), (100, 3000))
    with pytest.raises(MemoryError, match=r"needs \d+ MB.*ceiling is 50 MB") as caught:
        streampca.fit(path, 20, solver="covariance", memory="50MB")
    size = str(caught.value).partition("needs ")[2].partition(",")[0]
    assert streampca.plan(path, 20, solver="covariance", memory=size).solver == "covariance"


def test_memory_does_not_grow_with_the_rows(tmp_path):
    few, many = (
        streampca.plan(described(tmp_path / f"{n}.zarr", (n, 256), (10**4, 256)))
        for n in (10**7, 10**9)
    )
    assert few.memory == many.memory


def test_a_tight_ceiling_leaves_numba_unloaded(tmp_path):
    path = stored(tmp_path / "x.zarr", planted(5000, 64, dtype=np.float32), (500, 64))
    script = (
        "import sys, streampca; streampca.passes.budgets.COMPILED_WORK = 0;"
        f"pca = streampca.fit({str(path)!r}, 3, memory='128MB');"
        "print(pca.info_.precision, 'numba' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "float32 False\n"


@pytest.mark.parametrize("resumed", [False, True])
def test_krylov_gives_way_to_an_exact_solver_in_a_flat_tail(tmp_path, monkeypatch, resumed):
    rng = np.random.default_rng(0)
    data = rng.standard_normal((300, 3)) @ rng.standard_normal((3, 30_000))
    path = stored(tmp_path / "x.zarr", data + rng.standard_normal(data.shape), (30, 30_000))
    estimate = gram.estimate
    monkeypatch.setattr(gram, "estimate", lambda problem: estimate(problem)._replace(seconds=0.5))
    monkeypatch.setattr(covariance, "estimate", gram_is_the_only_rival)
    assert streampca.plan(path, 8).solver == streampca.fit(path, 3).info_.solver == "krylov"
    options = {"checkpoint": tmp_path / "checkpoint"} if resumed else {}
    if resumed:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(FeaturePasses, "components", interrupt)
            streampca.fit(path, 8, **options)
    pca = streampca.fit(path, 8, **options)
    assert pca.info_.solver == "gram" and pca.info_.passes <= (1 if resumed else 6)
    assert_accurate(pca, zarr.open_array(path)[:])
    assert streampca.fit(path, 8, solver="krylov").info_.solver == "krylov"


def gram_is_the_only_rival(problem):
    raise streampca.OptionError("not this one")


def interrupt(*_):
    raise KeyboardInterrupt
