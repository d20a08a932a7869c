"""Options of different jobs, used together."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import xarray as xr

import streampca

TIMES = pd.date_range("2000", periods=48, freq="MS")
DAYS = (TIMES - TIMES[0]).days.to_numpy()
TROPICS = {"lat": slice(-30, 30)}
ANOMALIES = {"groups": "time.month", "covariates": "time", "feature_factor": "coslat"}


def residuals(values, *terms):
    design = np.column_stack([np.ones(len(values)), *terms])
    return values - design @ np.linalg.lstsq(design, values, rcond=None)[0]


def variances(centred, count):
    return np.linalg.svd(centred, compute_uv=False)[:count] ** 2 / (len(centred) - 1)


def field(lat=(60, 30, 10, -20, -50), lon=(0, 20, 40)):
    noise = np.random.default_rng(0).normal(size=(48, len(lat), len(lon)))
    known = 20 * np.sin(TIMES.month.to_numpy()) + DAYS / 100
    coords = {"time": TIMES, "lat": list(lat), "lon": list(lon)}
    return xr.DataArray(noise + known[:, None, None], coords, name="sst")


def test_a_region_of_anomalies_is_reconstructed_in_the_order_of_its_axes(tmp_path):
    region = field().sel(lat=slice(30, -30))
    factor = np.repeat(np.sqrt(np.cos(np.deg2rad(region.lat.values))), 3)
    left = residuals(region.values.reshape(48, -1), np.eye(12)[TIMES.month - 1], DAYS) * factor
    rest = np.linalg.svd(left)[2][2:]
    expected = region - (left @ rest.T @ rest / factor).reshape(region.shape)
    levels = xr.concat([field(), 2 * field()], pd.Index([500, 850], name="level"))
    levels.transpose("lat", "level", "time", "lon").to_netcdf(path := tmp_path / "in.nc")
    sel = {**TROPICS, "level": 500}
    pca = streampca.fit(path, 2, sel=sel, **ANOMALIES)
    found = xr.load_dataarray(pca.reconstruct(path, sel=sel, out=tmp_path / "out.nc"))
    xr.testing.assert_allclose(
        found.reset_coords(drop=True), expected.transpose("lat", "time", "lon")
    )


@pytest.fixture
def calls(tmp_path):
    to_bed = pytest.importorskip("bed_reader").to_bed
    calls = np.random.default_rng(0).integers(0, 3, (2, 20, 8)).astype(float)
    for at, each in enumerate(calls, 1):
        names = {"sid": [f"rs{at}{n}" for n in range(8)], "chromosome": [str(at)] * 8}
        to_bed(tmp_path / f"chr{at}.bed", each, properties=names)
    return calls


def test_sel_may_leave_out_whole_files_of_those_side_by_side(calls, tmp_path):
    files = tmp_path / "chr*.bed"
    pca = streampca.fit(files, 2, stack="features", sel={"chromosome": "2"})
    np.testing.assert_allclose(pca.explained_variance_, variances(residuals(calls[1]), 2), 1e-5)
    with pytest.raises(streampca.StreamPCAError, match="nothing at 3"):
        streampca.fit(files, 2, stack="features", sel={"chromosome": "3"})


def test_a_glob_of_chromosomes_is_told_to_stack_by_features(calls, tmp_path):
    with pytest.raises(streampca.StreamPCAError, match='stack="features"'):
        streampca.fit(tmp_path / "chr*.bed", 2)
    pca = streampca.fit(tmp_path / "chr*.bed", 2, stack="features")
    np.testing.assert_allclose(
        pca.explained_variance_, variances(residuals(np.hstack(calls)), 2), 1e-5
    )


@pytest.mark.parametrize("edge", [27.5, 30, 35, 55, 90])
def test_the_latitudes_of_a_strip_do_not_overlap(edge):
    from matplotlib import pyplot

    from streampca import plot

    data = field(np.linspace(-edge, edge, 13), range(0, 360, 10))
    pca = streampca.fit(data, 1)
    figure = plot.modes(pca, pca.transform(data, labeled=True))
    figure.draw_without_rendering()
    ax = figure.axes[0]
    low, high = ax.get_ylim()
    shown = [label for label in ax.get_yticklabels() if low <= label.get_position()[1] <= high]
    boxes = [label.get_window_extent() for label in shown]
    pyplot.close(figure)
    assert len(boxes) > 1
    assert all(below.y1 < above.y0 for below, above in pairwise(boxes))


@pytest.mark.parametrize(
    "times",
    [
        TIMES.tz_localize("UTC").tz_convert("Europe/Paris"),
        list(TIMES),
        TIMES.date,
        xr.date_range("2000", periods=48, freq="MS", calendar="all_leap", use_cftime=True).values,
    ],
    ids=["zoned", "timestamps", "dates", "cftime"],
)
def test_dates_that_are_objects_count_in_days(times):
    values = field().values.reshape(48, -1)
    days = [(each - times[0]).days for each in times] if hasattr(times[0], "calendar") else DAYS
    pca = streampca.fit(values, 2, covariates=times)
    np.testing.assert_allclose(pca.explained_variance_, variances(residuals(values, days), 2))
    scores = pca.transform(values, covariates=times)
    if days is DAYS:
        np.testing.assert_allclose(pca.transform(values, covariates=TIMES), scores, atol=1e-9)


def test_sel_on_a_column_of_numbers_is_told_to_set_it_aside():
    values = field().values[:, 0]
    table = pd.DataFrame(values, columns=list("abc")).assign(year=TIMES.year)
    with pytest.raises(streampca.StreamPCAError, match="ids='year'"):
        streampca.fit(table, 2, sel={"year": 2001})
    pca = streampca.fit(table, 2, sel={"year": 2001}, ids="year")
    np.testing.assert_allclose(pca.explained_variance_, variances(residuals(values[12:24]), 2))


LOCAL = TIMES.tz_localize("Asia/Tokyo")  # whose months begin on the last day of UTC's
ZONED = {
    "index": lambda values: pd.DataFrame(values, LOCAL.rename("time")),
    "column": lambda values: pd.DataFrame(values).assign(time=LOCAL),
    "arrow": lambda values: pa.table(pd.DataFrame(values).add_prefix("x").assign(time=LOCAL)),
    "level": lambda values: pd.DataFrame(values).assign(time=LOCAL).set_index("time", append=True),
    "coordinate": lambda values: xr.DataArray(values, {"time": LOCAL}, ("time", "place")),
}


@pytest.mark.parametrize("holder", ZONED)
def test_zoned_times_have_the_years_of_their_own_zone(holder):
    values = field().values.reshape(48, -1)
    data = ZONED[holder](values)
    pca = streampca.fit(data, 2, groups="time.year")
    expected = variances(residuals(values, np.eye(4)[TIMES.year - 2000]), 2)
    np.testing.assert_allclose(pca.explained_variance_, expected)
    pca = streampca.fit(data, 2, sel={"time": "2001"})
    np.testing.assert_allclose(pca.explained_variance_, variances(residuals(values[12:24]), 2))


def test_a_forgotten_sel_is_named():
    pca = streampca.fit(field(), 2, sel=TROPICS)
    with pytest.raises(streampca.StreamPCAError, match="`sel`"):
        pca.transform(field())


def test_coslat_takes_each_variables_own_latitude_on_a_staggered_grid():
    u, v = field(), field(lat=(45, 20, -5)).rename(lat="lat_v")
    winds = xr.Dataset({"u": u, "v": v})
    winds.lat.attrs["units"] = winds.lat_v.attrs["units"] = "degrees_north"
    pca = streampca.fit(winds, 2, dataset=["u", "v"], feature_factor="coslat")
    values = (
        np.hstack([u.values, v.values]) * np.cos(np.deg2rad([*u.lat, *v.lat_v]))[:, None] ** 0.5
    )
    expected = variances(residuals(values.reshape(48, -1)), 2)
    np.testing.assert_allclose(pca.explained_variance_, expected)


def test_a_csv_does_not_turn_local_times_into_the_months_of_utc(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).random((len(LOCAL), 3)), columns=list("abc"))
    frame.assign(time=LOCAL).to_csv(tmp_path / "local.csv", index=False)
    with pytest.raises(streampca.OptionError, match="needs dates"):
        streampca.fit(tmp_path / "local.csv", groups="time.month")
    frame.assign(time=LOCAL.tz_convert("UTC")).to_csv(tmp_path / "utc.csv", index=False)
    pca = streampca.fit(tmp_path / "utc.csv", groups="time.month")
    months = LOCAL.tz_convert("UTC").month
    np.testing.assert_allclose(pca.var_, (frame - frame.groupby(months).transform("mean")).var())
