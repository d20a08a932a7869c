"""10x folders read as scanpy reads them."""

import gzip

import numpy as np
import pytest
import scanpy
import scipy.io
from meaning import cells
from numpy.testing import assert_array_equal
from reference import SAMPLES, assert_accurate

import streampca
from streampca.sources.cursor import values_of
from streampca.storage import market


def write(folder, version, order):
    counts = cells(60, 12).X.toarray().astype(int)
    counts[[0, 20, 21, 59]] = 0
    scipy.io.mmwrite(folder / "a_matrix.mtx", scipy.sparse.coo_array(counts.T).asformat(order))
    kinds = ["\tAntibody Capture" if at % 5 == 0 else "\tGene Expression" for at in range(12)]
    lines = (f"id{at}\tg{at % 9}{kinds[at] * (version == 3)}\n" for at in range(12))
    (folder / ("a_features.tsv" if version == 3 else "a_genes.tsv")).write_text("".join(lines))
    (folder / "a_barcodes.tsv").write_text("".join(f"c{at}\n" for at in range(60)))
    for path in list(folder.iterdir()) if version == 3 else ():
        path.with_name(f"{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        path.unlink()


@pytest.mark.parametrize(("version", "order"), [(2, "csr"), (3, "csc")])
def test_equals_scanpy(tmp_path, monkeypatch, version, order):
    monkeypatch.setattr(market, "TEXT_BYTES", 50)
    write(tmp_path, version, order)
    expected, source = scanpy.io.read_10x_mtx(tmp_path, prefix="a_"), streampca.open(tmp_path)
    assert_array_equal(values_of(source), expected.X.toarray())
    assert_array_equal(source.feature_names, expected.var_names)
    for solver in ("covariance", "gram"):
        pca = streampca.fit(tmp_path, 2, solver=solver, samples=slice(5, 50))
        assert_accurate(pca, expected.X[5:50])


def test_a_truncated_matrix_is_refused(tmp_path):
    write(tmp_path, 2, "csc")
    path = tmp_path / "a_matrix.mtx"
    path.write_text("".join(path.read_text().splitlines(True)[:-3]))
    with pytest.raises(streampca.ReadError, match="but declares"):
        streampca.fit(tmp_path, 2)


@pytest.mark.skipif(not SAMPLES.exists(), reason="needs the sample files")
def test_cell_rangers_own():
    pca = streampca.fit(SAMPLES / "tenx_mtx", 2)
    assert np.isclose(pca.singular_values_[0], 206.57671) and pca.info_.passes == 1
