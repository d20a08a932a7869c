"""A new format, solver or writer is one class and one table row."""

from contextlib import contextmanager

import numpy as np
import pytest
from reference import assert_accurate, planted

import streampca
from streampca.formats.labels import Coordinate
from streampca.formats.registry import FORMATS
from streampca.formats.variable import Variable
from streampca.outputs.sinks import FlatSink
from streampca.outputs.writers import WRITERS
from streampca.passes.budgets import Demand
from streampca.solvers.job import Estimate, Solution
from streampca.solvers.planning import SOLVERS
from streampca.solvers.spectrum import Spectrum
from streampca.storage.flat import FlatArray
from streampca.summaries.covariance import Covariance

X = planted(200, 4)


class ToyFormat:
    """A line of names after the word TOY, and then rows of float64."""

    def find(self, item):
        if not (item.head or b"").startswith(b"TOY "):
            return None
        line = item.head[: item.head.index(b"\n") + 1]
        names = np.array(line.decode().split()[1:], object)
        rows = (item.data.stamp()[0] - len(line)) // (8 * len(names))
        values = FlatArray(item.name, item.data, len(line), (rows, len(names)), "<f8")
        return Variable(values, ("row", "name"), (0,), [Coordinate("name", ("name",), names)])


class ToySolver:
    truncates = False

    def estimate(self, problem):
        demand = Demand(seconds=0, state=8 * problem.width**2)
        budget = problem.budget(demand, "toy")
        return Estimate("toy", budget, 1, np.inf, demand.peak(budget))

    def solve(self, job):
        data = job.accumulate("scatter", Covariance)
        _, values, vectors = np.linalg.svd(data.summary.scatter)
        return Solution(Spectrum(values, vectors, "toy"), job.scaling(data))


class ToyWriter:
    in_order, beside = False, ()

    @contextmanager
    def open(self, target):
        target.draft.touch()
        yield FlatSink(target.draft, 0, target.dtype)


def test_a_toy_format(tmp_path, monkeypatch):
    for name, rows in (("1.toy", X[:80]), ("2.toy", X[80:])):
        (tmp_path / name).write_bytes(b"TOY a b c d\n" + rows.astype("<f8").tobytes())
    with pytest.raises(streampca.DataError):
        streampca.fit(tmp_path / "1.toy")
    monkeypatch.setitem(FORMATS, "toy", ToyFormat())
    assert_accurate(streampca.fit(tmp_path / "*.toy", 2, features=["b", "c", "d"]), X[:, 1:])


def test_a_toy_solver(monkeypatch):
    with pytest.raises(streampca.OptionError, match="solver='toy'"):
        streampca.StreamingPCA(solver="toy")
    monkeypatch.setitem(SOLVERS, "toy", ToySolver())
    pca = streampca.fit(X, 2, solver="toy")
    assert_accurate(pca, X)
    assert pca.info_.solver == streampca.plan(X, 2, solver="toy").solver == "toy"


def test_a_toy_writer(tmp_path, monkeypatch):
    monkeypatch.setitem(WRITERS, ".raw", ToyWriter())
    pca = streampca.fit(X, 2)
    written = np.fromfile(pca.transform(X, out=tmp_path / "scores.raw"))
    np.testing.assert_array_equal(written.reshape(-1, 2), pca.transform(X))
