"""No option is ignored, and looking at data uses none of it up."""

from contextlib import suppress

import dask.array as da
import numpy as np
import pytest
import zarr
from meaning import agrees, data
from numpy.testing import assert_allclose

import streampca
from streampca import StreamPCAError


def test_planning_consumes_no_batch():
    X = data(100, 4)
    batches = iter(np.split(X, 4))
    with suppress(StreamPCAError):
        streampca.plan(batches, 2)
    agrees(streampca.fit(batches, 2), X)


def test_options_apply_to_opened_batches():
    X = data(100, 4)
    opened = streampca.open(iter(np.split(X, 4)))
    agrees(streampca.fit(opened, 2, samples=slice(0, 50)), X[:50])


def test_opened_batches_can_be_planned_and_then_fitted():
    X = data(100, 4)
    batches = streampca.open(iter(np.split(X, 4)), samples=slice(10, None))
    assert streampca.plan(batches, 2).solver == "covariance"
    agrees(streampca.fit(batches, 2, samples=slice(None, None, 2)), X[10::2])


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (streampca.open(data(9, 3)), {"unwritten": "fill"}, "pass unwritten to streampca.open"),
        (da.from_array(data(9, 3)), {"unwritten": "skip"}, "needs the path"),
        (data(9, 3), {"n_comps": 2}, "did you mean 'n_components'"),
        (data(9, 3), {"zero_center": False}, "did you mean 'center'"),
    ],
)
def test_what_cannot_be_honoured_is_refused(source, options, message):
    with pytest.raises(streampca.OptionError, match=message):
        streampca.fit(source, **options)


def test_an_absurd_declared_shape(tmp_path):
    X, path = data(100, 4), tmp_path / "x.zarr"
    zarr.create_array(path, shape=(10**15, 4), chunks=(100, 4), dtype="f8")[:100] = X
    model = streampca.fit(path, 2, samples=slice(100))
    agrees(model, X)
    assert_allclose(model.transform(path, samples=slice(100)), model.transform(X))
    with pytest.raises(streampca.MemoryLimitError, match="out="):
        model.transform(path)
