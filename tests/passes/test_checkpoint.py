"""`checkpoint=`: a fit that was stopped resumes, and only the same fit does."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass, fields
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest
import scipy.sparse
import zarr
from reference import assert_accurate, assert_within_bound, planted, residuals
from streaming import flipping, sloped, unsealed
from surroundings import store

import streampca
from streampca import StreamPCAError, estimator
from streampca.options import ModelOptions
from streampca.passes.checkpoint import Checkpoint
from streampca.passes.medians import Totals
from streampca.solvers import running as fitting
from streampca.solvers.schema import SCHEMA
from streampca.summaries.covariance import Covariance

TALL, WIDE = planted(3200, 48), planted(40, 4000)
GAPPY = np.where(np.random.default_rng(1).random(TALL.shape) < 0.01, np.nan, TALL)
KNOWN = {
    "groups": np.array(["a", "b", "c"])[np.arange(3200) // 1100],
    "covariates": np.arange(3200),
}
FEW, COUNTS = {"groups": np.arange(40) % 3}, np.rint(np.abs(3 * TALL))
HOLED, HOLED_LEFT = TALL.copy(), residuals(TALL, **KNOWN)
HOLED[0, 0], HOLED_LEFT[0, 0] = np.nan, 0
HOLED_LEFT[1:, :1] = residuals(TALL[1:, :1], *(each[1:] for each in KNOWN.values()))


def filled(data):
    return np.where(np.isnan(data), np.nanmean(data, axis=0), data)


# The data, the options, and the reference's data and options.
CASES = {
    "covariance": (TALL, {}, TALL, {}),
    "incremental": (TALL, {"solver": "incremental", "sketch_size": 48}, TALL, {}),
    "krylov": (TALL, {"solver": "krylov"}, TALL, {}),
    "uncentred": (TALL, {"solver": "krylov", "center": False}, TALL, {"center": False}),
    "gram": (WIDE, {"solver": "gram"}, WIDE, {}),
    "clip": (TALL, {"scale": True, "clip": 1.5}, TALL, {"scale": True, "clip": 1.5}),
    "mean": (GAPPY, {"missing": "mean"}, filled(GAPPY), {}),
    "effects": (TALL, KNOWN, residuals(TALL, **KNOWN), {}),
    "effects, filled": (HOLED, KNOWN | {"missing": "mean", "solver": "krylov"}, HOLED_LEFT, {}),
    "effects by gram": (WIDE, FEW | {"solver": "gram"}, residuals(WIDE, **FEW), {}),
    "poisson": (
        COUNTS,
        {"scale": "poisson"},
        COUNTS / np.sqrt(np.outer(COUNTS.sum(1), COUNTS.sum(0))),
        {},
    ),
    "gram and mean": (GAPPY[:60], {"solver": "gram", "missing": "mean"}, filled(GAPPY[:60]), {}),
}


class Stopped(Exception):
    pass


@pytest.fixture
def checkpoint(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work" / "fit.ckpt"


def stop(data, checkpoint, rows=2000, count=3, **options):
    """Begin a fit, and stop it once it has read more than `rows` rows."""

    def progress(done, total):
        if done > rows:
            raise Stopped

    with pytest.raises(Stopped):
        streampca.fit(data, count, checkpoint=checkpoint, progress=progress, **options)


def stored(folder, data):
    zarr.create_array(folder / "x.zarr", data=data, chunks=(min(200, len(data)), 250))
    return str(folder / "x.zarr")


KILLED_FIT = """
import os, signal, sys
import streampca

path, checkpoint, rows, options = sys.argv[1:]
def die(done, total):
    if done > float(rows):
        os.kill(os.getpid(), signal.SIGKILL)
streampca.fit(path, 3, checkpoint=checkpoint, progress=die, n_jobs=1, **eval(options))
"""


@pytest.mark.skipif(os.name != "posix", reason="needs SIGKILL")
@pytest.mark.parametrize("case", ["covariance", "krylov", "gram", "clip", "mean"])
def test_a_killed_fit_reads_only_what_was_left(case, tmp_path, checkpoint):
    data, options, expected, reference = CASES[case]
    path = stored(tmp_path, data)
    whole = streampca.fit(path, 3, checkpoint=checkpoint, **options).info_.passes
    arguments = [path, checkpoint, str((whole - 0.4) * len(data)), repr(options)]
    killed = subprocess.run([sys.executable, "-c", KILLED_FIT, *arguments])
    assert killed.returncode == -signal.SIGKILL
    pca = streampca.fit(path, 3, checkpoint=checkpoint, n_jobs=2, **options)
    assert_accurate(pca, expected, **reference)
    assert pca.n_samples_seen_ == len(data)
    assert 0 < pca.info_.passes < 0.7
    assert not os.listdir(checkpoint.parent)


@pytest.mark.parametrize("case", CASES)
def test_a_fit_that_is_stopped_again_and_again(case, tmp_path, checkpoint, both_routes):
    """Each attempt gets a little further than the last, so every pass is entered from disk."""
    data, options, expected, reference = CASES[case]
    path, reports, stops = stored(tmp_path, data), [], 0

    def progress(done, total):
        reports.append(checkpoint.read_bytes())
        if len(set(reports)) > (6 if len(data) > 60 else 1):
            raise Stopped

    while True:
        reports.clear()
        try:
            pca = streampca.fit(path, 3, checkpoint=checkpoint, progress=progress, **options)
            break
        except Stopped:
            stops += 1
            assert stops < 40
    assert stops
    assert_accurate(pca, expected, **reference)
    assert not checkpoint.exists()


def test_a_resumed_fit_gives_the_same_bits(checkpoint):
    whole = streampca.fit(TALL, 3, checkpoint=checkpoint)
    stop(TALL, checkpoint)
    resumed = streampca.fit(TALL, 3, checkpoint=checkpoint)
    np.testing.assert_array_equal(resumed.components_, whole.components_)


def test_gram_over_several_files_resumes_under_another_budget(tmp_path, checkpoint):
    """Such data is gathered in bands of features, whose width follows the memory."""
    data = planted(256, 30_000)
    paths = [store(tmp_path / f"{at}.npy", half) for at, half in enumerate(np.split(data, 2))]
    options = {"solver": "gram", "features": np.arange(6000, 30_000), "n_jobs": 1}
    stop(paths, checkpoint, 200, memory="70MB", **options)
    with h5py.File(checkpoint) as file:
        (reached,) = (file[name]["value"].attrs["reached"] for name in set(file) - {"solver"})
    assert 0 < reached < 24_000
    assert_accurate(streampca.fit(paths, 3, checkpoint=checkpoint, **options), data[:, 6000:])


def test_truncation_keeps_its_bound(checkpoint):
    options = {"solver": "incremental", "sketch_size": 8}
    stop(TALL, checkpoint, **options)
    assert_within_bound(streampca.fit(TALL, 3, checkpoint=checkpoint, **options), TALL)


def test_sparse_data_with_weights_and_chosen_samples(checkpoint):
    data, weights = np.where(TALL > 3.5, TALL, 0), np.arange(len(TALL)) % 3
    matrix, options = scipy.sparse.csr_array(data), {"sample_weight": weights}
    options["samples"] = slice(100, None)
    stop(matrix, checkpoint, **options)
    with pytest.raises(ValueError, match="other data"):
        streampca.fit(matrix, 3, checkpoint=checkpoint, **options | {"sample_weight": weights + 1})
    pca = streampca.fit(matrix, 3, checkpoint=checkpoint, **options)
    assert_accurate(pca, np.repeat(data[100:], weights[100:], axis=0))


def test_absent_chunks_before_the_stop_are_still_counted(tmp_path, checkpoint):
    data = TALL.copy()
    data[:200, :24] = 0
    array = zarr.create_array(tmp_path / "x.zarr", data=data, chunks=(200, 24))
    stop(array, checkpoint)
    assert streampca.fit(array, 3, checkpoint=checkpoint).info_.absent_chunks == 1


def test_krylov_goes_on_with_more_passes(checkpoint):
    data = planted(400, 300, noise=1.0)
    with pytest.raises(streampca.ConvergenceError):
        streampca.fit(data, 10, solver="krylov", max_passes=3, checkpoint=checkpoint)
    pca = streampca.fit(data, 10, solver="krylov", checkpoint=checkpoint)
    assert_accurate(pca, data)
    assert pca.info_.passes == streampca.fit(data, 10, solver="krylov").info_.passes - 3


def test_partial_fit_resumes(checkpoint):
    pca = streampca.fit(TALL[:200], 3)
    with pytest.raises(ZeroDivisionError):
        pca.partial_fit(TALL[200:], checkpoint=checkpoint, progress=lambda n, _: 1 / (n < 2000))
    assert_accurate(pca.partial_fit(TALL[200:], checkpoint=checkpoint), TALL)


@pytest.mark.parametrize("kind", ["array", ".zarr", ".h5", ".npy", "dask"])
def test_data_rewritten_in_place_is_refused(kind, tmp_path, checkpoint):
    import dask.array as da

    data = values = TALL.copy()
    if kind != "array":
        data = store(tmp_path / f"x{kind}".replace("xdask", "x.zarr"), TALL, 200)
    given = partial(da.from_zarr, data) if kind == "dask" else lambda: data
    stop(given(), checkpoint)
    stop(given(), checkpoint, 2500)
    if kind == ".h5":
        with h5py.File(data, "r+") as file:
            file["x"][5, 5] = 0
    else:
        if kind != "array":
            values = np.load(data, "r+") if kind == ".npy" else zarr.open_array(data, mode="r+")
        values[5, 5] = 0
    before = checkpoint.read_bytes()
    with pytest.raises(ValueError, match="fit.ckpt is the checkpoint of a fit with other data"):
        streampca.fit(given(), 3, checkpoint=checkpoint)
    assert checkpoint.read_bytes() == before


def raised_to(power):
    return lambda block: np.abs(block) ** power


def defined(source):
    exec(source, scope := {})
    return scope["step"]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (dict, {"count": 4}),
        (dict, {"scale": True}),
        (dict, {"solver": "krylov"}),
        (lambda: {"features": np.arange(20)}, {"features": np.arange(1, 21)}),
        (lambda: {"feature_factor": np.ones(48)}, {"feature_factor": np.full(48, 2.0)}),
        (lambda: {"samples": slice(1, None)}, {"samples": slice(-1)}),
        (lambda: {"preprocess": {"normalize_total": 1}}, {"preprocess": {"normalize_total": 2}}),
        (lambda: {"preprocess": raised_to(2)}, {"preprocess": raised_to(3)}),
        (lambda: {"preprocess": np.abs}, {"preprocess": np.sin}),
        (
            lambda: {"preprocess": partial(lambda b, by: b * by, by=2)},
            {"preprocess": partial(lambda b, by: b * by, by=3)},
        ),
        (
            lambda: {"preprocess": defined("GAIN = 2\ndef step(b): return b * GAIN")},
            {"preprocess": defined("GAIN = 3\ndef step(b): return b * GAIN")},
        ),
    ],
)
def test_other_options_are_refused(first, second, checkpoint):
    stop(TALL, checkpoint, **first())
    with pytest.raises(ValueError, match="checkpoint of a fit with other"):
        stop(TALL, checkpoint, **second)
    assert streampca.fit(TALL, 3, checkpoint=checkpoint, **first()).info_.passes < 0.5


@pytest.mark.parametrize("kind", ["text", "model", "hdf5", "truncated", "newer", "input", "folder"])
def test_any_other_file_is_left_alone(kind, checkpoint):
    data, message, kept = TALL, "not a streampca checkpoint", checkpoint
    if kind in ("truncated", "newer"):
        stop(TALL, checkpoint)
    if kind == "text":
        checkpoint.write_text("my notes")
    elif kind == "model":
        streampca.fit(TALL, 2).save(checkpoint)
    elif kind == "truncated":
        os.truncate(checkpoint, 3000)
    elif kind == "folder":
        checkpoint.mkdir()
        (kept := checkpoint / "notes").write_text("my notes")
        message = "is a folder"
    else:
        with h5py.File(unsealed(checkpoint) if kind == "newer" else checkpoint, "a") as file:
            file["x"], file.attrs["format_version"] = TALL, 99
        data = checkpoint if kind == "input" else TALL
        message = {"newer": "upgrade", "input": "would change the input"}.get(kind, message)
    before = kept.read_bytes()
    with pytest.raises(streampca.StreamPCAError, match=message):
        streampca.fit(data, 3, checkpoint=checkpoint)
    assert kept.read_bytes() == before


def test_success_removes_its_own_drafts_and_nothing_else(checkpoint):
    others = [".fit.ckpt.2.0123abcd.partial", "fit.ckpt.bak"]
    for name in [*others, ".fit.ckpt.0123abcd.partial"]:
        checkpoint.with_name(name).touch()
    streampca.fit(TALL, 3, checkpoint=checkpoint)
    assert sorted(os.listdir(checkpoint.parent)) == others


RELEASED = {
    "covariance": {},
    "incremental": {"solver": "incremental", "sketch_size": 12},
    "krylov": {"solver": "krylov"},
    "gram": {"solver": "gram"},
    "mean": {"missing": "mean"},
    "clip": {"scale": True, "clip": 1.5},
    "refined": {},
    "gram-gaps": {"solver": "gram", "missing": "drop_samples"},
    "few-rows": {},
    "function": {"preprocess": np.negative},
}


def released_rows(case):
    """Whole numbers, so that they are the same bits wherever the test runs."""
    rows, columns = np.ogrid[:600, 1:13]
    data = ((rows * rows * columns + 7 * rows) % 101 * columns).astype(float)
    if case == "mean":
        data[::50, 3] = np.nan
    if case == "refined":
        data[:, 2:] /= 2**24
    if case == "gram-gaps":
        data = data[:120]
        data[::50, 3] = np.nan
    return {"gram": data.T, "few-rows": data[:40].T}.get(case, data).copy()


@pytest.mark.parametrize("case", RELEASED)
def test_checkpoints_of_format_1_resume(case, checkpoint):
    shutil.copy(Path(__file__).parents[1] / "data" / f"{case}-format-1.ckpt", checkpoint)
    data = released_rows(case)
    pca = streampca.fit(data, 3, checkpoint=checkpoint, **RELEASED[case])
    expected = data[~np.isnan(data).any(axis=1)] if case == "gram-gaps" else filled(data)
    assert_accurate(pca, expected, floor=1e-16, **(RELEASED[case] if case == "clip" else {}))
    whole = streampca.fit(data, 3, checkpoint=checkpoint, **RELEASED[case])
    assert pca.info_.passes < min(1, whole.info_.passes - 0.3)


STORED_EFFECTS = {
    "groups": np.array(["a", "b", "c"])[np.arange(600) % 3],
    "covariates": np.arange(600),
}
FORMAT_2 = {
    name: RELEASED[name] for name in ("covariance", "incremental", "krylov", "gram", "mean")
}
FORMAT_2 |= {"effects": STORED_EFFECTS, "median": {"preprocess": {"normalize_total": "median"}}}


@pytest.mark.parametrize("case", FORMAT_2)
def test_checkpoints_of_format_2_resume(case, checkpoint):
    shutil.copy(Path(__file__).parents[1] / "data" / f"{case}-format-2.ckpt", checkpoint)
    data = expected = released_rows(case)
    pca = streampca.fit(data, 3, checkpoint=checkpoint, **FORMAT_2[case])
    if case == "median":
        totals = data.sum(axis=1, keepdims=True)
        expected = data * np.median(totals[totals > 0]) / np.maximum(totals, 1)
    assert_accurate(
        pca, residuals(data, **STORED_EFFECTS) if case == "effects" else filled(expected)
    )
    whole = streampca.fit(data, 3, checkpoint=checkpoint, **FORMAT_2[case])
    assert pca.info_.passes < whole.info_.passes - 0.2


def test_a_checkpoint_of_format_1_is_still_only_its_own_fits(checkpoint):
    shutil.copy(Path(__file__).parents[1] / "data" / "function-format-1.ckpt", checkpoint)
    for options in ({"preprocess": np.abs}, {"preprocess": np.negative, "ddof": 0}, {}):
        with pytest.raises(ValueError, match="other options"):
            streampca.fit(released_rows("function"), 3, checkpoint=checkpoint, **options)


def test_a_new_option_orphans_no_checkpoint(checkpoint, monkeypatch):
    @dataclass(frozen=True, eq=False)
    class Later(ModelOptions):
        colour: str = "red"

    stop(TALL, checkpoint, scale=True)
    for module in (estimator, fitting):
        monkeypatch.setattr(module, "ModelOptions", Later)
    assert streampca.fit(TALL, 3, checkpoint=checkpoint, scale=True).info_.passes < 0.5


def test_the_schema_stores_every_field():
    unstored = {(Covariance, "trial")}  # which a finished summary no longer has
    unstored |= {(Totals, name) for name in ("waiting", "waiting_size", "span")}
    for kind, stored, _ in SCHEMA.values():
        assert {
            (kind, each.name) for each in fields(kind) if each.name not in stored.values()
        } <= unstored


CAPTURING = {
    "a helper": "def gain(): return {}\ndef step(b): return b * gain()",
    "a list, in an inner function": "G = [{}]\ndef step(b): return (lambda: b * G[0])()",
    "recursion": "def step(b, n=1): return step(b, 0) if n else b * G['x']\nG = dict(x={})",
    "a module": "import types\nm = types.ModuleType('m')\nm.g = {}\ndef step(b): return b * m.g",
    "a class": "class S:\n g = {}\n def __call__(s, b): return b * s.g\nstep = S()",
    "a method": "from dataclasses import dataclass\n__name__ = '__main__'\n@dataclass\n"
    "class S:\n g: int\n def f(s, b): return b * s.g\nstep = S({}).f",
    "a cache": "import functools\n@functools.cache\ndef g(): return {}\nstep = lambda b: b * g()",
    "a Series": "import pandas\nG = pandas.Series([{}], ['a'])\nstep = lambda b: b * G['a']",
}


@pytest.mark.parametrize("case", CAPTURING)
def test_a_callable_is_known_by_all_that_it_reaches(case, checkpoint):
    def step(gain):
        return defined("__name__ = '__main__'\n" + CAPTURING[case].format(gain))

    stop(TALL, checkpoint, preprocess=step(2))
    with pytest.raises(ValueError, match="other options"):
        streampca.fit(TALL, 3, checkpoint=checkpoint, preprocess=step(3))
    assert streampca.fit(TALL, 3, checkpoint=checkpoint, preprocess=step(2)).info_.passes < 0.5


def test_a_callable_that_cannot_be_followed_is_never_resumed(checkpoint):
    step = defined("import threading\nlock = threading.Lock()\nstep = lambda b: lock and b")
    stop(TALL, checkpoint, preprocess=step)
    with pytest.raises(ValueError, match="other options"):
        streampca.fit(TALL, 3, checkpoint=checkpoint, preprocess=step)


def test_few_rows_stay_a_factor_under_a_checkpoint(checkpoint, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "remove", lambda self: None)
        streampca.fit(WIDE[:, :2000], 3, checkpoint=checkpoint)
    assert checkpoint.stat().st_size < WIDE.nbytes
    pca = streampca.fit(WIDE[:, :2000], 3, checkpoint=checkpoint)
    assert pca.info_.passes == 0
    assert_accurate(pca, WIDE[:, :2000])


def test_any_flipped_bit_is_an_error(checkpoint):
    stop(TALL, checkpoint)
    for _ in flipping(checkpoint, 60):
        with pytest.raises(streampca.ReadError, match="damaged"):
            streampca.fit(TALL, 3, checkpoint=checkpoint)


def test_checkpoint_with_a_flipped_bit(tmp_path):
    X, path = sloped(4000, 600, offset=5), tmp_path / "c"
    array = zarr.create_array(tmp_path / "x.zarr", data=X, chunks=(100, 600))

    def interrupt(done, total):
        if path.exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        streampca.fit(array, 2, solver="krylov", checkpoint=path, progress=interrupt)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 0x10
    path.write_bytes(content)
    with pytest.raises(StreamPCAError, match="checkpoint"):
        streampca.fit(array, 2, solver="krylov", checkpoint=path)


def test_checkpoint_knows_what_a_callable_captured(tmp_path):
    X = zarr.create_array(tmp_path / "x.zarr", data=sloped(4000, 600), chunks=(100, 600))

    def fit(settings, **options):
        step = lambda block: block * settings["gain"]  # noqa: E731
        options.update(solver="krylov", checkpoint=tmp_path / "c", preprocess=step)
        return streampca.fit(X, 2, **options)

    def interrupt(done, total):
        if (tmp_path / "c").exists():
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit({"gain": 1}, progress=interrupt)
    with pytest.raises(StreamPCAError, match="checkpoint"):
        fit({"gain": 10})
