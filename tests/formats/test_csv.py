"""A CSV as people save it gives the clean file's values, or an error that names the cause."""

import gc
import tempfile

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from storage_checks import assert_fits, assert_refused

import streampca

X = np.array([[1.5, 3750, -2], [2.25, 4000, 7], [0.5, 1250, 1], [8, 2100, 4], [3, 900, 0]])
FRAME = pd.DataFrame(X, columns=list("abc")).assign(name=list("vwxyz"))
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
GERMAN = "a;b;c\n1,5;3.750;-2\n2,25;4.000;7\n0,5;1.250;1\n8;2.100;4\n3;900;0\n"
NUMBERS = FRAME[list("abc")]

SAME = {
    "byte order mark": "\ufeff" + CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "quoted": FRAME.to_csv(index=False, quoting=1),
    "decimal commas and thousands": GERMAN,
    "decimal commas throughout": "Title\n" + NUMBERS.to_csv(index=False, sep=";", decimal=","),
    "thousands": CLEAN.replace("3750.0", '"3,750"'),
    "title": "Birds\n\n" + CLEAN,
    "padded title": "Birds,,,\n,,,\n" + CLEAN,
    "comments": "# made in 2020\n# by me\n" + CLEAN,
    "empty rows": CLEAN.replace("w\n", "w\n\n,,,\n") + ",,,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "unnamed index": NUMBERS.to_csv(),
    "line break in a cell": CLEAN.replace("\n", "\r\n").replace("v", '"v\nv"'),
    "apostrophes": CLEAN.replace("v", "'t").replace("z", "z'"),
    "dates": FRAME.assign(name=["1.2.2020", "13/2/20", "2020-01-01", "3 May", ""]).to_csv(),
    "numbered header": pd.DataFrame(X).to_csv(index=False),
    "wavelengths beside an index": pd.DataFrame(X, columns=[400, 402.5, 405]).to_csv(),
    "decimal commas beside an index": NUMBERS.to_csv(sep=";", decimal=","),
    "decimal commas and tabs": NUMBERS.to_csv(index=False, sep="\t", decimal=","),
    "decimal commas below names with commas": NUMBERS.add_suffix(", mm").to_csv(
        index=False, sep=";", decimal=","
    ),
    "padded title below an empty line": '\n"Birds, 2020",,,\n\nBy me,2021,,\n,,,\n' + CLEAN,
}
REFUSED = {
    "column 'a' .* 'n.d.'.*ids='a'": CLEAN.replace("2.25", "n.d."),
    "column 'a' .* 'late'": "a,b\n" + "1,2\n" * 5000 + "late,3\n",
    "column 'a' .* '5%'": "a,b\n5%,1\n6%,2\n",
    "'1,250', whose mark may": 'a,b\n"1,250",2\n"3,100",5\n',
    "line 7 .* has 5 fields": CLEAN + "1,5,2,3,q\n",
    "line 302 .* has 3 fields": "a,b\n" + "1,2\n" * 300 + "1,5,2\n",
    "Line: 5002": "a,b\n" + "1,2\n" * 5000 + "1,5,2\n",
    "differ from the rest at 4. Delete lines of notes or spaces": CLEAN.replace("w\n", "w\n \n"),
    "differ from the rest at 1, 8": f"```csv\n{CLEAN}```\n",
    "one kind of line ending": CLEAN.replace("\n", "\r\n", 2),
    "line 1 .* holds numbers: 1.5, 3750.0.*header=None": NUMBERS.to_csv(index=False, header=False),
    "holds numbers: 1, 1, nan": "1,1,nan\n2,3,4\n5,6,8\n",
    "holds numbers: 2.5, 3": ",2.5,3\n2.5,3,4\n5,6,8\n",
    "holds numbers: 400, 402.5, 405.*put a letter": CLEAN.replace("a,b,c", "400,402.5,405"),
    "line 2 .* names are in an earlier line": NUMBERS.to_csv()[1:],
    "called 'Total'": CLEAN + "15.25,12000,10,Total\n",
    "one column of text": "1 2 3\n4 5 6\n",
    "no rows": "a,b\n",
}


@pytest.fixture
def saved(tmp_path):
    def save(text, encoding="utf-8"):
        (path := tmp_path / "x [1].csv").write_bytes(text.encode(encoding))
        return path

    return save


def values(path, **options):
    return streampca.open(path, **options).arrays[0].read_all()


@pytest.mark.parametrize("variant", SAME)
def test_ordinary_variants(variant, saved):
    np.testing.assert_array_equal(values(saved(SAME[variant])), X)


@pytest.mark.parametrize("cause", REFUSED)
def test_doubtful_files(cause, saved):
    assert_refused(saved(REFUSED[cause]), cause)


def test_other_encodings_are_named(saved):
    assert_refused(saved(CLEAN.replace("v", "é"), "latin-1"), "not UTF-8")


def test_late_fractions_and_gaps(saved):
    found = values(saved("a,b,c\n" + "1,2,\n" * 5000 + "1.5,NA,3\n"))
    np.testing.assert_array_equal(found[-2:], [[1, 2, np.nan], [1.5, np.nan, 3]])


@pytest.mark.parametrize("suffix", ["csv.gz", "tsv.bz2", "txt.xz"])
def test_compressed(suffix, tmp_path):
    FRAME.to_csv(tmp_path / f"x.{suffix}")
    assert_fits(tmp_path / f"x.{suffix}", X)


def test_named_columns_keep_their_values(saved, tmp_path):
    ids = {"zip": ["007", "1", "2", "3", "x"], "key": [2**62 + at for at in range(5)]}
    ids["country"] = ["NA", "DE", "FR", "IT", "ES"]
    path = saved(FRAME.assign(**ids, w=[1, 2, 1, 1, 1], keep=X[:, 0] < 8).to_csv(index=False))
    options = {"ids": list(ids), "samples": "keep"}
    assert_fits(path, X[[0, 1, 1, 2, 4]], sample_weight="w", **options)
    out = streampca.StreamingPCA(2).fit_transform(path, out=tmp_path / "s.parquet", **options)
    for name, column in ids.items():
        assert pq.read_table(out)[name].to_pylist() == column[:3] + column[4:]


def test_the_parsed_copy_goes_with_its_source(saved, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    source = streampca.open(saved(GERMAN))
    assert len(list(tmp_path.glob("*.arrow"))) == 1
    del source
    gc.collect()
    assert not list(tmp_path.glob("*.arrow"))
