"""Results as Parquet and CSV, with the ids of every kind of input."""

import anndata as ad
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from reference import planted

import streampca
import streampca.plot
from streampca.outputs import mapping

X = planted(24, 5)
PCA = streampca.fit(X, 2)
SCORES = PCA.transform(X)
IDS = [f"cell{at}" for at in range(24)]


@pytest.fixture(params=["parquet", "csv"])
def written(request, tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "CHUNK_BYTES", 100)

    def write(data, method=PCA.transform, **options):
        write.path = method(data, out=tmp_path / f"out.{request.param}", overwrite=True, **options)
        return getattr(pd, f"read_{request.param}")(write.path)

    return write


@pytest.mark.parametrize("rows", [slice(None), slice(3, 20, 4), [20, 1, 13, 1], slice(0, 0)])
def test_barcodes_of_a_stack(rows, written, tmp_path):
    for at, part in enumerate((slice(10), slice(10, 24))):
        ad.AnnData(X[part], pd.DataFrame(index=IDS[part])).write_h5ad(tmp_path / f"{at}.h5ad")
    out = written(f"{tmp_path}/*.h5ad", samples=rows)
    assert out["obs"].tolist() == np.array(IDS)[rows].tolist()
    assert_allclose(out[["PC1", "PC2"]].astype(float), SCORES[rows])


@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_coordinates_of_a_grid(calendar, written, tmp_path):
    time = xr.date_range("2001-02-27", periods=6, calendar=calendar, use_cftime=True)
    coords = {"time": time, "lat": [10.5, 20, 30, 40]}
    xr.DataArray(X.reshape(6, 4, 5), coords, ("time", "lat", "band")).to_netcdf(tmp_path / "x.nc")
    out = written(tmp_path / "x.nc", sample_axes=("time", "lat"))
    assert [str(day)[:10] for day in out["time"]] == [str(day)[:10] for day in time.repeat(4)]
    assert out["lat"].tolist() == coords["lat"] * 6
    assert_allclose(out[["PC1", "PC2"]], SCORES)


def test_batches_and_plain_arrays(written):
    assert list(written(X)) == list(written(pd.DataFrame(X))) == ["PC1", "PC2"]
    assert list(written(X, PCA.reconstruction_error)) == ["error"]
    frame = pd.DataFrame(X).assign(name=[None] * 12 + IDS[12:])
    out = written(iter([frame[:12], frame[12:]]))
    assert out["index"].tolist() == list(range(24))
    assert out["name"][:12].isna().all() and out["name"][12:].tolist() == IDS[12:]


def test_scores_are_read_again(written):
    frame = pd.DataFrame(X).assign(chromosome=["1", "2", "X"] * 8, lat=X[:, 0], key=range(24))
    vectors = pd.DataFrame({"key": range(24), "v": list(X)})
    for data, ids in ((frame, ["chromosome", "lat", "key"]), (vectors, None)):
        written(data, ids=ids)
        assert_allclose(PCA.inverse_transform(written.path), PCA.inverse_transform(SCORES))
        points = streampca.plot.scores(written.path, pca=PCA).axes[0].collections[0].get_offsets()
        assert_allclose(points, SCORES)


def test_data_that_is_given_back_has_its_column_names(written):
    frame = pd.DataFrame(X, columns=list("abcde")).assign(name=IDS)
    pca = streampca.fit(frame, None)
    for data, method in (
        (frame, pca.reconstruct),
        (written(frame, pca.transform), pca.inverse_transform),
    ):
        pd.testing.assert_frame_equal(written(data, method), frame[["name", *"abcde"]])


def test_parquet_keeps_the_types_of_ids(tmp_path):
    ids = {
        "key": pa.array([None, *range(2**62, 2**62 + 23)]),
        "when": pa.array(range(24), pa.timestamp("ms", "Europe/Paris")),
        "hash": pa.array([bytes([at]) for at in range(24)]),
    }
    table = pa.table({**ids, "v": list(X.astype("f4"))})
    out = pq.read_table(PCA.transform(table, out=tmp_path / "s.parquet"))
    assert out.select(list(ids)).equals(pa.table(ids))
    assert out["v"].type.value_type == pa.float32()
    assert pd.read_csv(PCA.transform(table, out=tmp_path / "s.csv"))["hash"][10] == "0a"


def test_long_ids_beside_gaps_are_exact(tmp_path):
    keys = [None, *range(2**62, 2**62 + 23)]
    frame = pd.DataFrame(X).add_prefix("x").assign(key=pd.array(keys, "Int64"))
    reader = pa.table(frame).to_reader(12)
    for data in (frame, dd.from_pandas(frame, 2), iter([frame[:12], frame[12:]]), reader):
        out = PCA.transform(data, ids="key", out=tmp_path / "s.parquet", overwrite=True)
        assert pq.read_table(out)["key"].to_pylist() == keys


def test_formulas_stay_text_in_a_csv(tmp_path):
    ids = ["=1+1", "+a", "-b", "@c", " =d", "\te", "-5", 'f,"g"']
    frame = pd.DataFrame(X[:8]).assign(**{"=name": ids, "PC1": "x"})
    out = pd.read_csv(PCA.transform(frame, out=tmp_path / "s.csv"))
    assert list(out) == ["'=name", "PC1_", "PC1", "PC2"]
    assert out["'=name"].tolist() == [f"'{each}" for each in ids[:6]] + ids[6:]
