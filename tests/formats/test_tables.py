"""Parquet, Arrow and frames: one rule for their columns, and the values that pandas reads."""

import itertools
import subprocess
import sys

import dask.dataframe as dd
import fsspec
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from reference import assert_accurate, planted
from servers import http_server
from storage_checks import assert_fits, assert_reads, assert_refused, open_files

import streampca
from streampca.storage.tables import arrays

X = planted(300, 6, dtype=np.float32)
NAMES = list("abcdef")
IDS = [f"s{at}" for at in range(300)]
FRAME = pd.DataFrame(X, columns=NAMES).assign(name=IDS)
VECTORS = pd.DataFrame({"id": np.arange(300), "v": list(X), "name": IDS})


def arrow(frame):
    return pa.Table.from_pandas(frame, preserve_index=False)


def ipc_stream(frame, path):
    with pa.ipc.new_stream(path, arrow(frame).schema) as writer:
        writer.write_table(arrow(frame), 70)


def saved(write, name):
    def make(frame, folder):
        write(frame, folder / name)
        return folder / name

    return make


FORMS = {
    "parquet": saved(lambda f, p: f.to_parquet(p, row_group_size=130), "x.parquet"),
    "polars parquet": saved(lambda f, p: pl.from_pandas(f).write_parquet(p), "x.bin"),
    "feather": saved(lambda f, p: pyarrow.feather.write_feather(f, p, chunksize=70), "x.feather"),
    "polars ipc": saved(lambda f, p: pl.from_pandas(f).write_ipc(p), "x.arrow"),
    "ipc stream": saved(ipc_stream, "x.arrow"),
    "pandas": lambda frame, _: frame,
    "pandas on arrow": lambda frame, _: arrow(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda frame, _: pl.from_pandas(frame),
    "sliced arrow": lambda frame, _: arrow(pd.concat([frame[:9], frame]))[9:],
    "dask": lambda f, _: dd.from_pandas(arrow(f).to_pandas(types_mapper=pd.ArrowDtype), 3),
}
each_form = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(arrays, "BATCH_BYTES", 1000)
    monkeypatch.setattr(arrays, "LEAST_BATCH_ROWS", 1)
    monkeypatch.setattr(arrays, "COLUMN_BATCH_ROWS", 50)


@each_form
@pytest.mark.parametrize("frame", [FRAME, VECTORS], ids=["columns", "vectors"])
def test_every_form_gives_its_values_and_ids(form, frame, tmp_path):
    data, rows = form(frame, tmp_path), [299, 3, 140, 141, 20, 77, 250]
    assert_reads(data, X)
    pca = streampca.fit(data, 2)
    out = pd.read_csv(pca.transform(data, samples=rows, out=tmp_path / "s.csv"))
    assert list(out) == ["id"] * ("id" in frame) + ["name", "PC1", "PC2"]
    assert out["name"].tolist() == [IDS[at] for at in rows]
    np.testing.assert_allclose(out[["PC1", "PC2"]], pca.transform(X[rows]), atol=1e-5)
    assert not open_files(tmp_path)


@each_form
def test_named_columns_are_no_features(form, tmp_path):
    keep, weights = np.arange(300) % 3 > 0, np.arange(300) % 4
    data = form(FRAME.assign(keep=keep, w=weights, code=np.arange(300)), tmp_path)
    pca = streampca.fit(data, 3, samples="keep", sample_weight="w", ids="code")
    assert list(pca.feature_names_in_) == NAMES
    assert_accurate(pca, np.repeat(X, weights * keep, axis=0))
    np.testing.assert_allclose(pca.transform(data), pca.transform(X), atol=1e-5)


@each_form
def test_gaps_and_lengths_of_vectors(form, tmp_path):
    rows = X.astype(float).tolist()
    rows[0], rows[150][2] = None, None
    data = form(pd.DataFrame({"v": rows}), tmp_path)
    assert_refused(data, "missing")
    assert_fits(data, np.delete(X, [0, 150], axis=0), missing="drop_samples")
    rows[150], rows[60], rows[61] = rows[1], rows[1][:5], [*rows[1], 1.0]
    assert_refused(form(pd.DataFrame({"v": rows}), tmp_path), "row 60 of 'v' .* has 5 values")


@pytest.mark.parametrize("form", ["parquet", "pandas"])
def test_which_column_holds_the_vectors(form, tmp_path):
    tokens = [list(range(at % 4)) for at in range(300)]
    data = FORMS[form](VECTORS.assign(w=list(2 * X), tokens=tokens), tmp_path)
    assert_refused(data, "dataset=: 'v', 'w'")
    assert_refused(data, "no column of vectors 'id'", dataset="id")
    assert_fits(data, 2 * X, dataset="w")
    assert_fits(FORMS[form](FRAME.assign(tokens=tokens), tmp_path), X)
    codes = X.astype(np.int8)
    assert_fits(FORMS[form](VECTORS.assign(v=list(codes)), tmp_path), codes)


@pytest.mark.parametrize("form", ["parquet", "pandas", "polars"])
def test_numbers_as_text_are_refused_unless_they_are_ids(form, tmp_path):
    data = FORMS[form](FRAME.assign(code=np.arange(300).astype(str)), tmp_path)
    assert_refused(data, "ids='code'")
    assert_fits(data, X, ids="code")


@pytest.mark.parametrize("kind", [pa.large_list(pa.float64()), pa.list_(pa.float16(), 6)], ids=str)
def test_a_reader_of_other_kinds_of_list(kind):
    values = X.astype(kind.value_type.to_pandas_dtype())
    assert_fits(pa.table({"v": pa.array(list(values), kind)}).to_reader(41), values)


@pytest.mark.parametrize("cuts", [[0, 300], [0, 100, 300]])
def test_the_default_index_matches_weights_and_goes_on_across_shards(cuts, tmp_path):
    for first, last in itertools.pairwise(cuts):
        FRAME[first:last].to_parquet(tmp_path / f"{first}.parquet")
    weights = pd.Series(np.arange(300) % 3)
    pca = streampca.fit(tmp_path, 3, sample_weight=weights[::-1])
    assert_accurate(pca, np.repeat(X, weights, axis=0))


@pytest.mark.parametrize(
    "index",
    [pd.RangeIndex(5, 305, name="n"), pd.RangeIndex(299, -1, -1), pd.Index(np.arange(300) ** 2)],
)
def test_a_stored_index_is_an_id_and_matches_weights(index, tmp_path):
    FRAME.set_index(index).to_parquet(path := tmp_path / "x.parquet")
    weights = pd.Series(np.arange(300) % 3, index)
    pca = streampca.fit(path, 3, sample_weight=weights[::-1])
    assert_accurate(pca, np.repeat(X, weights, axis=0))
    out = pq.read_table(pca.transform(path, out=tmp_path / "s.parquet"))
    assert out[index.name or "index"].to_pylist() == index.tolist()


def test_shards_in_partitions_with_their_own_column_order(tmp_path):
    frame = FRAME.assign(day=pd.date_range("2020", periods=100).tolist() * 3)
    shards = {"year=8": frame[:0], "year=9": frame[:100], "year=10": frame[100:200].iloc[:, ::-1]}
    for name, shard in (shards | {"year=11": frame[200:]}).items():
        (tmp_path / "set" / name).mkdir(parents=True)
        shard.to_parquet(tmp_path / "set" / name / "part.parquet")
    (tmp_path / "set/_SUCCESS").touch()
    fsspec.filesystem("memory").put(str(tmp_path / "set"), f"/{tmp_path.name}", recursive=True)
    for data in (tmp_path / "set", f"{tmp_path}/set/*/*.parquet", f"memory://{tmp_path.name}"):
        assert_reads(data, X)
        out = streampca.fit(data, 2).transform(data, out=tmp_path / "s.parquet", overwrite=True)
        assert pq.read_table(out)["year"].to_pylist() == np.repeat([9, 10, 11], 100).tolist()
    (tmp_path / "set/_delta_log").mkdir()
    assert_refused(tmp_path / "set", "Delta table")


def test_over_http_only_the_columns_in_use_are_fetched(tmp_path):
    rng = np.random.default_rng(0)
    VECTORS.assign(blob=[rng.bytes(9000) for _ in X]).to_parquet(path := tmp_path / "x.parquet")
    chunk = pq.read_metadata(path).row_group(0).column(3)
    with open(path, "r+b") as file:
        file.seek(chunk.dictionary_page_offset)
        file.write(bytes(chunk.total_compressed_size))
    FRAME.to_csv(tmp_path / "x.csv.gz")
    with http_server(tmp_path) as server:
        assert_fits(f"{server.url}/x.parquet", X)
        assert_fits(f"{server.url}/x.csv.gz", X)


@pytest.mark.parametrize("solver", ["gram", "krylov"])
@pytest.mark.parametrize("as_vectors", [False, True])
def test_solvers_of_several_passes(solver, as_vectors, tmp_path):
    wide = planted(40, 200)
    frame = pd.DataFrame({"v": list(wide)}) if as_vectors else pd.DataFrame(wide).add_prefix("x")
    frame.to_parquet(path := tmp_path / "x.parquet", row_group_size=15)
    assert_fits(path, wide, solver=solver, checkpoint=tmp_path / "checkpoint")


def test_memory_does_not_follow_a_row_group(tmp_path):
    values = np.random.default_rng(0).random(2**24, np.float32)
    table = pa.table({"v": pa.FixedSizeListArray.from_arrays(values, 64)})
    pq.write_table(table, path := tmp_path / "x.parquet", compression=None, use_dictionary=False)
    plan = streampca.plan(path, 2, memory="40MB")
    assert plan.passes == 1 and plan.memory < values.nbytes


@pytest.mark.parametrize("form", ["parquet", "feather"])
def test_a_truncated_file(form, tmp_path):
    path = FORMS[form](FRAME, tmp_path)
    path.write_bytes(path.read_bytes()[:-100])
    assert_refused(path, "truncated or damaged")


def test_printing_shows_features_and_ids():
    for shown in (streampca.open(arrow(FRAME), ids="f"), streampca.plan(arrow(FRAME), ids="f")):
        assert "features a, b, c, d, e\nids      f, name" in repr(shown)
    assert "the vectors in v" in repr(streampca.open(VECTORS))


def test_plain_polars_frames_keep_gaps_masks_and_long_ids(tmp_path):
    columns = {"key": [2**62 + 1, None, 3, 4], "keep": [True, True, None, True]}
    frame = pl.DataFrame({**columns, "a": [1, None, 9, 3], "b": [True, False, True, False]})
    pca, out = streampca.StreamingPCA(1, missing="mean"), tmp_path / "scores.parquet"
    pca.fit_transform(frame, ids="key", samples="keep", out=out)
    np.testing.assert_allclose(pca.mean_, [2, 1 / 3])
    assert pl.read_parquet(out)["key"].to_list() == [2**62 + 1, None, 4]


def test_without_the_extra(tmp_path):
    script = (
        "import sys; sys.modules['pyarrow'] = sys.modules['duckdb'] = None\n"
        "import pandas, polars, streampca\n"
        "frame = polars.DataFrame({'a': [1, 2], 'b': [3.0, 5.0], 'c': ['x', 'y']})\n"
        "assert streampca.fit(frame).mean_.tolist() == [1.5, 4]\n"
        "streampca.fit(pandas.DataFrame({'a': [1, 2], 'b': [3, 5], 'c': ['x', 'y']}))\n"
        "print('frames work'); streampca.fit(sys.argv[1])"
    )
    command = [sys.executable, "-c", script, FORMS["parquet"](FRAME, tmp_path)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "frames work" in done.stdout and "pip install duckdb pyarrow" in done.stderr
