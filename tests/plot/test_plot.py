"""Pictures, the report and reprs."""

import base64
import io
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import dask.array as da
import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot
from reference import planted

import streampca
from streampca import plot, report

AWKWARD = ["$x^{$", "$5 to $6", "<script>alert(1)</script>", "a\x1b[31m\nb", "_hidden", "a&b"]
AS_SHOWN = [name.replace("\x1b", "\\x1b").replace("\n", "\\n") for name in AWKWARD]


@pytest.fixture(scope="module")
def named():
    return streampca.fit(pd.DataFrame(planted(50, 6), columns=AWKWARD), 2)


def svg_texts(svg):
    return [node.text for node in ElementTree.fromstring(svg).iterfind(".//{*}text")]


def drawn_texts(figure):
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(svg, format="svg")
    return svg_texts(svg.getvalue())


def test_scree(named):
    ax, total = plot.scree(named, n_effective=8).axes
    shares = named.explained_variance_ratio_
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], shares)
    np.testing.assert_allclose(total.lines[0].get_ydata(), shares.cumsum())
    ends = np.array(ax.collections[0].get_segments())[..., 1]
    np.testing.assert_allclose(ends, shares[:, None] * [0.5, 1.5])  # √(2 / 8) either way


def test_the_rank_is_marked_where_the_model_can_tell(tmp_path):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(400, 4)) @ rng.normal(size=(4, 40)) + rng.normal(size=(400, 40))
    pca = streampca.fit(values, 10)
    figure = plot.scree(pca)
    assert figure.axes[0].lines[-1].get_xdata()[0] == 4.5
    assert "estimated rank: 4" in drawn_texts(figure) and "above it) is 4." in report.page(pca)
    streampca.fit(values, 2).save(tmp_path / "model.h5", state=False)
    unsure = streampca.load(tmp_path / "model.h5")
    assert "rank" not in "".join(drawn_texts(plot.scree(unsure))) + Page(report.page(unsure)).text


def test_a_log_scree_ignores_variances_that_are_rounding():
    pca = streampca.fit(planted(70, 90), None)
    ax = plot.scree(pca, log=True).axes[0]
    assert ax.get_ylim()[0] == pytest.approx(pca.explained_variance_ratio_[-2] / 3)


@pytest.mark.parametrize("wrap", [np.asarray, da.from_array])
def test_few_scores_are_points(named, wrap):
    values = planted(40, 2)
    (ax,) = plot.scores(wrap(values), (1, 0), pca=named).axes
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), values[:, ::-1])
    assert ax.get_xlabel() == f"PC 2 ({named.explained_variance_ratio_[1]:.1%})"


def test_many_scores_are_a_density_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(plot.samples, "ROWS_AT_ONCE", 7000)
    values = planted(30_000, 3)
    values[:7001] = np.nan
    np.save(tmp_path / "scores.npy", values)
    mesh = plot.scores(tmp_path / "scores.npy", (0, 2)).axes[0].collections[0]
    expected = np.histogram2d(*values[7001:, [0, 2]].T, bins=mesh.get_array().shape)[0]
    np.testing.assert_array_equal(mesh.get_array().filled(0), expected.T)


def test_names_stay_text(named):
    assert set(AS_SHOWN) <= set(drawn_texts(plot.loadings(named, 0)))
    color = pd.Series(AWKWARD * 2, name="$a^{$")
    assert {*AS_SHOWN, "$a^{$"} <= set(drawn_texts(plot.scores(planted(12, 2), color=color)))
    color = pd.Series(np.arange(12.0), name="$a^{$")
    assert "$a^{$" in drawn_texts(plot.scores(planted(12, 2), color=color))
    for dims, shape in [("vyx", (6, 2, 2)), ("vx", (6, 4)), ("xv", (4, 6))]:
        field = xr.DataArray(planted(9, 24).reshape(9, *shape), {"v": AWKWARD}, ("time", *dims))
        pca = streampca.fit(field, 1)
        drawn = "".join(drawn_texts(plot.loadings(pca)))
        assert all(name in drawn for name in AS_SHOWN)
    assert (
        "script" not in Page(report.page(streampca.fit(field.transpose("time", "v", "x"), 1))).tags
    )


def test_bars_show_the_largest_loadings():
    pca = streampca.fit(pd.DataFrame(planted(100, 60)).add_prefix("g"), 2)
    (ax,) = plot.loadings(pca, 1).axes
    largest = np.argsort(-np.abs(pca.components_[1]))[: plot.panels.MOST_BARS]
    largest = sorted(largest, key=lambda at: -pca.components_[1, at])
    assert [tick.get_text() for tick in ax.get_yticklabels()] == [f"g{at}" for at in largest]
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], pca.components_[1, largest])


def test_a_spectrum_uses_its_coordinate_after_saving(tmp_path):
    energy = np.geomspace(1, 9, 12)
    coords = {"$e$": ("$e$", energy, {"units": "$_$"})}
    pca = streampca.fit(xr.DataArray(planted(40, 12), coords, ("time", "$e$")), 2)
    pca.save(tmp_path / "model.h5")
    figure = plot.loadings(streampca.load(tmp_path / "model.h5"), 1)
    line = figure.axes[0].lines[0]
    np.testing.assert_array_equal(line.get_xydata().T, [energy, pca.components_[1]])
    assert "$e$ ($_$)" in drawn_texts(figure)


@pytest.mark.parametrize("dims", [("lat", "lon"), ("lon", "lat")])
def test_a_map_has_north_up_and_land_blank(dims):
    values = planted(30, 20).reshape(30, 4, 5)
    values[:, 1, 2] = np.nan
    coords = {"lat": [30.0, 10, -10, -30], "lon": np.arange(5) * 10}
    field = xr.DataArray(values, coords, ("time", "lat", "lon")).transpose("time", *dims)
    pca = streampca.fit(field, 1)
    ax = plot.loadings(pca).axes[0]
    expected = pca.components_labeled()[0].transpose("lat", "lon")
    np.testing.assert_array_equal(ax.collections[0].get_array().filled(np.nan), expected)
    assert (ax.get_ylim(), ax.get_xlim()) == ((-40, 40), (-5, 45))
    assert {"20°S", "20°N", "10°E"} <= set(drawn_texts(ax.figure))


def on_coordinate(name, values, rows=3):
    coords = {"lat": np.arange(rows), name: values}
    data = planted(30, rows * len(values)).reshape(30, rows, -1)
    return streampca.fit(xr.DataArray(data, coords, ("time", "lat", name)), 1)


@pytest.mark.parametrize(
    ("name", "stored", "shown"),
    [
        ("lon", np.r_[0:50:10, 320:360:10], np.r_[0:50:10, -40:0:10]),
        ("lon", np.r_[320:360:10, 0:50:10], np.r_[-40:50:10]),
        ("lon", np.r_[-180:-140:10, 150:180:10], np.r_[180:220:10, 150:180:10]),
        ("lon", np.r_[0:370:10], None),
        ("lon", np.r_[0:40:10, 100:140:10], None),
        ("x", np.r_[0:50:10, 320:360:10], None),
        ("x", np.r_[900, 500:460:-10, 450:420:-10, 300, 100:60:-10], None),
    ],
)
def test_a_map_paints_each_cell_and_nothing_between(name, stored, shown):
    pca, shown = on_coordinate(name, stored), stored if shown is None else shown
    mesh = plot.loadings(pca).axes[0].collections[0]
    edges, row = mesh.get_coordinates()[0, :, 0].data, mesh.get_array()[0]
    painted = ~np.ma.getmaskarray(row)
    centres = ((edges[1:] + edges[:-1]) / 2)[painted]
    np.testing.assert_allclose(np.abs(np.diff(edges))[painted], 10)
    np.testing.assert_allclose(np.sort(centres), np.sort(shown))
    expected = pca.components_[0, np.argsort(shown)]
    np.testing.assert_array_equal(row[painted][np.argsort(centres)], expected)


@pytest.mark.parametrize(
    ("values", "pieces"),
    [
        (np.r_[400:410, 450:460], 2),
        (np.datetime64("2000-01-01", "ns") + np.r_[0:5, 9:14] * np.timedelta64(1, "D"), 2),
        (np.geomspace(1, 1e5, 6), 1),
        ([1000, 925, 850, 700, 600, 500, 400, 300, 250, 200, 150, 100, 70, 50, 30, 20, 10], 1),
    ],
)
def test_a_spectrum_breaks_at_a_hole_and_not_at_uneven_steps(values, pieces):
    pca = on_coordinate("band", values, rows=1)
    line = np.ma.masked_invalid(plot.loadings(pca).axes[0].lines[0].get_ydata())
    assert len(np.ma.clump_unmasked(line)) == pieces
    np.testing.assert_array_equal(line.compressed(), pca.components_[0])


@pytest.mark.parametrize("sample_axes", [("time",), ("y", "x"), ("component", "x")])
@pytest.mark.parametrize("form", ["memory", "dask"])
def test_labelled_scores_go_by_their_coordinate(sample_axes, form, tmp_path):
    shape = (16,) if len(sample_axes) == 1 else (4, 4)
    data = xr.DataArray(planted(16, 6).reshape(*shape, 6), dims=(*sample_axes, "energy"))
    pca = streampca.fit(data, 5, sample_axes=sample_axes)
    scores, plain = pca.transform(data, labeled=True), pca.transform(data)
    dim = scores.dims[-1]
    some = scores.isel({dim: [4, 1, 2]}).transpose(dim, ...)
    some = some.chunk(2) if form == "dask" else some
    for asked, shown in [(None, [1, 2]), ((4, 1), [4, 1])]:
        (ax,) = plot.scores(some, asked, pca=pca).axes
        np.testing.assert_allclose(ax.collections[0].get_offsets(), plain[:, shown])
        assert ax.get_xlabel().startswith(f"PC {shown[0] + 1} (")
    html = report.write(pca, tmp_path / "report.html", scores=some).read_text(encoding="utf-8")
    assert 'alt="Scores on components 2 and 3"' in html
    with pytest.raises(streampca.OptionError, match=r"among \[1, 2, 4\]"):
        plot.scores(some, (0, 1))
    with pytest.raises(streampca.DataError, match="from 0 to 4"):
        plot.scores(some.assign_coords({dim: [5, 1, 2]}), pca=pca)


def test_labelled_scores_in_a_file(tmp_path):
    values = planted(12, 3)
    scores = xr.DataArray(values.T.reshape(3, 3, 4), {"component": [2, 0, 1]}, ("component", *"yx"))
    scores.to_netcdf(tmp_path / "scores.nc")
    (ax,) = plot.scores(tmp_path / "scores.nc").axes
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), values[:, 1:])


def test_a_volume_shows_its_strongest_slices():
    values = planted(20, 5 * 6 * 7).reshape(20, 5, 6, 7)
    values[:, [0, 3]] *= 1e-3
    pca = streampca.fit(values, 1, sample_axes=0)
    for ax, at in zip(plot.loadings(pca).axes, [1, 2, 4], strict=True):
        expected = pca.components_.reshape(5, 6, 7)[at]
        np.testing.assert_array_equal(ax.collections[0].get_array(), expected)
        assert ax.yaxis_inverted() and ax.get_title("left").endswith(f"= {at}")


@pytest.mark.parametrize("shape", [(), (1,), (1, 1), (30, 1), (2, 1, 3)])
def test_odd_feature_shapes(shape):
    pca = streampca.fit(np.random.default_rng(0).random((9, *shape)), 1, sample_axes=0)
    assert any(text.startswith("PC 1") for text in drawn_texts(plot.loadings(pca)))


def test_mistakes_are_refused(named):
    with pytest.raises(streampca.OptionError, match="from 0 to 1"):
        plot.loadings(named, [0, 2])
    with pytest.raises(streampca.DataError, match="two components"):
        plot.scores(planted(9, 1))
    with pytest.raises(streampca.DataError, match="6 columns"):
        plot.scores(planted(9, 6), pca=named)
    with pytest.raises(streampca.DataError, match="9 samples"):
        plot.scores(planted(9, 2), color=[1, 2])
    with pytest.raises(streampca.NotFittedError):
        plot.scree(streampca.StreamingPCA())
    assert not pyplot.get_fignums()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_escaped(named):
    page = Page(report.page(named, scores=planted(30, 2), title=AWKWARD[2]))
    assert "script" not in page.tags and page.text.count(AWKWARD[2]) == 2
    keyed = Page(report.page(named, scores=planted(12, 2), color=AWKWARD * 2))
    assert "script" not in keyed.tags and all(name in keyed.text for name in AS_SHOWN)
    assert f"{named.explained_variance_[1]:.6g}" in page.text
    assert [link.partition(",")[0] for link in page.links] == ["data:image/svg+xml;base64"] * 4
    assert set(AS_SHOWN) <= set(svg_texts(base64.b64decode(page.links[2].partition(",")[2])))
    assert not pyplot.get_fignums()


def test_only_a_report_is_replaced_unasked(named, tmp_path):
    path, scores = tmp_path / "page.html", tmp_path / "scores.npy"
    path.write_text("<!doctype html>mine")
    np.save(scores, planted(9, 3))
    with pytest.raises(FileExistsError):
        report.write(named, path)
    with pytest.raises(streampca.DataError):
        report.write(named, path, scores=scores, overwrite=True)
    np.save(scores, planted(9, 2))
    with pytest.raises(FileExistsError, match="input"):
        report.write(named, scores, scores=scores, overwrite=True)
    assert path.read_text() == "<!doctype html>mine"
    report.write(named, path, title="first", overwrite=True)
    report.write(named, path, title="second")
    html = path.read_text(encoding="utf-8")
    assert "<h1>second</h1>" in html and html == report.page(named, title="second")
    assert sorted(tmp_path.iterdir()) == [path, scores]


def test_reprs():
    pca = streampca.StreamingPCA(12, features=np.arange(40) > 2)
    assert repr(pca).startswith("StreamingPCA(n_components=12, features=<40 values>)\n")
    assert "no data" in repr(pca) and "table" not in Page(pca._repr_html_()).tags
    assert "ddof=1" in repr(pca.partial_fit(planted(1, 40)))
    pca.partial_fit(planted(1999, 40))
    assert re.search(r"12 components of 2,000 samples × 40 features.*1 pass\)", repr(pca))
    assert "2 more" in Page(pca._repr_html_()).text
    frame = pd.DataFrame(planted(50, 6), columns=AWKWARD)
    view = Page(streampca.fit(frame, features=AWKWARD[1:3])._repr_html_())
    assert "script" not in view.tags and AWKWARD[2] in view.text
