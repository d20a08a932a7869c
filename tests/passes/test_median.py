"""`{"normalize_total": "median"}` against NumPy's median."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_accurate
from scipy import sparse

import streampca
from streampca.passes.medians import Totals

RECIPE = [{"normalize_total": "median"}, "log1p"]
_rng = np.random.default_rng(0)
COUNTS = _rng.poisson(_rng.lognormal(size=(600, 1)) * _rng.lognormal(-1, 1, 30)).astype(float)
COUNTS[::7] = 0
COUNTS[:100] *= 5


def median_of(values):
    totals = values.sum(axis=1)
    return np.median(totals[totals > 0])


def logs(values, total):
    return np.log1p(values * total / np.maximum(values.sum(axis=1, keepdims=True), 1))


def total_of(pca):
    return next(step["normalize_total"] for step in pca.preprocess_ if isinstance(step, dict))


@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov", "incremental"])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, sparse.csc_array])
def test_every_solver_fits_the_normalised_counts(solver, form):
    options = {"solver": solver, "features": slice(3, 25), "samples": slice(100, None)}
    total = median_of(COUNTS[100:])
    pca = streampca.fit(form(COUNTS), 3, preprocess=RECIPE, **options)
    assert total_of(pca) == total != median_of(COUNTS)
    assert_accurate(pca, logs(COUNTS, total)[100:, 3:25])


def test_the_pass_is_counted():
    pca = streampca.fit(COUNTS, 3, preprocess=RECIPE)
    assert pca.info_.passes == streampca.plan(COUNTS, 3, preprocess=RECIPE).passes == 2


@given(st.integers(0, 10**6), st.integers(1, 400), st.sampled_from([1e-9, 1, 30]))
def test_totals_that_do_not_fit_are_narrowed_down(seed, rows, spread):
    totals = np.random.default_rng(seed).lognormal(0, spread, (rows, 1))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Totals, "under", lambda *_: Totals(16))
        found = streampca.stats(totals, preprocess=RECIPE[0]).mean[0]
        pca = streampca.fit(np.c_[totals, 0 * totals], 1, preprocess=RECIPE, ddof=0)
    assert total_of(pca) == np.median(totals) == pytest.approx(found, rel=1e-12)


def test_earlier_steps_and_weights_count():
    pca = streampca.fit(COUNTS, 3, preprocess=RECIPE[::-1])
    assert total_of(pca) == pytest.approx(median_of(np.log1p(COUNTS)), rel=1e-14)
    weights = np.arange(600) % 2 + 3 * (COUNTS.sum(axis=1) > 30)
    for factor in (1, 0.1):
        pca = streampca.fit(COUNTS, 3, preprocess=RECIPE, sample_weight=factor * weights)
        assert total_of(pca) == median_of(COUNTS.repeat(weights, axis=0)) != median_of(COUNTS)


def test_the_model_keeps_the_number_until_it_is_fitted_again(tmp_path):
    pca, total, other = streampca.fit(COUNTS, 3, preprocess=RECIPE), median_of(COUNTS), 3 * COUNTS
    pca.save(tmp_path / "model.h5")
    expected = (logs(other, total) - pca.mean_) @ pca.components_.T
    for model in (streampca.load(tmp_path / "model.h5"), pickle.loads(pickle.dumps(pca)), pca):
        np.testing.assert_allclose(model.transform(other), expected, atol=1e-9)
        assert_accurate(model.partial_fit(other), logs(np.r_[COUNTS, other], total))
        assert total_of(model.fit(other)) == 3 * total


def test_stats_and_regress(both_routes):
    values = logs(COUNTS, median_of(COUNTS))
    np.testing.assert_allclose(streampca.stats(COUNTS, preprocess=RECIPE).mean, values.mean(axis=0))
    line = streampca.regress(COUNTS, 2 * values[:, 4] + 1, preprocess=RECIPE)
    np.testing.assert_allclose(line.predict(COUNTS[:9]), 2 * values[:9, 4] + 1)


def test_a_resumed_fit_does_not_look_for_it_again(tmp_path):
    def stop(done, total):
        if done > 900:
            raise KeyboardInterrupt

    np.save(path := tmp_path / "counts.npy", COUNTS)
    options = {"preprocess": RECIPE, "checkpoint": tmp_path / "fit.ckpt"}
    with pytest.raises(KeyboardInterrupt):
        streampca.fit(path, 3, progress=stop, **options)
    pca = streampca.fit(path, 3, **options)
    assert pca.info_.passes <= 1
    assert_accurate(pca, logs(COUNTS, median_of(COUNTS)))


def test_what_has_no_single_median_is_refused():
    with pytest.raises(streampca.OptionError, match="Give a number"):
        streampca.StreamingPCA(3, preprocess=RECIPE).partial_fit(COUNTS)
    for call in (streampca.fit, streampca.stats):
        with pytest.raises(streampca.OptionError, match="Give a number"):
            call(iter([COUNTS]), preprocess=RECIPE)
        with pytest.raises(streampca.DataError, match="positive total"):
            call(0 * COUNTS, preprocess=RECIPE)
    first, second = (streampca.fit(each, 3, preprocess=RECIPE) for each in (COUNTS, 2 * COUNTS))
    with pytest.raises(streampca.DataError, match="differ in the median total"):
        streampca.merge([first, second])
    assert total_of(streampca.merge([first, first])) == total_of(first)
