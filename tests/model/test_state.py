"""Interrupts, threads and shared arrays leave a model whole."""

import copy
import itertools
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from scipy import sparse
from streaming import agrees, assert_same_bits, fed, sloped

import streampca


def interrupted(call, at):
    """Runs `call` with Ctrl-C at the entry of streampca's function number `at`. Was it reached?"""
    calls = itertools.count()

    def trace(frame, event, _):
        if frame.f_globals.get("__name__", "").startswith("streampca") and next(calls) == at:
            raise KeyboardInterrupt

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.parametrize("rows", [300, 3000])
@pytest.mark.parametrize("solver", ["covariance", "incremental"])
def test_ctrl_c_takes_a_batch_whole_or_not_at_all(solver, rows):
    first, second = sloped(1000, 40, offset=5), 3 * sloped(rows, 40, seed=1, offset=5)
    for at in itertools.count():
        model = streampca.StreamingPCA(3, solver=solver, sketch_size=40).partial_fit(first)
        if not interrupted(lambda: model.partial_fit(second), at):  # noqa: B023
            break
        agrees(model, first if model.n_samples_seen_ == 1000 else np.vstack([first, second]))


def test_batches_from_several_threads():
    X, model = sloped(240_000, 60, offset=5), streampca.StreamingPCA(3)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.partial_fit, np.split(X, 400)))
    agrees(model, X)


def test_results_read_while_another_thread_adds_batches():
    X = sloped(12_000, 200, offset=5)
    for _ in range(10):
        model = streampca.StreamingPCA(3).partial_fit(X[:2000])
        with ThreadPoolExecutor(1) as pool:
            feeding = pool.submit(lambda: [model.partial_fit(b) for b in np.split(X[2000:], 20)])  # noqa: B023
            while not feeding.done():
                assert model.explained_variance_.all()
            feeding.result()
        agrees(model, X)


def test_results_cannot_be_changed_through_an_attribute():
    X = sloped(100, 4)
    model = streampca.fit(X, 2)
    before = model.transform(X)
    with suppress(ValueError):
        model.components_[:] = 0
    assert_allclose(model.transform(X), before)
    assert model.components_.any()


@pytest.mark.parametrize("solver", ["covariance", "incremental"])
@pytest.mark.parametrize("kind", ["sparse", "weighted", "gaps", "file", "iterable"])
def test_an_interrupted_batch_of_any_kind_can_be_given_again(kind, solver, tmp_path):
    earlier, rows = np.split(sloped(1230, 300), [600, 1200]), sloped(700, 300, seed=1)
    rows[5, 7] = np.nan if kind == "gaps" else 0
    np.save(tmp_path / "x.npy", rows)
    options = {"solver": solver, "sketch_size": 10, "missing": "drop_features"}

    def add(model):
        forms = {"sparse": sparse.csr_array(rows), "file": tmp_path / "x.npy"}
        batch = iter(np.split(rows, [240, 480])) if kind == "iterable" else forms.get(kind, rows)
        weights = {"sample_weight": np.arange(700) % 3} if kind == "weighted" else {}
        return model.partial_fit(batch, **weights)

    model, at = fed(earlier, 3, **options), 0
    while interrupted(lambda: add(model), at) and model.n_samples_seen_ == 1230:
        at += 1 + at // 16
    assert at > 20
    assert_same_bits(model, add(fed(earlier, 3, **options)))


@pytest.mark.parametrize("solver", ["covariance", "incremental"])
def test_whatever_a_thread_takes_from_a_model_is_of_whole_batches(solver, tmp_path):
    X = sloped(30_000, 40)
    model = fed([X[:500]], 3, solver=solver, sketch_size=40)

    def saved(model):
        model.save(tmp_path / "m.h5")
        return streampca.load(tmp_path / "m.h5")

    ways = [
        saved,
        copy.copy,
        lambda m: pickle.loads(pickle.dumps(m)),
        lambda m: streampca.merge([m]),
    ]
    with ThreadPoolExecutor(1) as pool:
        for batches in np.split(X[500:].reshape(-1, 500, 40), [15, 30, 45]):
            feeding = pool.submit(fed_to, model, batches)
            taken = [way(model) for way in ways]
            assert np.isfinite(model.transform(X[:9])).all()
            feeding.result()
            for each in taken:
                agrees(each, X[: each.n_samples_seen_])
    agrees(model, X)


def fed_to(model, batches):
    for batch in batches:
        model.partial_fit(batch)


def test_threads_may_begin_one_scikit_learn_estimator():
    from streampca.sklearn import IncrementalPCA

    X, model = sloped(8000, 30), IncrementalPCA(3)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(model.partial_fit, np.split(X, 8)))
    with pytest.raises(ValueError, match="NaN"):
        model.fit(np.full((9, 4), np.nan))
    agrees(model, X)


def test_an_iterable_may_read_the_model_but_not_feed_it():
    X = sloped(300, 5)
    model = fed([X[:100]], 2)
    model.partial_fit(b for b in np.split(X[100:], 2) if model.explained_variance_.all())
    with pytest.raises(streampca.OptionError, match="from within"):
        model.partial_fit(b for b in [X] if model.partial_fit(b))
    agrees(model, X)


def test_options_and_labels_are_the_models_own():
    X, mask, factor, depth = sloped(50, 4), np.arange(4) > 0, np.ones(4), np.arange(4.0)
    model = streampca.StreamingPCA(2, features=mask, feature_factor=factor)
    mask[1], factor[2], model.feature_factor[3], model.options.features[2] = False, 9, 9, False
    model.fit(xr.DataArray(X, {"depth": ("x", depth)}, ("time", "x")))
    depth[:] = 0
    agrees(model, X[:, 1:])
    assert list(model.components_labeled().depth) == [0, 1, 2, 3]
    model = streampca.StreamingPCA(preprocess={"normalize_total": 1})
    model.preprocess[0]["normalize_total"] = 2
    assert model.preprocess == ({"normalize_total": 1},)
