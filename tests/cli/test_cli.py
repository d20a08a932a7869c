import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import anndata
import dask
import h5py
import numpy as np
import pandas as pd
import pytest
import zarr
from click.testing import CliRunner
from reference import assert_accurate, planted, variances

import streampca
from streampca import api
from streampca.cli import commands as cli
from streampca.options import AllKeywords

X = planted(120, 8, offset=50)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    zarr.create_array("x.zarr", data=X, chunks=(25, 8))
    np.save("x.npy", X)
    streampca.fit(X, 3).save("model.h5")


def invoke(line, *more):
    return CliRunner().invoke(cli.main, [*line.split(), *more], catch_exceptions=False)


def run(line, *more):
    result = invoke(line, *more)
    assert (result.exit_code, result.stderr) == (0, "")
    return result.stdout


def refusal(line, *more):
    result = invoke(line, *more)
    assert result.exit_code in (1, 2)
    assert result.stderr.startswith("streampca: ") and result.stderr[:-1].isprintable()
    return result.stderr


def test_fit_then_transform():
    table = run("fit x.zarr -k 4 -o new/m.h5").splitlines()
    assert table[0].split() == ["component", "variance", "share", "cumulative"]
    printed = [float(row.split()[1]) for row in table[1:5]]
    np.testing.assert_allclose(printed, variances(X)[:4], 1e-5)
    pca = streampca.load("new/m.h5")
    assert_accurate(pca, X)
    assert "120 × 4" in run("transform new/m.h5 x.zarr -o s.zarr")
    expected = (X - X.mean(axis=0)) @ pca.components_.T
    np.testing.assert_allclose(zarr.open_array("s.zarr", mode="r")[:], expected, atol=1e-10)
    assert json.loads(run("transform model.h5 x.npy x.npy -o s.h5 --json"))["shape"] == [240, 3]
    assert run("inspect new/m.h5").splitlines()[:5] == table[:5]


def test_every_option_of_the_library_has_a_flag():
    flags = {option.name for option in cli.fit.params}
    assert AllKeywords.__optional_keys__ - flags == {"client", "device"}


@pytest.mark.parametrize(
    ("flags", "data", "options"),
    [
        ("-k all --scale --ddof 0", X, {"scale": True, "ddof": 0}),
        ("--no-center --memory 1GB -j 1 --precision float64", X, {"center": False}),
        ("-k 2 --solver krylov --tol 1e-9 --max-passes 30 --random-state 3", X, {}),
        ("--solver incremental --sketch-size 8 --checkpoint resume.h5", X, {}),
        ("--scale --clip 1.5 --whiten", X, {"scale": True, "clip": 1.5}),
        ("--samples 10::2 --features 0,2,-1", X[10::2, [0, 2, 7]], {}),
        ("--samples mask.npy --features :4", X[X[:, 0] > 50, :4], {}),
        ("--sample-axes 1 -k 3", X.T, {}),
        ("--sample-weight w.npy", X.repeat(np.arange(120) % 3, axis=0), {}),
        ("--feature-factor f.npy", X, {"factor": np.arange(1, 9)}),
        (
            "-k 3 --preprocess normalize_total=100 --preprocess log1p",
            np.log1p(100 * X / X.sum(axis=1, keepdims=True)),
            {},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_options_reach_the_library(flags, data, options):
    np.save("mask.npy", X[:, 0] > 50)
    np.save("w.npy", np.arange(120) % 3)
    np.save("f.npy", np.arange(1, 9))
    result = json.loads(run(f"fit x.zarr --json {flags}"))
    expected = variances(data, **options)[: result["n_components"]]
    np.testing.assert_allclose(result["explained_variance"], expected, 1e-6)


def test_a_share_of_the_variance():
    needed = np.searchsorted(variances(X).cumsum(), 0.8 * variances(X).sum()) + 1
    assert json.loads(run("fit x.zarr -k 0.8 --json"))["n_components"] == needed


@pytest.mark.parametrize("features", ["b,d", "genes.txt", "variable"])
def test_features_by_name(features):
    var = pd.DataFrame({"variable": np.isin(np.arange(8), [1, 3])}, index=list("abcdefgh"))
    anndata.AnnData(X, var=var).write_h5ad("cells.h5ad")
    Path("genes.txt").write_bytes(b"\xef\xbb\xbfb\r\nd\r\n\r\n")
    run("fit cells.h5ad -o m.h5 --features", features)
    assert_accurate(streampca.load("m.h5"), X[:, [1, 3]])


def test_globs_stack_and_models_merge():
    for number, rows in zip((1, 2, 10), np.split(X, 3), strict=True):
        np.save(f"part{number}.npy", rows)
        run(f"fit part{number}.npy -k 3 -o shard{number}.h5")
    run("fit part?.npy part10.npy -o stacked.h5")
    assert_accurate(streampca.load("stacked.h5"), X)
    run("transform model.h5 part*.npy -o s.npy")
    np.testing.assert_allclose(np.load("s.npy"), streampca.load("model.h5").transform(X))
    run("merge shard*.h5 --weights 1,2,1 -o all.h5 --no-state")
    assert_accurate(streampca.load("all.h5"), np.vstack([X, X[40:80]]))
    assert "cannot be merged" in refusal("merge all.h5 shard1.h5 -o more.h5")


def test_inspect_lists_arrays_even_when_it_cannot_choose():
    with h5py.File("run.h5", "w") as file:
        file["entry/a"], file["entry/b"], file["note"] = X, X.reshape(120, 2, 4), "text"
    assert "entry/b  120 × 2 × 4  float64" in invoke("inspect run.h5").stdout
    assert re.search(r"--dataset\b(?! :)", refusal("inspect run.h5"))
    assert json.loads(invoke("inspect run.h5 --json").stdout)["plan"] is None
    assert "--sample-axes 0,1 gives 240 × 4" in refusal("inspect run.h5 --dataset entry/b")
    assert "run.h5:entry/a (120 × 8)" in run("inspect run.h5 --dataset entry/a")
    result = json.loads(run("inspect run.h5 --dataset entry/b --sample-axes 0,1 --json"))
    assert [array["name"] for array in result["arrays"]] == ["entry/a", "entry/b", "note"]
    assert (result["plan"]["shape"], result["plan"]["solver"]) == ([240, 4], "covariance")


def test_control_characters_do_not_reach_the_terminal():
    name = "a\x1b]0;title\x07\n\x9b\u202eb"
    with h5py.File(f"{name}.h5", "w") as file:
        file[name] = X
    for text in (run("inspect", f"{name}.h5"), run("fit x.npy -o", f"{name}-model.h5")):
        assert all(line.isprintable() for line in text.split("\n"))
        assert r"a\x1b]0;title\x07\n\x9b\u202eb" in text
    for line in ("fit", "fit x.npy --dataset", "fit x.npy --ddof", "fit x.npy --features", ""):
        refusal(line, name)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fitt x.zarr", "No such command"),
        ("fit", "Missing argument"),
        ("fit x.zarr --scael", "--scale"),
        ("fit x.zarr -k many", "a count"),
        ("fit x.zarr -k 0", "--n-components 0"),
        ("fit x.zarr -k 9", "more than the 8"),
        ("fit x.zarr --solver magic", "covariance"),
        ("fit x.zarr --clip 3", "--scale too"),
        ("fit x.zarr --memory 1kB", "needs"),
        ("fit x.zarr --memory lots", "512MB"),
        ("fit x.zarr --samples ::0", "slice"),
        ("fit x.zarr --samples 999", "999"),
        ("fit x.zarr --samples absent.npy", "absent.npy"),
        ("fit x.zarr --feature-factor notes.html", "notes.html"),
        ("fit x.zarr --preprocess log", "log1p"),
        ("fit x.zarr --scheduler nonsense://", "--scheduler"),
        ("fit absent.zarr", "does not exist"),
        ("fit dir/scale=True/x.npy", "dir/scale=True/x.npy"),
        ("fit *.nc", "nothing matches"),
        ("inspect notes.html", "notes.html"),
        ("transform model.h5 x.zarr", "--output"),
        ("transform x.zarr model.h5 -o s.zarr", "x.zarr"),
        ("transform model.h5 x.zarr -o s.xlsx", ".zarr"),
        ("transform model.h5 x.zarr -o x.npy", "--overwrite"),
        ("transform model.h5 x.zarr -o x.zarr --overwrite", "input"),
        ("transform model.h5 x.zarr -o model.h5 --overwrite", "input"),
        ("merge model.h5 model.h5 -o m.h5 --weights 1", "2 finite"),
        ("merge mod*.h5 -o model.h5", "input"),
        ("report model.h5 -o notes.html", "--overwrite"),
        ("report model.h5 -o model.h5 --overwrite", "input"),
        ("report model.h5 -o r.html --scores x.npy", "8 columns"),
        ("report model.h5 -o r.html --data x.npy --color kind", "give scores"),
    ],
)
def test_a_mistake_is_one_line_and_changes_nothing(line, message):
    def contents():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    Path("notes.html").write_text("mine")
    before = contents()
    assert message in refusal(line)
    assert contents() == before


def test_storage_options_are_not_echoed():
    assert "hunter2" not in refusal("fit x.zarr --storage-options", "{secret: hunter2}")


@pytest.mark.parametrize(
    "output",
    [
        "x.npy",
        "x.npy/m.h5",
        "x.zarr/m.h5",
        "x.zarr --overwrite",
        ". --overwrite",
        "w.npy --overwrite --sample-weight w*.npy",
        "w.npy --overwrite --samples w.npy",
        "m" * 300,
        pytest.param(
            "locked/m.h5", marks=pytest.mark.skipif(os.geteuid() == 0, reason="root may write")
        ),
    ],
    ids=lambda output: output[:40],
)
def test_a_bad_output_is_refused_before_the_fit(output, monkeypatch):
    monkeypatch.setattr(api, "fit", lambda *_, **__: pytest.fail("the fit began"))
    Path("locked").mkdir(0o555)
    np.save("w.npy", np.ones(120, bool))
    refusal(f"fit x.zarr -o {output}")


def test_replacing_outputs():
    run("fit x.zarr -k 2 -o model.h5")
    run("transform model.h5 x.zarr -o x.npy --overwrite")
    assert np.load("x.npy").shape == (120, 2)
    run("report model.h5 --scores x.npy -o page.html")
    assert "<h1>model.h5</h1>" in Path("page.html").read_text(encoding="utf-8")
    run("fit x.zarr -o page.html --overwrite")
    assert streampca.load("page.html").n_components_ == 8


def test_the_progress_bar_goes_to_stderr():
    result = invoke("fit x.zarr --progress --json")
    assert "100%" in result.stderr and "rows/s" in result.stderr
    assert json.loads(result.stdout)["n_samples_seen"] == 120


def test_an_interrupt_is_not_a_traceback(monkeypatch):
    def interrupted(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(api, "fit", interrupted)
    result = invoke("fit x.zarr")
    assert (result.exit_code, result.stderr.strip()) == (130, "streampca: interrupted")


def test_help_and_version():
    assert run("") == run("--help")
    assert run("--version").startswith("streampca 0.")


def test_a_real_process_gives_help_without_slow_imports():
    command = [sys.executable, "-X", "importtime", "-m", "streampca", "fit", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.startswith("Usage: streampca fit")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    slow = {"dask", "h5py", "matplotlib", "numba", "pandas", "scipy", "sklearn", "xarray", "zarr"}
    assert "click" in imported and not imported & slow


def test_a_scheduler_does_the_work():
    from distributed import LocalCluster

    settings = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=1, threads_per_worker=2, processes=False, **settings) as cluster:
        address, (worker,) = cluster.scheduler_address, cluster.workers.values()
        run("fit x.zarr -k 3 -o m.h5 --scheduler", address)
        after_fit = worker.state.executed_count
        run("transform m.h5 x.zarr -o s.npy --scheduler", address)
        assert 0 < after_fit < worker.state.executed_count
    assert_accurate(streampca.load("m.h5"), X)
    np.testing.assert_allclose(np.load("s.npy"), streampca.load("m.h5").transform(X))


def test_a_scheduler_that_does_not_answer():
    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        unused.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused.getsockname()[1]}"
        assert "cannot be reached" in refusal("fit x.zarr --scheduler", address)
