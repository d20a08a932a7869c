"""Batches give the answer that the whole array gives, and a bad one changes nothing."""

import copy
import pickle

import dask.array as da
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_accurate, assert_within_bound, planted
from scipy import sparse
from streaming import assert_same_bits, cuts, drifting, fed, seeds, split, with_gaps

import streampca
from streampca import DataError, NotFittedError, OptionError, StreamingPCA
from streampca.model import streams

SOLVERS = ["covariance", "incremental"]
FORMS = [np.asarray, np.asfortranarray, sparse.csr_array, sparse.csc_matrix, pd.DataFrame]


def add_in_any_form(pca, data, weights, places, rng):
    for rows in split(rng.permutation(len(data)), places):
        batch = FORMS[rng.integers(len(FORMS))](data[rows])
        pca.partial_fit(batch, **({} if weights is None else {"sample_weight": weights[rows]}))
    return pca


@given(cuts(300), seeds, st.booleans(), st.booleans(), st.booleans(), st.sampled_from(SOLVERS))
def test_any_split_in_any_order_is_exact(places, seed, weighted, center, scale, solver):
    rng, data = np.random.default_rng(seed), drifting(300, 12, seed)
    weights = rng.integers(0, 4, 300) if weighted else None
    pca = StreamingPCA(8, solver=solver, center=center, scale=scale)
    add_in_any_form(pca, data, weights, places, rng)
    repeated = np.repeat(data, weights, axis=0) if weighted else data
    assert_accurate(pca, repeated, center=center, scale=scale)
    np.testing.assert_allclose(pca.mean_, repeated.mean(axis=0))
    np.testing.assert_allclose(pca.var_, repeated.var(axis=0, ddof=1))
    assert (pca.n_samples_seen_, pca.info_.variance_error_bound) == (300, 0)


@given(cuts(900), seeds, st.booleans(), st.booleans(), st.integers(4, 12))
def test_a_truncated_stream_stays_within_its_bound(places, seed, weighted, shuffled, size):
    rng, data = np.random.default_rng(seed), drifting(900, 40, seed)
    weights = rng.integers(0, 4, 900) if weighted else np.ones(900, int)
    pca = StreamingPCA(4, solver="incremental", sketch_size=size)
    if shuffled:
        add_in_any_form(pca, data, weights, places, rng)
    else:
        pca.fit(iter(split(data, places)), sample_weight=weights)
    assert_within_bound(pca, np.repeat(data, weights, axis=0))
    assert 0 < pca.info_.variance_error_bound < pca.explained_variance_[0]


@pytest.mark.parametrize("missing", ["error", "drop_samples", "drop_features"])
@given(cuts(120), seeds, st.sampled_from([None, 4]))
def test_gaps_are_settled_as_in_the_whole(missing, places, seed, size):
    data, rows, columns = with_gaps(drifting(120, 9, seed), missing, seed)
    pca = StreamingPCA(3, missing=missing, sketch_size=size, solver=SOLVERS[bool(size)])
    add_in_any_form(pca, data, None, places, np.random.default_rng(seed))
    (assert_within_bound if size else assert_accurate)(pca, data[np.ix_(rows, columns)])
    np.testing.assert_array_equal(pca.feature_mask_, columns)
    info = pca.info_
    assert (pca.n_samples_seen_, info.missing_samples, info.missing_features) == (rows.sum(), 2, 1)
    assert info.dropped_samples == 118 - rows.sum()
    assert info.dropped_features == 8 - columns.sum()


def test_filling_with_the_mean_is_refused_only_once_there_is_a_gap():
    data, rows, columns = with_gaps(planted(100, 6), "error", 0)
    pca = fed(split(data, [1, 40]), 3, missing="mean")
    assert_accurate(pca, data[np.ix_(rows, columns)])
    batch = data[rows][:5]
    batch[3, columns.argmax()] = np.nan
    for form in (np.asarray, sparse.csr_array):
        with pytest.raises(DataError, match=r"row 3, feature \d is missing.*known only at the end"):
            pca.partial_fit(form(batch))


@pytest.mark.parametrize("dtype", ["u1", "i2", "i8", "?", "f2", "f4", ">f4", ">f8", "longdouble"])
def test_every_real_dtype(dtype, both_routes):
    data = np.random.default_rng(0).integers(0, 2 if dtype == "?" else 256, (700, 5)).astype(dtype)
    assert_accurate(fed(split(data, [1, 2, 300]), None), data)


@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize(("dtype", "offset"), [("f4", 1e4), ("f8", 1e12)])
def test_an_offset_costs_no_digits(solver, dtype, offset):
    data = planted(2000, 8, offset=offset, dtype=dtype)
    assert_accurate(fed(np.array_split(data, 150), None, solver=solver), data)


def test_a_long_stream_through_the_compiled_kernels(monkeypatch):
    monkeypatch.setattr(streams, "COMPILED_WORK", 0)
    data = planted(3000, 300, dtype=np.float32) * (
        np.random.default_rng(0).random((3000, 300)) < 0.1
    )
    first, second, third = split(data, [100, 2600])
    pca = copy.deepcopy(fed([first, second], 5))
    assert_accurate(pca.partial_fit(sparse.csr_array(third)), data)
    assert pca.info_.precision == "float64"


def test_a_sketch_as_wide_as_the_data_keeps_tiny_singular_values():
    rng = np.random.default_rng(0)
    left = rng.standard_normal((3000, 13))
    left = np.linalg.qr(left - left.mean(axis=0))[0]
    singular = np.logspace(0, -12, 13)
    data = (left * singular) @ np.linalg.qr(rng.standard_normal((13, 13)))[0]
    for size in (13, 40):
        pca = fed(np.array_split(data, 77), None, solver="incremental", sketch_size=size)
        np.testing.assert_allclose(pca.singular_values_, singular, rtol=1e-3)
        assert pca.info_.variance_error_bound == 0


def test_after_100_000_updates_the_basis_is_orthonormal_and_the_state_no_larger():
    data, sizes = planted(100_000, 16), []
    pca = StreamingPCA(4, solver="incremental", sketch_size=8)
    for at in range(len(data)):
        pca.partial_fit(data[at : at + 1])
        if at % 5000 == 0:
            sizes.append(len(pickle.dumps(pca)))
    np.testing.assert_allclose(pca.components_ @ pca.components_.T, np.eye(4), atol=1e-13)
    assert_within_bound(pca, data)
    assert max(sizes) < 8 * 16 * 400  # a few hundred rows


def test_a_covariance_does_not_grow_with_calls():
    batch, pca, sizes = planted(1000, 64), StreamingPCA(4), []
    for _ in range(1500):
        pca.partial_fit(batch[:700])
        sizes.append(len(pickle.dumps(pca)) if len(sizes) % 50 == 0 else 0)
    assert max(sizes) < 8 * 64 * 9000  # at most the rows that are collected before a product


def test_auto_truncates_only_wide_streams():
    assert fed([planted(20, 100)], 3).info_.solver == "covariance"
    wide = planted(20, 6000)
    pca = fed(split(wide, [7]), 3)
    assert (
        pca.info_.solver == streampca.plan(streampca.open(iter([wide])), 3).solver == "incremental"
    )
    assert_accurate(pca, wide)


@pytest.mark.parametrize("solver", SOLVERS)
def test_looking_at_a_model_changes_no_later_bit(solver, tmp_path):
    batches = split(drifting(20_000, 12, 0), [1, 9, 30, 300, 350, 9000, 9050])
    quiet, watched = (StreamingPCA(3, solver=solver, sketch_size=5) for _ in range(2))
    for batch in batches:
        quiet.partial_fit(batch)
        watched.partial_fit(batch)
        repr(watched)
        watched.save(tmp_path / "model.h5")
        streampca.merge([watched, watched], [0.5, 1])
        pickle.dumps(watched)
        copy.copy(watched).partial_fit(batch)
    assert_same_bits(watched, quiet)


@pytest.mark.parametrize("solver", SOLVERS)
def test_the_caller_may_reuse_its_buffers(solver):
    data, weights = planted(600, 70), np.arange(600.0) % 3
    buffer, scales = np.empty((20, 70)), np.empty(20)
    pca, fresh = (StreamingPCA(3, solver=solver) for _ in range(2))
    for rows in np.split(np.arange(600), 30):
        buffer[:], scales[:] = data[rows], weights[rows]
        pca.partial_fit(buffer, sample_weight=scales).partial_fit(buffer)
        fresh.partial_fit(data[rows], sample_weight=weights[rows]).partial_fit(data[rows])
        np.testing.assert_array_equal(buffer, data[rows])
        buffer[:], scales[:] = np.nan, np.nan
    assert_same_bits(pca, fresh)


def test_an_iterable_is_the_same_as_a_loop():
    batches = split(planted(900, 70), [5, 5, 400, 420])
    looped = fed(batches, 3, solver="incremental")
    assert_same_bits(streampca.fit(iter(batches), 3, solver="incremental"), looped)
    resumed = fed(batches[:3], 3, solver="incremental").partial_fit(iter(batches[3:]))
    assert_same_bits(resumed, looped)


def test_too_few_rows_is_an_error_only_when_results_are_read():
    data, pca = planted(30, 50), StreamingPCA(20)
    for batch in split(data[:19], [0, 1, 10]):
        pca.partial_fit(batch)
        with pytest.raises(NotFittedError, match="usable"):
            pca.components_  # noqa: B018
    assert_accurate(pca.partial_fit(data[19:]), data)
    with pytest.raises(NotFittedError, match="n_components=20"):
        streampca.fit(iter([data[:5]]), 20)


def spoilt(value, rows=10):
    data = planted(rows, 6)
    data[-1, 2] = value
    return data


def torn_file(folder):
    store = zarr.create_array(folder / "torn.zarr", data=planted(400, 6), chunks=(100, 6))
    (folder / "torn.zarr/c/3/0").write_bytes(b"torn")
    return store


BAD = {
    "infinity": (lambda _: spoilt(np.inf), "row 9, feature 2 is inf"),
    "nan": (lambda _: spoilt(np.nan), "row 9, feature 2 is missing"),
    "masked": (lambda _: np.ma.masked_equal(spoilt(7), 7), "row 9, feature 2 is missing"),
    "overflow": (lambda _: spoilt(1e200), "overflow"),
    "complex": (lambda _: planted(10, 6) * 1j, "complex"),
    "text": (lambda _: planted(10, 6).astype(str), "text"),
    "not data": (lambda _: None, "not data"),
    "late in a large batch": (lambda _: spoilt(np.inf, 40_000), "row 39999"),
    "overflow in a large batch": (lambda _: spoilt(1e200, 40_000), "overflow"),
    "late in a sparse batch": (lambda _: sparse.csr_array(spoilt(np.nan, 9000)), "row 8999"),
    "in an iterable": (lambda _: iter([planted(9000, 6), spoilt(np.nan)]), "batch 1, row 9"),
    "width in an iterable": (lambda _: iter([planted(9, 6), planted(9, 7)]), "7 features"),
    "torn file": (torn_file, "torn.zarr"),
    "absent file": (lambda folder: folder / "absent.zarr", "absent.zarr"),
}
BAD_LATER = {
    "wider": (lambda _: planted(10, 7), "7 features, but the model has 6"),
    "transposed": (lambda _: planted(10, 6).T, "10 features"),
    "a feature vanishes": (lambda _: spoilt(np.nan, 1), "feature 2 is missing"),
    "and in a large batch": (lambda _: np.tile(spoilt(np.nan, 1), (40_000, 1)), "feature 2"),
}


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
@pytest.mark.parametrize("solver", SOLVERS)
@pytest.mark.parametrize("fault", BAD | BAD_LATER)
def test_a_bad_batch_leaves_the_model_as_it_was(fault, solver, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BATCH_VALUES", 100_000)
    make, message = (BAD | BAD_LATER)[fault]
    good = split(planted(300, 6), [150])
    pca = fed(good[:1], 3, solver=solver)
    with pytest.raises(streampca.StreamPCAError, match=message):
        pca.partial_fit(make(tmp_path))
    assert_same_bits(pca, fed(good[:1], 3, solver=solver))
    assert_same_bits(pca.partial_fit(good[1]), fed(good, 3, solver=solver))


@pytest.mark.filterwarnings("ignore:overflow", "ignore:invalid value")
@pytest.mark.parametrize("fault", BAD)
def test_a_bad_first_batch_does_not_fix_the_width(fault, tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "BATCH_VALUES", 100_000)
    make, message = BAD[fault]
    pca, good = StreamingPCA(3), planted(50, 9)
    with pytest.raises(streampca.StreamPCAError, match=message):
        pca.partial_fit(make(tmp_path))
    assert_same_bits(pca.partial_fit(good), fed([good], 3))


@pytest.mark.parametrize("weights", [[1, 2], [1, -1, 1], [1, np.nan, 1], np.ones((3, 2))])
def test_bad_weights_leave_the_model_as_it_was(weights):
    pca = fed([planted(50, 6)], 3)
    with pytest.raises(DataError, match="sample_weight"):
        pca.partial_fit(planted(3, 6), sample_weight=weights)
    assert_same_bits(pca, fed([planted(50, 6)], 3))


def test_an_error_in_the_callers_generator_undoes_the_call():
    def failing():
        yield planted(9000, 6)
        raise KeyboardInterrupt

    pca = fed([planted(50, 6)], 3)
    for method in (pca.fit, pca.partial_fit):
        with pytest.raises(KeyboardInterrupt):
            method(failing())
        assert_same_bits(pca, fed([planted(50, 6)], 3))


def test_columns_are_matched_by_name():
    frame = pd.DataFrame(planted(90, 4), columns=list("abcd"))
    pca = fed([frame[:30], frame[30:60][list("dcba")].assign(extra=1.0), frame[60:].to_numpy()], 3)
    with pytest.raises(DataError, match="lacks 1 of the features that are needed: 'd'"):
        pca.partial_fit(frame.rename(columns={"d": "e"}))
    assert_accurate(pca, frame.to_numpy())


def test_model_options_hold_for_every_batch():
    data = np.abs(planted(200, 12)).reshape(200, 3, 4)
    chosen, factor = np.arange(12) % 3 > 0, np.arange(1.0, 13)
    pca = StreamingPCA(3, features=chosen, feature_factor=factor, preprocess="log1p")
    pca.partial_fit(data[:50], sample_axes=0).partial_fit(data[50:199]).partial_fit(data[199])
    assert_accurate(pca, np.log1p(data.reshape(200, 12))[:, chosen], factor=factor[chosen])


@pytest.mark.parametrize("form", ["list", "zarr", "dask"])
def test_weights_and_samples_are_counted_along_an_iterable(form, tmp_path):
    rng, data = np.random.default_rng(0), planted(200, 6)
    weights, kept = rng.integers(0, 4, 200), rng.random(200) < 0.7
    zarr.create_array(tmp_path / "weights.zarr", data=weights, chunks=(32,))
    forms = {"list": weights.tolist(), "zarr": tmp_path / "weights.zarr"}
    given = forms.get(form, da.from_array(weights, 45))
    pca = streampca.fit(iter(split(data, [0, 1, 70, 70])), 3, sample_weight=given, samples=kept)
    assert_accurate(pca, np.repeat(data[kept], weights[kept], axis=0))


@pytest.mark.parametrize("length", [199, 201])
def test_weights_must_be_as_long_as_the_iterable(length):
    with pytest.raises(
        DataError, match=f"sample_weight has {length} rows, but the batches have 200"
    ):
        streampca.fit(iter(split(planted(200, 6), [70])), sample_weight=np.ones(length))


def test_progress_counts_the_rows_of_a_stream():
    reports, batches = [], split(planted(100, 6), [30])
    pca = streampca.fit(iter(batches), progress=lambda *report: reports.append(report))
    pca.partial_fit(batches[0], progress=lambda *report: reports.append(report))
    assert reports == [(30, None), (100, None), (100, 100), (30, 30)]


@pytest.mark.parametrize("solver", SOLVERS)
def test_a_file_continues_a_fitted_model(solver, tmp_path, both_routes):
    data = drifting(3000, 20, 1).astype(np.float32)
    zarr.create_array(tmp_path / "day1.zarr", data=data[:1000], chunks=(128, 20))
    with h5py.File(tmp_path / "day2.h5", "w") as file:
        file.create_dataset("x", data=data[1000:2990], chunks=(100, 7), compression="gzip")
    pca = streampca.fit(tmp_path / "day1.zarr", 3, solver=solver)
    pca.partial_fit(data[2990:]).partial_fit(str(tmp_path / "day2.h5"), n_jobs=2)
    assert_accurate(pca, data)
    assert pca.n_samples_seen_ == 3000


def test_the_error_of_float32_products_is_carried_on(as_large_job):
    data = planted(6000, 32, dtype=np.float32)
    pca = streampca.fit(data[:4000], 3, scale=True)
    pca.partial_fit(data[4000:])
    assert pca.info_.precision == "float32"
    assert_accurate(pca, data, scale=True)


def test_a_variance_that_the_carried_error_puts_in_doubt_is_not_returned(as_large_job, tmp_path):
    rng = np.random.default_rng(0)
    data = rng.standard_normal((4000, 32)).astype(np.float32)
    data[:, :3] *= 1000
    later = data[:10].copy()
    later[0, :3] = np.nan  # which leaves only the variances that are a million times smaller
    options = {"n_components": 3, "missing": "drop_features"}
    pca = streampca.fit(data, **options)
    assert pca.info_.precision == "float32"
    pca.partial_fit(later).save(tmp_path / "model.h5")
    for model in (pca, streampca.load(tmp_path / "model.h5"), streampca.merge([pca, pca])):
        with pytest.raises(streampca.PrecisionError, match='precision="float64"'):
            model.explained_variance_  # noqa: B018
    careful = streampca.fit(data, precision="float64", **options).partial_fit(later)
    assert_accurate(careful, np.vstack([data, later])[:, 3:])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"solver": "krylov"}, "krylov"),
        ({"solver": "gram"}, "gram"),
        ({"scale": True, "clip": 3}, "clip"),
        ({"scale": True, "solver": "incremental", "sketch_size": 4}, "truncated"),
    ],
)
def test_what_cannot_be_right_on_a_stream_is_refused(options, message):
    data = planted(100, 10)
    for pca in (StreamingPCA(2, **options), streampca.fit(data, 2, **options)):
        with pytest.raises(OptionError, match=message):
            pca.partial_fit(data)


def test_an_iterable_has_no_checkpoint(tmp_path):
    with pytest.raises(OptionError, match="checkpoint"):
        streampca.fit(iter([planted(9, 3)]), checkpoint=tmp_path / "fit.h5")


def test_auto_asks_for_no_more_components_than_the_sketch_keeps():
    assert fed([planted(100, 80)], solver="incremental", sketch_size=7).n_components_ == 7
    with pytest.raises(OptionError, match="sketch_size=7"):
        fed([planted(5, 6000)], sketch_size=7)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64", "int32"])
def test_pytorch_tensors_and_loaders(dtype):
    torch = pytest.importorskip("torch")
    tensor = torch.tensor(planted(300, 8)).to(getattr(torch, dtype))
    data = tensor.double().numpy().copy()
    tensor.requires_grad_(tensor.is_floating_point())
    assert_accurate(fed([tensor[:0], tensor[:1], tensor[1:] * 1], 3), data)
    for dataset in (tensor, torch.utils.data.TensorDataset(tensor)):
        loader = torch.utils.data.DataLoader(dataset, batch_size=64)
        pca = streampca.fit(loader, 3)
        assert_accurate(pca, data)
        np.testing.assert_allclose(pca.transform(loader), pca.transform(data), atol=1e-5)
