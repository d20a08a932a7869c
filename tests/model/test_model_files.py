"""Model files: the same model comes back, and no mishap costs an existing file."""

import copy
import errno
import io
import os
import pickle
import shutil
from contextlib import suppress
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from reference import assert_accurate, assert_within_bound, planted, residuals
from streaming import agrees, assert_same_bits, fed, flipping, sloped, unsealed, with_gaps

import streampca
from streampca import (
    DataError,
    OptionError,
    OutputExistsError,
    ReadError,
    StreamingPCA,
    StreamPCAError,
    load,
)
from streampca.model.files import is_model_file

RELEASED = Path(__file__).parents[1] / "data"
DATA = np.abs(planted(400, 12))

CONTINUABLE = [
    {},
    {"n_components": None, "center": False, "ddof": 0},
    {"n_components": 0.9, "whiten": True, "scale": True, "ddof": 0.5},
    {"n_components": 3, "features": [1, 4, 5, 9], "feature_factor": np.arange(12.0)},
    {"n_components": 3, "preprocess": [{"normalize_total": 10}, "log1p", "l2"]},
    {"n_components": 3, "solver": "incremental", "sketch_size": 5},
]
FINAL = [
    {"n_components": 3, "solver": "krylov", "tol": 1e-7, "max_passes": 30, "random_state": 2**70},
    {"n_components": 3, "solver": "gram"},
    {"n_components": 3, "scale": True, "clip": 1.5},
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.h5"


def reloaded(pca, path, **options):
    pca.save(path, **options)
    return load(path)


@pytest.mark.parametrize("state", [True, False])
@pytest.mark.parametrize("options", CONTINUABLE + FINAL)
def test_a_loaded_model_gives_the_same_bits(options, state, path):
    pca = streampca.fit(DATA, **options)
    loaded = reloaded(pca, path, state=state)
    assert_same_bits(loaded, pca)
    np.testing.assert_array_equal(loaded.info_.residuals, pca.info_.residuals)
    scores = pca.transform(DATA)
    np.testing.assert_array_equal(loaded.transform(DATA), scores)
    np.testing.assert_array_equal(loaded.inverse_transform(scores), pca.inverse_transform(scores))
    assert loaded.changed_options().keys() == pca.changed_options().keys()
    assert_same_bits(loaded.fit(DATA[:200]), pca.fit(DATA[:200]))


@pytest.mark.parametrize("options", CONTINUABLE)
def test_a_loaded_model_goes_on(options, path):
    pca = streampca.fit(DATA[:200], **options)
    loaded = reloaded(pca, path)
    assert_same_bits(loaded.partial_fit(DATA[200:]), pca.partial_fit(DATA[200:]))


@pytest.mark.parametrize("size", [None, 5, 12])
@pytest.mark.parametrize("missing", ["error", "drop_samples", "drop_features"])
def test_a_stream_may_be_saved_after_any_batch(missing, size, path):
    data, rows, columns = with_gaps(DATA, missing, 0)
    options = {"solver": "incremental", "sketch_size": size} if size else {}
    pca = StreamingPCA(3, missing=missing, **options)
    pca = reloaded(pca.partial_fit(data[:0]), path)
    for batch in np.split(data, [1, 2, 100, 170]):
        pca = reloaded(pca.partial_fit(batch), path)
    (assert_within_bound if size == 5 else assert_accurate)(pca, data[np.ix_(rows, columns)])
    assert (pca.info_.missing_samples, pca.info_.dropped_samples) == (2, 398 - rows.sum())


def test_rows_of_weight_zero_alone_can_be_saved(path):
    pca = reloaded(StreamingPCA(3).partial_fit(DATA[:5], sample_weight=np.zeros(5)), path)
    assert_accurate(pca.partial_fit(DATA[5:]), DATA[5:])


def test_without_state_a_file_is_smaller_and_final(path):
    pca = streampca.fit(planted(300, 200), 2)
    pca.save(path)
    size = path.stat().st_size
    loaded = reloaded(pca, path, state=False)
    assert path.stat().st_size < size - 8 * 200**2
    for more in (lambda: loaded.partial_fit(np.ones((1, 200))), lambda: streampca.merge([loaded])):
        with pytest.raises(OptionError, match="state=False"):
            more()


def test_there_must_be_something_to_save(path):
    with pytest.raises(streampca.NotFittedError):
        StreamingPCA().save(path)
    with pytest.raises(streampca.NotFittedError):
        fed([DATA[:1]]).save(path, state=False)
    with pytest.raises(OptionError, match="callable"):
        streampca.fit(DATA, preprocess=np.sqrt).save(path)
    assert not list(path.parent.iterdir())


def test_names_are_kept(path):
    frame = pd.DataFrame(DATA[:, :5], columns=["a/b", "β", "", '"x"', "long " * 20_000])
    pca = streampca.fit(frame, 2, features=["β", "", "a/b"])
    loaded = reloaded(pca, path)
    assert list(loaded.feature_names_in_) == list(frame.columns)
    np.testing.assert_array_equal(loaded.transform(frame.iloc[:, 2::-1]), pca.transform(frame))
    assert_same_bits(loaded.fit(frame.iloc[:, ::-1]), pca.fit(frame.iloc[:, ::-1]))


@pytest.mark.parametrize("name", ["a\0b", "\udc80"])
def test_a_name_that_hdf5_cannot_hold_is_refused(name, path):
    frame = pd.DataFrame(DATA[:, :2], columns=pd.Index(["a", name], object))
    with pytest.raises(DataError, match="rename"):
        streampca.fit(frame).save(path)
    assert not list(path.parent.iterdir())


def test_coordinates_are_kept(path):
    coords = {
        "lead": np.arange(3).astype("m8[h]").astype("m8[ns]"),
        "lat": ("lat", np.float32([-30, 0, 30, 60]), {"units": "degrees_north"}),
        "land": (("lead", "lat"), np.eye(3, 4, dtype=bool)),
        "issued": ("lead", pd.date_range("2020-01-01", periods=3)),
    }
    field = xr.DataArray(DATA.reshape(400, 3, 4), coords, ("time", "lead", "lat"))
    pca = streampca.fit(field, 2, sample_axes="time")
    loaded = reloaded(pca, path)
    xr.testing.assert_identical(loaded.components_labeled(), pca.components_labeled())
    with pytest.raises(DataError, match="lat"):
        loaded.transform(field[:, :, ::-1])


def test_a_coordinate_of_objects_still_matches_its_data(path):
    field = xr.DataArray(DATA, {"band": pd.interval_range(0, 12).astype(object)}, ("time", "band"))
    pca = streampca.fit(field, 2)
    loaded = reloaded(pca, path)
    np.testing.assert_array_equal(loaded.transform(field), pca.transform(field))


@pytest.mark.parametrize("options", CONTINUABLE + FINAL)
def test_any_hdf5_reader_can_compute_the_scores(options, path):
    frame = pd.DataFrame(DATA, columns=list("abcdefghijkl"))
    pca = streampca.fit(frame, **{**options, "preprocess": None})
    pca.save(path)
    with h5py.File(path) as file:
        values = np.clip(DATA, *file["bounds"]) if "bounds" in file else DATA
        scaled = (values - file["shift"] - file["remainder"]) * file["multiplier"]
        scores = scaled @ file["components"][:].T * file["whitening"]
        assert list(file["features/names"].asstr()) == list(frame.columns)
        assert file["info"].attrs["solver"] == pca.info_.solver
        items = [file]
        file.visititems(lambda _, item: items.append(item))
        types = [item.attrs.get_id(name).get_type() for item in items for name in item.attrs]
        types += [item.id.get_type() for item in items if isinstance(item, h5py.Dataset)]
        plain = {h5py.h5t.INTEGER, h5py.h5t.FLOAT, h5py.h5t.STRING}
        assert {each.get_class() for each in types} == plain  # so no enum, and no pickle
    np.testing.assert_allclose(scores, pca.transform(DATA), atol=1e-12)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
@pytest.mark.parametrize("options", [*CONTINUABLE, {"preprocess": np.sqrt}])
def test_a_copy_goes_on_by_itself(options, duplicate):
    batches = np.split(DATA, [100, 110])
    pca = fed(batches[:2], **options)
    twin = duplicate(pca)
    assert_same_bits(twin, pca)
    twin, whole = twin.partial_fit(batches[2]), fed(batches, **options)
    # A copy has multiplied the rows that were waiting, which for a sketch is one more truncation.
    slack = twin.info_.variance_error_bound
    np.testing.assert_allclose(twin.explained_variance_, whole.explained_variance_, 1e-10, slack)
    assert twin.n_samples_seen_ == len(DATA)
    assert_same_bits(pca, fed(batches[:2], **options))
    assert duplicate(StreamingPCA(7)).n_components == 7


def test_only_a_model_is_replaced_unasked(path):
    pca = streampca.fit(DATA, 3)
    with h5py.File(path, "w") as file:
        file["x"] = DATA
    text = path.with_suffix(".txt")
    text.write_text("notes")
    for target in (path, text):
        before = target.read_bytes()
        with pytest.raises(OutputExistsError, match="overwrite=True"):
            pca.save(target)
        assert target.read_bytes() == before
        assert_same_bits(reloaded(pca, target, overwrite=True), pca)
    assert reloaded(streampca.fit(DATA, 2), path).n_components_ == 2
    with pytest.raises(OutputExistsError):
        pca.save(path.parent, overwrite=True)


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "full"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_old_file(failure, path, monkeypatch):
    def fail(descriptor):
        raise failure

    streampca.fit(DATA, 3).save(path)
    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        streampca.fit(DATA, 2).save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_truncated_file_is_refused(path):
    streampca.fit(DATA, 3).save(path)
    whole = path.read_bytes()
    for length in (0, 5, 2000, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(ReadError, match=r"model\.h5 .* truncated"):
            load(path)


def test_a_flipped_bit_in_an_array_is_noticed(path):
    pca = streampca.fit(DATA, 3)
    pca.save(path)
    content = bytearray(path.read_bytes())
    content[content.index(pca.components_.tobytes()) + 3] ^= 1
    path.write_bytes(content)
    with pytest.raises(ReadError, match="damaged"):
        load(path)


@pytest.mark.parametrize("resized", [False, True])
@pytest.mark.parametrize(
    "name",
    [
        "components",
        "mean",
        "whitening",
        "features/selected",
        "state/summary/scatter",
        "state/present",
    ],
)
def test_an_absent_or_misshapen_array_is_refused(name, resized, path):
    streampca.fit(DATA, 3).save(path)
    with h5py.File(unsealed(path), "r+") as file:
        values = file[name][..., :-1]
        del file[name]
        if resized:
            file[name] = values
    with pytest.raises(ReadError, match=name.split("/")[-1]):
        load(path)


def test_foreign_and_newer_files_are_refused(path):
    pca = streampca.fit(DATA, 3)
    with pytest.raises(FileNotFoundError, match=r"model\.h5"):
        load(path)
    path.write_bytes(pickle.dumps(pca))
    for foreign in (path, path.parent):
        with pytest.raises(ReadError, match="not a streampca model"):
            load(foreign)
    h5py.File(path, "w").close()
    with pytest.raises(ReadError, match="HDF5 file, but not a streampca model"):
        load(path)
    pca.save(path, overwrite=True)
    with h5py.File(unsealed(path), "r+") as file:
        file.attrs["format_version"] = 3
    with pytest.raises(ReadError, match=r"format 3.*upgrade"):
        load(path)


def test_any_flipped_bit_is_an_error(path):
    streampca.fit(pd.DataFrame(DATA, columns=list("abcdefghijkl")), 3).save(path)
    for at in flipping(path, 300):
        with pytest.raises(ReadError, match="damaged"):
            load(path)
        assert is_model_file(path) == (at >= len("streampca-model "))


def _arrays(value):
    """All those that a pickle of it holds."""
    found = []

    class Finder(pickle.Pickler):
        def persistent_id(self, item):
            if isinstance(item, np.ndarray):
                found.append(item)

    Finder(io.BytesIO()).dump(value)
    return found


def _assert_no_row(arrays, data):
    """No stored vector lies along a sample, as it is or less the mean."""
    rows = np.vstack([data, data - data.mean(axis=0)])
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    stored = np.vstack([a for a in arrays if a.shape[-1:] == data.shape[1:] and a.dtype == float])
    assert (np.abs(stored @ rows.T) <= 0.99 * np.linalg.norm(stored, axis=1, keepdims=True)).all()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("rows", [20, 100])
@pytest.mark.parametrize("solver", ["covariance", "incremental", "krylov", "gram"])
def test_neither_a_pickle_nor_a_file_holds_a_sample(solver, rows, streamed, path):
    data = np.random.default_rng(0).standard_normal((rows, 90))
    data[:, :5] = 0  # where a QR decomposition would leave the first rows as they are
    options = {"solver": solver, "sketch_size": 90 if solver == "incremental" else None}
    pca = streampca.fit(data, 3, **options)
    if streamed and solver in ("covariance", "incremental"):
        pca = fed(np.split(data, 10), 3, **options)
    _assert_no_row(_arrays(pca), data)
    pca.save(path)
    with h5py.File(path) as file:
        items = []
        file.visititems(lambda _, item: items.append(item))
        _assert_no_row([item[...] for item in items if isinstance(item, h5py.Dataset)], data)


@pytest.mark.parametrize("scale", [False, True])
def test_a_model_of_few_rows_goes_on_from_its_file(scale, path):
    data = planted(60, 200) * np.logspace(-8 * scale, 8 * scale, 200)
    pca = streampca.fit(data[:30], 3, scale=scale)
    loaded = reloaded(pca, path)
    merged = streampca.merge([loaded, fed([data[30:]], 3, scale=scale)])
    assert_same_bits(loaded.partial_fit(data[30:]), pca.partial_fit(data[30:]))
    for model in (loaded, merged):
        assert_accurate(model, data, scale=scale)


def released_rows():
    """Integer arithmetic, so that every NumPy release gives the rows behind the stored models."""
    row, column = np.ogrid[:600, :12]
    return ((row * (7 * column + 3) + row * row // (column + 2)) % (11 + 9 * column)).astype(float)


# Files that a release wrote must open in all later ones: add to these, and never write them again.


def test_a_covariance_model_of_format_1_loads_whole_and_goes_on(tmp_path):
    data, names = released_rows(), [f"gene {at}" for at in range(12)]
    pca = load(shutil.copy(RELEASED / "covariance-format-1.h5", tmp_path))
    assert list(pca.feature_names_in_) == names
    assert (pca.n_components, pca.scale, pca.whiten, pca.preprocess) == (3, True, True, ("log1p",))
    assert (pca.missing, pca.n_samples_seen_, pca.info_.solver) == (
        "drop_samples",
        400,
        "covariance",
    )
    assert_accurate(pca, np.log1p(data[:400, 1:]), scale=True)
    frame = pd.DataFrame(data, columns=names).iloc[:, ::-1]
    np.testing.assert_allclose(np.cov(pca.transform(frame[:400]).T), np.eye(3), atol=1e-10)
    assert_accurate(pca.partial_fit(frame[400:]), np.log1p(data[:, 1:]), scale=True)


def test_an_incremental_model_of_format_1_loads_whole_and_goes_on(tmp_path):
    data, factor = released_rows(), np.repeat([0.5, 1, 2], 4)
    pca = load(shutil.copy(RELEASED / "incremental-format-1.h5", tmp_path))
    maps = pca.components_labeled()
    assert (maps.dims, maps.lat.attrs) == (("component", "lat", "lon"), {"units": "degrees_north"})
    assert (maps.lat.values.tolist(), maps.lon.values.tolist()) == ([-30, 0, 30], [0, 90, 180, 270])
    assert (pca.sketch_size, pca.n_samples_seen_, pca.info_.solver) == (6, 400, "incremental")
    assert_within_bound(pca, data[:400], factor=factor)
    scores = ((data - data[:400].mean(axis=0)) * factor) @ pca.components_.T
    np.testing.assert_allclose(pca.transform(data), scores, atol=1e-10)
    assert 0 < pca.info_.variance_error_bound < pca.explained_variance_[0]
    assert_within_bound(pca.partial_fit(data[400:].reshape(-1, 3, 4)), data, factor=factor)


def test_shares_in_a_model_of_format_1_keep_their_divisor(path):
    data = released_rows()[:400]
    pca = load(RELEASED / "shares-format-1.h5")  # of 300 rows, each of weight 0.01
    pca.partial_fit(data[300:], sample_weight=np.full(100, 0.01))
    for model in (pca, reloaded(pca, path)):
        np.testing.assert_allclose(model.var_, data.var(axis=0) * 4 / (4 - 1))


@pytest.mark.parametrize("solver", ["covariance", "incremental"])
def test_an_empty_stream_of_format_1_goes_on(solver):
    pca = load(RELEASED / f"empty-{solver}-format-1.h5")
    assert_accurate(pca.partial_fit(released_rows()), released_rows())


def released_table():
    table = pd.DataFrame(released_rows(), columns=[f"gene {at}" for at in range(12)])
    return table.assign(site=np.array(["a", "b", "c"])[np.arange(600) // 170 % 3], day=range(600))


def test_a_model_of_format_2_with_effects_loads_whole_and_goes_on():
    pca, table = load(RELEASED / "effects-format-2.h5"), released_table()  # of the first 400 rows
    assert (pca.groups, pca.covariates, pca.scale) == ("site", ("day",), True)
    left = residuals(released_rows()[:400], table.site[:400], table.day[:400])
    assert_accurate(pca, left, scale=True)
    scores = left / pca.scale_ @ pca.components_.T
    np.testing.assert_allclose(pca.transform(table[:400]), scores, atol=1e-10)
    pca.partial_fit(table[400:])
    assert_accurate(pca, residuals(released_rows(), table.site, table.day), scale=True)


def test_other_models_of_format_2_load_whole_and_go_on():
    data = released_rows()
    counts = load(RELEASED / "poisson-format-2.h5").partial_fit(data[400:])
    roots = np.sqrt(np.outer(data.sum(axis=1), data.sum(axis=0)))
    assert_accurate(counts, data / np.where(roots > 0, roots, 1), center=False)
    sketch = load(RELEASED / "incremental-format-2.h5")
    assert_within_bound(sketch, data[:400])
    assert_within_bound(sketch.partial_fit(data[400:]), data)


def test_model_file_with_a_flipped_bit_in_an_attribute(tmp_path):
    X, path = sloped(4321, 6, offset=5), tmp_path / "m.h5"
    streampca.fit(X, 3).save(path)
    whole, count = path.read_bytes(), np.float64(4321).tobytes()
    places = [at for at in range(len(whole)) if whole.startswith(count, at)]
    assert places, "the sum of the weights is stored another way"
    for at in places:
        path.write_bytes(whole[: at + 6] + bytes([whole[at + 6] ^ 0x10]) + whole[at + 7 :])
        with suppress(StreamPCAError):
            agrees(streampca.load(path).partial_fit(X[:50]), np.vstack([X, X[:50]]))


def test_small_model_makes_a_small_file(tmp_path):
    streampca.fit(sloped(120, 3480), 10).save(tmp_path / "m.h5")
    assert (tmp_path / "m.h5").stat().st_size < 10e6  # the data is 3.3 MB
