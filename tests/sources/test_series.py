"""Stacks and streams: data that comes in several parts."""

import numpy as np
import pandas as pd
import pytest

import streampca
from streampca.errors import DataError, OptionError
from streampca.formats.labels import Coordinate, Labels
from streampca.sources import alignment


def test_a_side_column_is_loaded_and_indexed_once(monkeypatch):
    loads, indexes = [], []

    class Counted:
        def __array__(self, dtype=None, copy=None):
            loads.append(1)
            return np.arange(40)[::-1]

    def labels(values, size):
        return Labels((size,), ("id",), (Coordinate("id", ("id",), values),))

    build = alignment._Index.__init__
    monkeypatch.setattr(alignment._Index, "__init__", lambda *a: indexes.append(build(*a)))
    parts = [labels(ids, 10) for ids in np.split(np.arange(40), 4)]
    rows = alignment.rows_beside(labels(Counted(), 40), parts, "y")
    assert list(rows) == list(range(39, -1, -1))
    assert len(loads) == len(indexes) == 1


def test_the_first_pair_with_common_times_is_named():
    days = pd.date_range("2000", periods=30)
    frames = [pd.DataFrame(np.eye(10), days[at : at + 10]) for at in (0, 20, 7, 0)]
    with pytest.raises(DataError, match="item 0 and item 2 .* have 3 of their times"):
        streampca.open(frames)


@pytest.mark.parametrize("samples", [slice(0, 5, 0), slice(0.5, 4), slice("a", "b")])
def test_a_slice_of_a_stream_must_hold_positions(samples):
    with pytest.raises(OptionError, match="count forwards"):
        streampca.fit(iter([np.eye(6)]), 2, samples=samples)


def test_a_stack_has_the_rounding_of_its_coarsest_part():
    converted = streampca.open(np.eye(3, dtype="f4")).changed(epsilon=2.0**-23)  # as a tensor is
    assert streampca.open([converted, np.eye(3, dtype="f2")]).rounding == 2.0**-10
