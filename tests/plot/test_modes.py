"""Maps, series and colours: each value is drawn where its labels say."""

import anndata
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.colors import to_rgb
from reference import SAMPLES, planted

import streampca
from streampca import plot, report


def image_of(ax):
    """The centres of the columns and rows of a mesh, and its values."""
    mesh = ax.collections[0]
    corners = mesh.get_coordinates().data
    x, y = corners[0, :, 0], corners[:, 0, 1]
    return (x[1:] + x[:-1]) / 2, (y[1:] + y[:-1]) / 2, np.ma.filled(mesh.get_array(), np.nan)


def field(times, **coords):
    shape = tuple(map(len, coords.values()))
    values = planted(len(times), np.prod(shape)).reshape(-1, *shape)
    return xr.DataArray(values, {"time": times, **coords}, ("time", *coords), "field")


def legend_of(ax):
    legend = ax.get_legend()
    pairs = zip(legend.get_texts(), legend.legend_handles, strict=True)
    return {text.get_text(): to_rgb(mark.get_color()) for text, mark in pairs}


@pytest.mark.parametrize("west", [-20, 160, 60])
@pytest.mark.parametrize("lowest", [-180, 0])
def test_a_curvilinear_map_has_each_cell_in_its_place(west, lowest):
    j, i = np.mgrid[:12, :20]
    north, east = 2.0 * j - 0.5 * i, west + 2.0 * i + 0.5 * j
    data = field(np.arange(9), j=np.arange(12), i=np.arange(20)).assign_coords(
        nav_lat=(("i", "j"), north.T), nav_lon=(("j", "i"), (east - lowest) % 360 + lowest)
    )
    pca = streampca.fit(data, 1)
    x, y, image = image_of(plot.loadings(pca).axes[0])
    assert np.ptp(x) < 50
    columns = np.abs((x - east.reshape(-1, 1) + 180) % 360 - 180).argmin(axis=1)
    rows = np.abs(y - north.reshape(-1, 1)).argmin(axis=1)
    np.testing.assert_array_equal(image[rows, columns], pca.components_[0])
    assert np.isnan(image[[0, -1], [0, -1]]).all()  # corners that the tilted grid does not reach
    assert np.isfinite(
        image[rows.reshape(12, 20)[3, 10] : rows.reshape(12, 20)[8, 10], len(x) // 2]
    ).all()


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the sample files are not here")
def test_a_tripolar_ocean_grid_has_no_tears():
    pca = streampca.fit(SAMPLES / "seaice_landmask.nc", 1, dataset="siconc")
    x, y, image = image_of(plot.loadings(pca).axes[0])
    assert np.ptp(x) > 358
    assert np.isfinite(image[(y > 85) | ((y > -61) & (y < -58))]).all()  # open sea all round
    assert np.isnan(image[np.ix_((y > 15) & (y < 28), (x % 360 > 5) & (x % 360 < 25))]).all()


def test_a_map_is_of_latitude_and_longitude_however_many_levels():
    data = field(np.arange(9), lev=np.arange(8), lat=[10.0, 0, -10], lon=[0.0, 10, 20, 30])
    pca = streampca.fit(data, 1)
    for ax in plot.loadings(pca).axes:
        level = int(ax.get_title("left").rpartition("lev = ")[2])
        np.testing.assert_array_equal(image_of(ax)[2], pca.components_labeled()[0, level])


def test_stations_are_dots_on_a_map():
    data = field(np.arange(9), station=list("abc")).assign_coords(
        lat=("station", [5.0, -3, 9]), lon=("station", [175.0, -170, 178])
    )
    pca = streampca.fit(data, 1)
    dots = plot.loadings(pca).axes[0].collections[0]
    np.testing.assert_array_equal(dots.get_offsets(), [[175, 5], [190, -3], [178, 9]])
    np.testing.assert_array_equal(dots.get_array(), pca.components_[0])


@pytest.mark.parametrize("calendar", ["standard", "360_day", "noleap"])
@pytest.mark.parametrize("labelled", [False, True])
def test_a_series_of_stacked_files_is_in_the_order_and_calendar_of_its_times(
    calendar, labelled, tmp_path
):
    times = xr.date_range("1850", periods=8, freq="YS", calendar=calendar)
    data, paths = (
        field(times, lat=[0.0, 5], lon=[0.0, 5, 10]),
        [tmp_path / "a.nc", tmp_path / "b.nc"],
    )
    data[4:].to_netcdf(paths[0])
    data[:4].to_netcdf(paths[1])
    pca = streampca.fit(paths, 2)
    scores, given = pca.transform(paths, labeled=labelled), None if labelled else paths
    line = plot.modes(pca, scores, 1, data=given).axes[1].lines[0]
    years = np.arange(1850, 1858)
    np.testing.assert_array_equal(line.get_xdata(), times if calendar == "standard" else years)
    np.testing.assert_allclose(line.get_ydata(), pca.transform(data)[:, 1])
    if calendar != "standard":
        dots = plot.scores(scores, color="time", data=given).axes[0].collections[0]
        np.testing.assert_allclose(dots.get_array(), np.roll(years, 4))


def test_a_long_series_keeps_its_extremes(monkeypatch):
    monkeypatch.setattr(plot.samples, "ROWS_AT_ONCE", 5000)
    times = pd.date_range("2000", periods=12_000, freq="h")
    data = field(times, band=[1.0, 2, 3])
    pca = streampca.fit(data, 1)
    ax = plot.modes(pca, pca.transform(data), data=data).axes[1]
    stretches = pca.transform(data).reshape(600, 20)
    ends = np.array(ax.collections[0].get_segments())[..., 1]
    np.testing.assert_allclose(ends.T, [stretches.min(axis=1), stretches.max(axis=1)])
    np.testing.assert_allclose(ax.lines[0].get_ydata(), stretches.mean(axis=1))


@pytest.mark.parametrize(("pixels", "step"), [(1000, 1), (12, 2)])
def test_a_map_of_scores_is_blank_where_samples_were_left_out(pixels, step, monkeypatch, tmp_path):
    monkeypatch.setattr(plot.components, "MOST_PIXELS", pixels)
    monkeypatch.setattr(plot.samples, "ROWS_AT_ONCE", 7)
    cube, kept = planted(48, 30).reshape(6, 8, 30), np.arange(48) % 5 > 0
    source = streampca.open(cube, sample_axes=(0, 1), samples=np.flatnonzero(kept)[::-1])
    pca = streampca.fit(source, 2)
    path = pca.transform(source, out=tmp_path / "scores.npy")
    spectrum, ax = plot.modes(pca, path, 1, data=source).axes
    expected = np.where(kept, pca.transform(cube)[:, 1], np.nan).reshape(6, 8)
    np.testing.assert_allclose(image_of(ax)[2], expected[::step, ::step])
    np.testing.assert_array_equal(spectrum.lines[0].get_ydata(), pca.components_[1])
    with pytest.raises(streampca.DataError, match="48 samples, but there are scores of 38"):
        plot.modes(pca, path, data=cube)


@pytest.fixture
def cells(tmp_path):
    kinds = pd.Categorical(["10", "9", None, "2"] * 5)
    obs = pd.DataFrame({"kind": kinds, "depth": np.arange(20.0)}, [f"c{at}" for at in range(20)])
    adata = anndata.AnnData(planted(20, 4), obs, pd.DataFrame(index=list("wxyz")))
    adata.write_h5ad(tmp_path / "cells.h5ad")
    return adata, tmp_path / "cells.h5ad"


def test_named_colours_are_matched_by_label(cells):
    adata, path = cells
    pca = streampca.fit(path, 2)
    some = pca.transform(path, labeled=True)[[7, 3, 12]]
    for color, expected in [("depth", [7, 3, 12]), ("y", adata.X[[7, 3, 12], 2])]:
        dots = plot.scores(some, color=color, data=path).axes[0].collections[0]
        np.testing.assert_array_equal(dots.get_array(), expected)
    bare = plot.scores(pca.transform(path), color=adata.obs["depth"][::-1], data=path)
    np.testing.assert_array_equal(bare.axes[0].collections[0].get_array(), np.arange(20))
    with pytest.raises(streampca.OptionError, match="'kind', 'depth'"):
        plot.scores(some, color="knid", data=path)
    with pytest.raises(streampca.OptionError, match="data="):
        plot.scores(some, color="kind")


def test_categories_have_the_colours_of_their_legend(cells):
    adata, path = cells
    values = np.column_stack([np.arange(20.0), np.zeros(20)])
    (ax,) = plot.scores(values, color="kind", data=path).axes
    legend, dots = legend_of(ax), ax.collections[0]
    assert list(legend) == ["2", "9", "10", "missing"] and len(set(legend.values())) == 4
    kinds = adata.obs["kind"].astype(object).fillna("missing").to_numpy()
    expected = [legend[kind] for kind in kinds[dots.get_offsets()[:, 0].astype(int)]]
    np.testing.assert_array_equal(dots.get_facecolors()[:, :3], expected)


def test_rare_categories_share_one_colour():
    kinds = np.r_[np.arange(100), np.arange(50, 78)].astype(str)
    legend = legend_of(plot.scores(planted(128, 2), color=kinds).axes[0])
    assert list(legend) == [*map(str, range(50, 78)), "72 others"]
    assert len(set(legend.values())) == 29


def test_many_coloured_scores_are_all_drawn(monkeypatch):
    monkeypatch.setattr(plot.samples, "ROWS_AT_ONCE", 7000)
    values = np.random.default_rng(0).normal(size=(30_000, 2))
    values[5], values[-1] = np.nan, 9
    known, color = np.delete(values, 5, 0), values.sum(axis=1) ** 2
    image = image_of(plot.scores(values, color=color).axes[0])[2]
    sums, counts = (
        np.histogram2d(*known.T, image.shape, weights=weights)[0].T
        for weights in (np.delete(color, 5), None)
    )
    np.testing.assert_allclose(image, sums / np.where(counts, counts, np.nan))
    kinds = np.where(values[:, 0] > 8, "lone", np.where(values[:, 0] > 0, "right", "left"))
    (ax,) = plot.scores(values, color=kinds).axes
    (x, _, image), legend = image_of(ax), legend_of(ax)
    np.testing.assert_array_equal(image[..., 3], counts > 0)
    for kind, side in [("left", x < -0.1), ("right", (x > 0.1) & (x < 8)), ("lone", x > 8)]:
        assert set(map(tuple, image[(counts > 0) & side][:, :3])) == {legend[kind]}


def test_a_table_of_scores_goes_by_its_headings():
    table = pd.DataFrame(planted(9, 3), columns=["weight", "PC3", "PC1"])
    dots = plot.scores(table, color="weight").axes[0].collections[0]
    np.testing.assert_array_equal(dots.get_offsets(), table[["PC1", "PC3"]])
    np.testing.assert_array_equal(dots.get_array(), table["weight"])


def test_the_report_picks_what_suits_the_samples(cells):
    movie = field(pd.date_range("2000", periods=9), lat=[0.0, 5], lon=[0.0, 5, 10])
    for data, count, series, points in [(movie, 2, 1, 1), (movie, 1, 1, 0), (cells[1], 2, 0, 1)]:
        pca = streampca.fit(data, count)
        html = report.page(pca, scores=pca.transform(data), data=data)
        assert html.count('alt="PC 1 scores"') == series and html.count('alt="Scores') == points
    with pytest.raises(streampca.OptionError, match="give scores"):
        report.page(pca, color="kind")
    with pytest.raises(FileExistsError, match="input"):
        report.write(pca, data, scores=pca.transform(data), data=data, overwrite=True)


def test_the_report_names_components_that_sampling_could_mix():
    basis = np.linalg.qr(np.random.default_rng(0).normal(size=(200, 40)))[0]
    spreads = np.r_[100, 50, 49.5, 49, 20, 19.9, np.ones(34)]
    html = report.page(streampca.fit(basis * spreads, 8, center=False))
    assert "of components 2 to 4, and of components 5 and 6 are" in html
