"""Large dense fits round their data to 16 bits. Data that is hard on that must not get worse."""

import numpy as np
import pytest

import streampca
from streampca.kernels import dense, tiled
from streampca.kernels.eigen import leading_eigenpairs
from streampca.kernels.processor import vector_bytes
from streampca.kernels.workspace import Workspace
from streampca.summaries.rounding import RoundingAudit
from streampca.summaries.trial import Trial

pytestmark = [
    pytest.mark.usefixtures("as_large_job"),
    pytest.mark.skipif(not vector_bytes(), reason="this processor has no integer tiles"),
]

ROWS, WIDTH = 200_000, 24
RNG = np.random.default_rng(0)
MIXING = (
    np.linalg.qr(RNG.standard_normal((WIDTH, WIDTH)))[0] / np.arange(1, WIDTH + 1)[:, None] ** 0.4
)
NORMAL = RNG.standard_normal((ROWS, WIDTH)) @ MIXING
RISING = np.linspace(0, 1, ROWS)[:, None]
HARD = {
    "normal": lambda rng: NORMAL,
    "heavy tails": lambda rng: rng.standard_t(3, (ROWS, WIDTH)) @ MIXING,
    "outliers": lambda rng: NORMAL * np.where(np.arange(ROWS) % 70_000 == 69_000, 1e4, 1)[:, None],
    "binary": lambda rng: (NORMAL > 0).astype("u1"),
    "collinear": lambda rng: np.tile(NORMAL[:, :16], 2),
    "one slab repeated": lambda rng: np.tile(NORMAL[:256], (ROWS // 256, 1)),
    "far from zero": lambda rng: NORMAL + 1e9,
    "growing": lambda rng: NORMAL * (1 + 30 * RISING),
    "fading": lambda rng: NORMAL * (1 - 0.5 * RISING),
}


def scatter_of(data):
    centred = data.astype(float) - data[0]
    centred -= centred.mean(axis=0)
    return centred.T @ centred


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize("kind", HARD)
def test_hard_data_keeps_the_promise_in_one_pass(kind, scale):
    data = HARD[kind](np.random.default_rng(1))
    pca = streampca.fit(data, 8, scale=scale, n_jobs=2)
    assert pca._fitted.state.summary.rounding and pca.info_.passes == 1
    matrix = scatter_of(data) / (len(data) - 1)
    np.testing.assert_allclose(pca.var_, np.diag(matrix), rtol=1e-11)
    matrix /= np.sqrt(np.outer(pca.var_, pca.var_)) if scale else 1
    values, vectors = np.linalg.eigvalsh(matrix)[::-1], pca.components_
    np.testing.assert_allclose(pca.explained_variance_, values[:8], rtol=1e-5)
    residuals = vectors @ matrix - pca.explained_variance_[:, None] * vectors
    assert np.linalg.norm(residuals, axis=1).max() < 1e-5 * values[0]


@pytest.mark.parametrize("kind", [*HARD, "equal variances", "steep"])
def test_the_bound_covers_the_error_of_every_variance_and_is_not_far_above_it(kind):
    if kind == "equal variances":
        data = np.linalg.qr(NORMAL[:4096] - NORMAL[:4096].mean(axis=0))[0]
    elif kind == "steep":
        data = NORMAL[:4096] * np.geomspace(1, 1e-4, WIDTH) @ MIXING
    else:
        data = HARD[kind](np.random.default_rng(1))[:4096]
    width = data.shape[1]
    count, out = min(width, 16), np.zeros((width, width))
    shortcut = dense.Rounding(np.ones(width), np.random.default_rng(2), np.zeros((3, width)))
    groups = tiled.add_scatter(out, data, None, data[0].astype(float), shortcut, Workspace())
    between = groups.means - groups.means.mean(axis=0)
    out += 256 * between.T @ between
    dense.mirror(out)
    found = leading_eigenpairs(out.copy(), count)
    bounds = RoundingAudit(*shortcut.record).error_bounds(found, np.trace(out), count)
    errors = np.abs(found.values - np.linalg.eigvalsh(scatter_of(data))[::-1])[:count]
    assert 0.02 < (errors / bounds).max() < 1


def test_the_audit_alone_catches_too_few_rows(monkeypatch):
    monkeypatch.setattr(Trial, "_step_limits", lambda *_: np.ones(WIDTH))
    pca = streampca.fit(NORMAL[:2000], 8)
    assert pca.info_.precision == "float64" and pca.info_.passes == 2
    expected = np.linalg.eigvalsh(np.cov(NORMAL[:2000].T))[::-1]
    np.testing.assert_allclose(pca.explained_variance_, expected[:8], rtol=1e-12)


def test_the_rounding_goes_with_the_model_into_files_merges_and_streams(tmp_path):
    data = NORMAL.copy()
    data[:, 12:] = data[:, :12] + 1e-3 * data[:, 12:]
    pca = streampca.fit(data, 3)
    assert pca._fitted.state.summary.rounding
    pca.save(tmp_path / "model.h5")
    loaded, merged = streampca.load(tmp_path / "model.h5"), streampca.merge([pca, pca])
    for model in (loaded.partial_fit(data), merged):
        twice = np.cov(np.vstack([data, data]).T)
        np.testing.assert_allclose(model.var_, np.diag(twice), rtol=1e-11)
        expected = np.linalg.eigvalsh(twice)[::-1]
        np.testing.assert_allclose(model.explained_variance_, expected[:3], rtol=1e-5)
        with pytest.raises(streampca.PrecisionError, match='precision="float64"'):
            model.with_options(n_components=20).explained_variance_  # noqa: B018


def test_the_same_call_gives_the_same_bits_and_float64_rules_integers_out():
    first, second = (streampca.fit(NORMAL, 3) for _ in range(2))
    np.testing.assert_array_equal(first.components_, second.components_)
    exact = streampca.fit(NORMAL, 3, precision="float64").explained_variance_
    np.testing.assert_allclose(exact, np.linalg.eigvalsh(np.cov(NORMAL.T))[:-4:-1], rtol=1e-12)
