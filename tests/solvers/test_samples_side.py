"""Krylov on the samples' side, along feature-major storage."""

import numpy as np
import pytest
import zarr
from cohorts import OPTIONS, bed, binomial, cohort, filled
from distributed import Client
from reference import assert_accurate, planted

import streampca
from streampca.solvers import krylov_sizes

COUNTS = cohort(150, 900)


@pytest.fixture(autouse=True)
def never_by_rows(monkeypatch):
    monkeypatch.setattr(krylov_sizes, "ACROSS_STORAGE", 1.0)


@pytest.fixture(params=["packed", "dense"])
def stored(request, tmp_path):
    def store(counts):
        if request.param == "packed":
            return bed(tmp_path / "x.bed", counts)
        zarr.create_array(tmp_path / "x.zarr", data=counts, chunks=(len(counts), 100))
        return tmp_path / "x.zarr"

    return store


@pytest.mark.parametrize(
    "options", [{}, {"center": False}, {"scale": True}, {"scale": True, "clip": 1.2}], ids=str
)
def test_options(stored, both_routes, options):
    factor = np.linspace(0.5, 2, 900)
    pca = streampca.fit(
        stored(COUNTS), 6, solver="krylov", missing="mean", feature_factor=factor, **options
    )
    assert_accurate(pca, filled(COUNTS), factor=factor, **options)


def test_weights_and_choices(stored, both_routes):
    path, weights = stored(COUNTS), np.arange(150) % 3
    people, variants = np.arange(150) % 5 > 0, np.arange(900) % 4 > 0
    for given, rows in [(None, people), (weights, np.repeat(np.arange(150), weights * people))]:
        pca = streampca.fit(
            path, 3, solver="krylov", samples=people, features=variants, sample_weight=given,
            **OPTIONS,
        )  # fmt: skip
        counts = COUNTS[rows][:, variants]
        assert_accurate(pca, filled(counts), factor=binomial(counts))


@pytest.mark.parametrize("solver", ["krylov", "gram"])
@pytest.mark.parametrize("missing", ["mean", "drop_samples", "drop_features"])
def test_gaps_are_counted_as_by_rows(stored, solver, missing):
    counts = cohort(150, 900, gaps=2e-4)
    counts[[3, 149]] = counts[:, [0, 77]] = np.nan
    options = {"missing": missing, "scale": True}
    pca = streampca.fit(stored(counts), 3, solver=solver, **options)
    rows = streampca.fit(counts, 3, solver="covariance", **options)
    for name in ("explained_variance_", "mean_", "var_", "n_samples_seen_", "feature_mask_"):
        np.testing.assert_allclose(getattr(pca, name), getattr(rows, name), rtol=1e-6)
    for name in ("missing_samples", "missing_features", "dropped_samples", "dropped_features"):
        assert getattr(pca.info_, name) == getattr(rows.info_, name)


def test_filling_and_scaling_take_no_pass(stored):
    plain = streampca.fit(filled(COUNTS).copy("F") * binomial(COUNTS), 3, solver="krylov")
    path = stored(COUNTS)
    assert streampca.fit(path, 3, solver="krylov", **OPTIONS).info_.passes == plain.info_.passes
    assert streampca.fit(path, 3, solver="gram", **OPTIONS).info_.passes == 2
    assert streampca.plan(path, 3, solver="gram", **OPTIONS).passes == 2


@pytest.mark.parametrize(
    ("data", "count"),
    [
        (planted(300, 700, decay=3.0, noise=1e-4), 12),
        (planted(300, 700, offset=1e9), 5),
        (planted(300, 700) * 1e-25, 5),
        (planted(300, 700, noise=0), 40),
        (np.random.default_rng(0).random((300, 700)), 5),
        (planted(300, 700), 0.9),
        (planted(20, 700), None),
    ],
    ids=["steep", "offset", "tiny", "low rank", "flat", "share", "all"],
)
def test_hard_spectra(as_large_job, data, count):
    pca = streampca.fit(np.asfortranarray(data), count, solver="krylov")
    assert_accurate(pca, data)
    vectors, values = pca.components_, pca.explained_variance_
    residuals = np.linalg.norm(
        vectors @ np.cov((data - data[0]).T) - values[:, None] * vectors, axis=1
    )
    assert (residuals <= pca.info_.residuals + 1e-6 * values[0]).all()


@pytest.mark.parametrize("stop_at", [0.5, 2.5, 5.5])
def test_a_checkpoint_resumes(tmp_path, stop_at):
    counts = COUNTS.copy()
    counts[0] = np.nan
    path, options = bed(tmp_path / "x.bed", counts), {"solver": "krylov", **OPTIONS}

    def progress(done, total):
        if done > 150 * stop_at:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        streampca.fit(path, 3, checkpoint=tmp_path / "fit.ckpt", progress=progress, **options)
    pca = streampca.fit(path, 3, checkpoint=tmp_path / "fit.ckpt", **options)
    assert_accurate(pca, filled(counts[1:]), factor=binomial(counts))
    assert pca.info_.passes < streampca.fit(path, 3, **options).info_.passes - stop_at + 0.2


def test_a_fit_that_ran_out_of_passes_goes_on(tmp_path):
    path = bed(tmp_path / "x.bed", COUNTS)
    options = {"solver": "krylov", "checkpoint": tmp_path / "fit.ckpt", **OPTIONS}
    with pytest.raises(streampca.ConvergenceError):
        streampca.fit(path, 3, max_passes=2, **options)
    assert_accurate(streampca.fit(path, 3, **options), filled(COUNTS), factor=binomial(COUNTS))


def test_on_a_cluster(tmp_path):
    path = bed(tmp_path / "x.bed", COUNTS)
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None, host="127.0.0.1"):
        pca = streampca.fit(path, 3, solver="krylov", **OPTIONS)
        scores, stats = pca.transform(path), streampca.stats(path)
    assert_accurate(pca, filled(COUNTS), factor=binomial(COUNTS))
    np.testing.assert_allclose(scores, pca.transform(COUNTS), atol=1e-5)
    np.testing.assert_allclose(stats.mean, pca.mean_)


def test_the_side_follows_the_storage(tmp_path, monkeypatch):
    monkeypatch.undo()
    plans = []
    for chunks in [(20_000, 100), (10, 10**6)]:
        path = tmp_path / f"{chunks[0]}.zarr"
        zarr.create_array(path, shape=(20_000, 10**6), chunks=chunks, dtype="f4")
        plans.append(streampca.plan(path, 10, solver="krylov", memory="8GB"))
    assert plans[0].passes == 6 and plans[0].memory < plans[1].memory / 2
