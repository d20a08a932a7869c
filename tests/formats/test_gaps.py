"""Masks, nulls and declared values are gaps, on every route."""

import dask.array as da
import dask.dataframe as dd
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
import zarr
from meaning import agrees, data
from numpy.testing import assert_allclose
from scipy import sparse

import streampca

SAMPLE = np.random.default_rng(0).standard_normal((120, 12)) * np.arange(1, 13) + 5


def assert_fits(source, values, **options):
    agrees(streampca.fit(source, 3, **options), np.asarray(values, float))


def test_masked_integers_under_gram():
    X = np.ma.masked_array((data(20, 300) * 10).astype("i2"))
    X[3, ::7] = 9999
    X[3, ::7] = np.ma.masked
    filled = np.where(X.mask, X.mean(0), X.data)
    agrees(streampca.fit(X, 3, solver="gram", missing="mean"), filled)


def test_dask_frame_whose_integer_column_holds_nan():
    frame = pd.DataFrame((data(100, 3) * 10).round(), columns=list("abc"))
    frame.iloc[70, 0] = np.nan
    meta = frame.iloc[:0].astype("i8")  # as read_csv guesses from the first rows
    lazy = dd.from_map(lambda i: frame.iloc[i : i + 50], [0, 50], meta=meta, enforce_metadata=False)
    agrees(streampca.fit(lazy, 2, missing="drop_samples"), frame.dropna().values)


def test_regression_with_a_wholly_missing_row():
    X = data(200, 4)
    y = X @ [1, 2, 3, 4.0]
    X[7] = np.nan
    assert_allclose(streampca.regress(X, y).coef_, [1, 2, 3, 4], rtol=1e-6)


def write_netcdf(path, values, records=None, format="NETCDF4", **attributes):
    """A variable with no _FillValue, on a time axis that may be longer than what is written."""
    with netCDF4.Dataset(path, "w", format=format) as file:
        file.createDimension("time", records or len(values))
        file.createDimension("x", values.shape[1])
        variable = file.createVariable("v", values.dtype, ("time", "x"))
        variable[: len(values)] = values
        variable.setncatts(attributes)
    return path


def unmasked_rows(path):
    with netCDF4.Dataset(path) as file:
        return np.ma.compress_rows(file["v"][:])


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_netcdf_integer_default_fill_is_missing(tmp_path, format):
    """An int16 variable with no _FillValue, whose last 10 records were never written."""
    values = (10 * SAMPLE.copy()).astype("i2")
    path = write_netcdf(tmp_path / "x.nc", values, records=130, format=format)
    np.testing.assert_array_equal(unmasked_rows(path), values)
    assert_fits(path, values)


@pytest.mark.parametrize("limit", ["valid_range", "valid_min", "valid_max"])
def test_netcdf_values_outside_the_valid_range_are_missing(tmp_path, limit):
    """A variable with one record outside its valid_range, valid_min or valid_max."""
    values = SAMPLE.copy()
    values[7] = -9999 if limit == "valid_min" else 9999
    bound = {"valid_range": [-100.0, 100.0], "valid_min": -100.0, "valid_max": 100.0}[limit]
    path = write_netcdf(tmp_path / "x.nc", values, **{limit: bound})
    assert_fits(path, unmasked_rows(path))


def test_zarr_v2_fill_value_of_zero_is_named_as_the_cause(tmp_path):
    """Counts in Zarr v2, with _ARRAY_DIMENSIONS and zarr-python's default fill_value of 0."""
    path, counts = tmp_path / "x.zarr", np.random.default_rng(0).poisson(2, (120, 12))
    dimensions = {"_ARRAY_DIMENSIONS": ["time", "x"]}
    array = zarr.create_array(path, data=counts, zarr_format=2, attributes=dimensions)
    assert array.fill_value == 0
    with pytest.raises(streampca.StreamPCAError, match="fill_value.*missing_values"):
        streampca.fit(path, 3)
    assert_fits(path, array[:], missing_values=())


def test_the_largest_integer_is_a_gap_only_in_netcdf(tmp_path):
    pixels = (100 * SAMPLE).clip(0).astype("u2")
    pixels[5, 5] = 65535
    zarr.create_array(tmp_path / "x.zarr", data=pixels, dimension_names=("time", "x"))
    assert_fits(tmp_path / "x.zarr", pixels)
    path = write_netcdf(tmp_path / "x.nc", pixels)
    assert_fits(path, unmasked_rows(path), missing="drop_samples")
    assert_fits(path, pixels, missing_values=())


@pytest.mark.parametrize("make", [np.asarray, sparse.csc_array, pd.DataFrame, da.from_array])
@pytest.mark.parametrize("dtype", ["i2", "f4"])
def test_missing_values_in_any_container(make, dtype):
    values = SAMPLE.astype(dtype)
    values[3, 4], values[9, 1] = -999, -998
    options = {"missing_values": [-999, -998], "missing": "drop_samples"}
    assert_fits(make(values), np.delete(values, [3, 9], axis=0), **options)


def test_missing_values_that_cannot_be_honoured():
    for source, marks, message in [
        (sparse.csr_array(SAMPLE), 0, "is sparse"),
        (SAMPLE, "NA", "numbers"),
        (streampca.open(SAMPLE), -999, "already open"),
    ]:
        with pytest.raises(streampca.OptionError, match=message):
            streampca.fit(source, missing_values=marks)


def test_anomalies_are_not_held_to_the_valid_range_of_their_field(tmp_path):
    path = write_netcdf(tmp_path / "x.nc", SAMPLE + 280, valid_range=[150.0, 400.0])
    with xr.open_dataarray(path) as kelvin, xr.set_options(keep_attrs=True):
        assert_fits(kelvin - kelvin.mean("time"), SAMPLE)


@pytest.mark.parametrize("missing", ["mean", "drop_samples"])
def test_the_remedies_for_a_gap_in_a_query_work(missing):
    query = SAMPLE[:5].copy()
    query[2, 3] = np.nan
    with pytest.raises(streampca.DataError, match=f'`samples`.*fit the model with.*"{missing}"'):
        streampca.fit(SAMPLE, 2).transform(query)
    assert streampca.fit(SAMPLE, 2).transform(query, samples=[0, 1, 3, 4]).shape == (4, 2)
    scores = streampca.fit(SAMPLE, 2, missing=missing).transform(query)
    assert np.isnan(scores).any(axis=1).tolist() == [False, False, missing != "mean", False, False]
