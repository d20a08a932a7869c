"""The compiled kernels check no bounds, so they are held to NumPy on every ragged shape."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from streampca.kernels import dense, sparse, tiled, wide
from streampca.kernels.eigen import leading_eigenpairs
from streampca.kernels.ops import ops_for
from streampca.kernels.processor import vector_bytes
from streampca.kernels.workspace import Workspace

shapes = st.tuples(st.integers(1, 600), st.integers(1, 18) | st.integers(1, 300))


@pytest.fixture(autouse=True)
def eager_threads(monkeypatch):
    for module in (tiled, sparse):
        monkeypatch.setattr(module, "THREAD_WORK", 1)
    monkeypatch.setattr(wide, "THREAD_VALUES", 1)


def problem(shape, form, weighted):
    rng = np.random.default_rng(shape)
    values = rng.standard_normal(shape).astype(np.float32)
    if "sparse" in form:
        values *= rng.random(shape) < (0.1 if form == "sparse" else 0.005)
        values[:, 0] += 100
    weights = rng.random(shape[0]) + 0.1 if weighted else np.ones(shape[0])
    centred = (values - np.average(values.astype(float), 0, weights)) * np.sqrt(weights)[:, None]
    convert = {"rows": np.asarray, "columns": np.asfortranarray}.get(form, scipy.sparse.csr_array)
    data = convert(values)
    return data, weights if weighted else None, values[0].astype(float), centred.T @ centred


forms = st.sampled_from(["rows", "columns", "sparse", "very sparse"])


@given(shapes, forms, st.booleans(), st.integers(1, 3))
def test_scatter(shape, form, weighted, threads):
    data, weights, shift, expected = problem(shape, form, weighted)
    out = np.zeros_like(expected)
    space = Workspace(threads, compiled=True)
    groups = ops_for(data, space).add_scatter(out, data, weights, shift, None, space)
    between = groups.means - np.average(groups.means, 0, groups.weights)
    out += (between.T * groups.weights) @ between
    np.testing.assert_allclose(np.triu(out), np.triu(expected), atol=1e-9)


@given(st.integers(1, 4000), st.integers(1, 300), st.booleans(), st.integers(1, 3))
def test_sparse_scatter_with_columns_of_every_density(rows, width, weighted, threads):
    rng = np.random.default_rng([rows, width])
    values = rng.standard_normal((rows, width), np.float32)
    values *= rng.random(values.shape) < rng.lognormal(-2, 1.5, width)
    weights = rng.random(rows) + 0.1 if weighted else None
    out, space = np.zeros((width, width)), Workspace(threads, compiled=True)
    centred = sparse.centre(scipy.sparse.csr_array(values), weights, np.zeros(width), space)
    sparse.add_scatter(out, centred, space)
    expected = np.cov(values.T.astype(float), aweights=weights, ddof=0) * centred.groups.weights
    np.testing.assert_allclose(np.triu(out), np.triu(np.atleast_2d(expected)), atol=1e-9)


@given(shapes, st.booleans(), st.integers(1, 3))
def test_float32_scatter_and_its_probes(shape, weighted, threads):
    data, weights, shift, expected = problem(shape, "rows", weighted)
    vectors = np.random.default_rng(0).standard_normal((dense.PROBES, shape[1]))
    out, probes = np.zeros_like(expected), dense.Probes(vectors, np.zeros_like(vectors), 1)
    groups = tiled.add_scatter(out, data, weights, shift, probes, Workspace(threads))
    between = groups.means - np.average(groups.means, 0, groups.weights)
    within = expected - (between.T * groups.weights) @ between
    np.testing.assert_allclose(np.triu(out), np.triu(within), atol=2e-6 * shape[0])
    np.testing.assert_allclose(probes.probed, vectors @ within, atol=1e-9)


def rounding(limits, seed=0):
    return dense.Rounding(limits, np.random.default_rng(seed), np.zeros((3, len(limits))))


@given(shapes, st.booleans(), st.integers(1, 3))
def test_integer_scatter_and_its_record(shape, weighted, threads):
    data, weights, shift, expected = problem(shape, "rows", weighted)
    out, shortcut = np.zeros_like(expected), rounding(np.ones(shape[1]))
    groups = tiled.add_scatter(out, data, weights, shift, shortcut, Workspace(threads))
    between = groups.means - np.average(groups.means, 0, groups.weights)
    within = expected - (between.T * groups.weights) @ between
    largest, total, surplus = shortcut.record
    deviation = np.sqrt(np.outer(largest, np.diag(within)))
    assert (np.triu(np.abs(out - within)) <= 3 * (deviation + deviation.T) + 1e-12).all()
    np.testing.assert_allclose(np.diag(out) - surplus, np.diag(within), atol=1e-10)
    assert (largest > 0).all() == (shape[0] > 1) and (total <= 1.001 * shape[0] * largest).all()


@pytest.mark.parametrize("kind", ["all at the extremes", "one spike"])
def test_no_integer_of_a_scatter_overflows(kind):
    column = np.arange(256) % 2 if kind == "all at the extremes" else np.arange(256) == 77
    data = np.outer(column, np.arange(-20.0, 20))
    out = np.zeros((40, 40))
    tiled.add_scatter(out, data, None, data[0], rounding(np.ones(40)), Workspace())
    np.testing.assert_allclose(np.triu(out), np.triu(255 * np.cov(data.T)), rtol=3e-4)


def test_a_slab_beyond_the_limits_is_scattered_in_float64_and_one_with_a_gap_is_left():
    data = np.random.default_rng(0).standard_normal((768, 40))
    data[:256] *= 1000
    data[600, 7] = np.nan
    out, shortcut = np.zeros((40, 40)), rounding(np.full(40, 0.01))
    groups = tiled.add_scatter(out, data, None, data[300], shortcut, Workspace(), until_gap=True)
    assert groups.weights.tolist() == [256, 256] and shortcut.record[0].max() < 1e-6
    expected = 255 * (np.cov(data[:256].T) + np.cov(data[256:512].T))
    np.testing.assert_allclose(np.triu(out), np.triu(expected), rtol=0, atol=0.03)


def test_columns_keep_their_own_precision_beside_far_larger_ones():
    data, _, _, expected = problem((250, 70), "rows", False)
    units = 2.0 ** np.random.default_rng(0).integers(-200, 200, 70)
    data, out = data * units, np.zeros_like(expected)
    data[:, 5] = 7
    tiled.add_scatter(out, data, None, data[0], None, Workspace())
    assert not out[5, 5:].any() and not out[:5, 5].any()
    expected[5] = expected[:, 5] = 0
    np.testing.assert_allclose(np.triu(out / units / units[:, None]), np.triu(expected), atol=1e-12)


@pytest.mark.skipif(vector_bytes() != 64, reason="the tests above already run without AVX-512")
def test_the_dense_kernels_compiled_for_avx2():
    settings = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    chosen = "scatter or product or precision"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        chosen,
    ]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


@given(shapes, forms, st.booleans(), st.integers(1, 3), st.integers(1, 70), st.sampled_from("fd"))
def test_product(shape, form, weighted, threads, count, dtype):
    data, weights, shift, scatter = problem(shape, form, weighted)
    basis = np.random.default_rng(count).standard_normal((shape[1], count))
    out, sums = np.zeros(basis.shape), np.zeros(shape[1])
    ops_for(data, Workspace(compiled=True)).add_product(
        out,
        sums,
        data,
        weights,
        shift,
        dense.padded(basis, dtype),
        Workspace(threads, compiled=True),
    )
    np.testing.assert_allclose(out, scatter @ basis, atol=1e-2 if dtype == "f" else 1e-9)
    np.testing.assert_allclose(sums, np.diag(scatter), rtol=1e-6, atol=1e-9)


@given(st.integers(1, 40), st.integers(1, 2000), st.booleans(), st.integers(1, 3))
def test_products_of_long_rows(count, width, compiled, threads):
    rng, space = np.random.default_rng([count, width]), Workspace(threads, compiled)
    rows, factors = rng.standard_normal((count, width)) + 3, rng.standard_normal((7, count))
    np.testing.assert_allclose(wide.gram(rows, space), rows @ rows.T, atol=1e-10)
    np.testing.assert_allclose(wide.combine(factors, rows, space), factors @ rows, atol=1e-12)
    out, squares, multiplier = np.empty_like(rows), np.zeros(width), rng.random(width)
    groups = wide.centre(out, squares, rows, None, rows[0], multiplier, space)
    np.testing.assert_allclose(groups.means[0] + rows[0], rows.mean(axis=0))
    np.testing.assert_allclose(out, (rows - rows.mean(axis=0)) * multiplier, atol=1e-12)
    np.testing.assert_allclose(squares, count * rows.var(axis=0), atol=1e-12)


def test_an_interrupt_waits_for_the_helpers():
    started, done = threading.Event(), []

    def work(space, member, members):
        if not member:
            started.wait()
            raise KeyboardInterrupt
        started.set()
        time.sleep(0.05)
        done.append(member)

    with pytest.raises(KeyboardInterrupt):
        Workspace(2).share(work, 2)
    assert done == [1]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_process_has_helpers_of_its_own():
    def share():
        assert Workspace(2).share(lambda space, member, members: member, 2) == [0, 1]

    share()
    child = multiprocessing.get_context("fork").Process(target=share, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


@pytest.mark.parametrize(
    "values",
    [
        1 / np.arange(1, 701) ** 1.4,
        np.linspace(2, 1, 700),
        np.repeat([3.0, 0], [5, 695]),
        np.repeat([3.0, 1], [45, 655]),
    ],
    ids=["falling", "flat", "low rank", "repeated more often than a block is wide"],
)
def test_leading_eigenpairs(values):
    vectors = np.linalg.qr(np.random.default_rng(0).standard_normal((700, 700)))[0]
    matrix = (vectors * values) @ vectors.T
    found, rows = (part[:50] for part in leading_eigenpairs(matrix.copy(), 50)[:2])
    np.testing.assert_allclose(found, values[:50], atol=1e-12)
    np.testing.assert_allclose(rows @ matrix, found[:, None] * rows, atol=1e-8)


def test_every_float16_widens_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    finite = np.isfinite(halves)
    np.testing.assert_array_equal(tiled.plain(halves[None], Workspace())[0], halves)
    assert dense.all_finite(halves[finite])
    assert not any(dense.all_finite(value[None]) for value in halves[~finite][::97])
