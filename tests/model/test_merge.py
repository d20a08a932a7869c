"""Models of shards merge into the model of all the rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_accurate, assert_within_bound, planted
from streaming import assert_same_bits, cuts, drifting, fed, seeds, split, with_gaps

import streampca
from streampca import DataError, OptionError, StreamingPCA, merge


def merged_at_random(models, seed):
    rng, models = np.random.default_rng(seed), list(models)
    while len(models) > 1:
        count = rng.integers(2, len(models) + 1)
        models.append(merge([models.pop(rng.integers(len(models))) for _ in range(count)]))
    return models[0]


@given(cuts(300), seeds, st.booleans(), st.booleans(), st.sampled_from(["auto", "incremental"]))
def test_any_tree_of_merges_is_exact(places, seed, center, scale, solver):
    data, options = drifting(300, 10, seed) + 1e6 * center, {"center": center, "scale": scale}
    models = [fed([shard], 6, solver=solver, **options) for shard in split(data, places)]
    pca = merged_at_random([*models, StreamingPCA(6, **options)], seed)
    assert_accurate(pca, data, **options)
    assert pca.n_samples_seen_ == 300


@given(cuts(900), seeds, st.integers(4, 12))
def test_any_tree_of_truncated_models_stays_within_the_bound(places, seed, size):
    data = drifting(900, 40, seed)
    models = [
        fed([shard], 4, solver="incremental", sketch_size=size) for shard in split(data, places)
    ]
    pca = merged_at_random(models, seed)
    assert_within_bound(pca, data)
    assert 0 < pca.info_.variance_error_bound < pca.explained_variance_[0]


@pytest.mark.parametrize("missing", ["error", "drop_samples", "drop_features"])
@given(cuts(120), seeds, st.sampled_from([None, 4]))
def test_gaps_are_settled_across_models(missing, places, seed, size):
    data, rows, columns = with_gaps(drifting(120, 9, seed), missing, seed)
    options = {"missing": missing, "sketch_size": size, "solver": "incremental" if size else "auto"}
    pca = merged_at_random([fed([shard], 3, **options) for shard in split(data, places)], seed)
    (assert_within_bound if size else assert_accurate)(pca, data[np.ix_(rows, columns)])
    np.testing.assert_array_equal(pca.feature_mask_, columns)
    assert (pca.n_samples_seen_, pca.info_.dropped_samples) == (rows.sum(), 118 - rows.sum())


@pytest.mark.parametrize("size", [None, 5, 12])
@pytest.mark.parametrize("weights", [(3, 1, 2), (0, 1, 1), (1, 0, 0), (0, 0, 2)])
def test_a_weight_repeats_a_models_rows(weights, size):
    shards = [planted(100, 12, seed=at, offset=at) for at in range(3)]
    options = {"solver": "incremental", "sketch_size": size} if size else {}
    pca = merge([streampca.fit(shard, 3, **options) for shard in shards], weights)
    repeated = np.vstack([np.tile(s, (n, 1)) for s, n in zip(shards, weights, strict=True)])
    (assert_within_bound if size == 5 else assert_accurate)(pca, repeated)


def test_repeated_merging_forgets_the_past():
    days, recent = split(drifting(600, 8, 0), [100, 200, 300, 400, 500]), StreamingPCA(3)
    for day in days:
        recent = merge([recent, streampca.fit(day, 3)], weights=[0.5, 1])
    data, weights = np.vstack(days), np.repeat(0.5 ** np.arange(5, -1, -1), 100)
    expected = np.linalg.eigvalsh(np.cov(data.T, aweights=weights))[::-1]
    np.testing.assert_allclose(recent.explained_variance_, expected[:3], rtol=1e-10)


@pytest.mark.parametrize("solver", ["covariance", "incremental"])
def test_the_inputs_are_unchanged_and_share_nothing_with_the_result(solver):
    shards = split(planted(300, 70), [100, 200])
    models = [fed([shard], 3, solver=solver) for shard in shards[:2]]
    before = [fed([shard], 3, solver=solver) for shard in shards[:2]]
    for result in (merge(models, [0.5, 2]), merge(models[:1])):
        result.partial_fit(shards[2])
    for model, old in zip(models, before, strict=True):
        assert_same_bits(model.partial_fit(shards[2]), old.partial_fit(shards[2]))


def test_fitted_saved_and_streamed_models_merge_and_go_on(tmp_path, both_routes):
    data = planted(4000, 20, dtype=np.float32)
    shards = split(data, [1500, 3000, 3500])
    streampca.fit(shards[0], 3).save(tmp_path / "model.h5")
    models = [
        streampca.load(tmp_path / "model.h5"),
        streampca.fit(shards[1], 3),
        fed(shards[2:3], 3),
    ]
    assert_accurate(merge(iter(models)).partial_fit(shards[3]), data)


@pytest.mark.parametrize(
    "option",
    [
        {"n_components": 4},
        {"center": False},
        {"scale": True},
        {"whiten": True},
        {"ddof": 0},
        {"missing": "drop_samples"},
        {"preprocess": "l2"},
        {"features": [0, 1, 2, 3]},
        {"feature_factor": np.arange(1.0, 7)},
        {"solver": "incremental"},
    ],
)
def test_other_options_are_refused_by_name(option):
    data = planted(50, 6)
    other = streampca.fit(data, **{"n_components": 3, **option})
    with pytest.raises(ValueError, match=f"models 0 and 2 differ in {next(iter(option))}"):
        merge([streampca.fit(data, 3), streampca.fit(data, 3), other])


def test_other_sketches_are_refused():
    models = [fed([planted(50, 9)], 3, solver="incremental", sketch_size=size) for size in (4, 5)]
    with pytest.raises(OptionError, match="models 1 and 2 differ in sketch_size: 4 and 5"):
        merge([StreamingPCA(3), *models])


def test_other_features_are_refused():
    data = planted(50, 3)
    plain, first, second = (
        streampca.fit(each, 2)
        for each in (data, *(pd.DataFrame(data, columns=list(names)) for names in ("abc", "acb")))
    )
    with pytest.raises(DataError, match=r"shapes \(3,\) and \(4,\)"):
        merge([plain, streampca.fit(planted(50, 4), 2)])
    with pytest.raises(DataError, match="models 1 and 2 differ in features: they have 'b' and 'c'"):
        merge([plain, first, second])
    assert list(merge([plain, first]).feature_names_in_) == list("abc")


def test_a_feature_that_one_model_lacks_is_a_gap():
    data = planted(50, 4)
    with pytest.raises(DataError, match="model 1, feature 2 is missing"):
        merge([streampca.fit(data, 2), streampca.fit(data * [1, 1, np.nan, 1], 2)])


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"solver": "krylov"}, "krylov"),
        ({"scale": True, "clip": 2}, "clip"),
        ({"missing": "mean"}, "filled"),
    ],
)
def test_a_model_without_state_says_why(options, reason):
    data = planted(50, 6)
    data[0, 0] = np.nan if "missing" in options else 0
    pca = streampca.fit(data, 2, **options)
    with pytest.raises(OptionError, match=f"cannot be merged, because .*{reason}"):
        merge([pca, pca])


@pytest.mark.parametrize(
    "weights", [[1], [1, -1], [0, 0], [1, np.nan], [1, np.inf], "ab", 1, [1, None]]
)
def test_bad_weights_are_refused(weights):
    pca = streampca.fit(planted(20, 3))
    with pytest.raises(OptionError, match="2 finite numbers"):
        merge([pca, pca], weights)


@pytest.mark.parametrize("models", [[], ["model.h5"], StreamingPCA(), None])
def test_only_models_are_merged(models):
    with pytest.raises(OptionError, match="list of one or more"):
        merge(models)
