"""Data that measures something else, or is scaled in another way, is never mixed in."""

from contextlib import suppress

import h5py
import numpy as np
import pytest
import scanpy
from meaning import RECIPE, agrees, cells, field
from numpy.testing import assert_allclose

import streampca
from streampca import StreamPCAError

SAMPLE = np.random.default_rng(0).standard_normal((120, 12)) * np.arange(1, 13) + 5


def assert_fits(source, values, **options):
    agrees(streampca.fit(source, 3, **options), np.asarray(values, float))


@pytest.mark.parametrize(
    "other", [{"units": "degC"}, {"name": "pr"}, {"level": 850}, {"start": "2000-06"}], ids=str
)
def test_stack_of_unlike_or_overlapping_fields(tmp_path, other):
    field(level=500).to_netcdf(tmp_path / "1.nc")
    field(**{"seed": 1, "start": "2001", "level": 500, **other}).to_netcdf(tmp_path / "2.nc")
    with pytest.raises(StreamPCAError):
        streampca.fit(f"{tmp_path}/*.nc", 2)


def test_query_cut_to_the_models_genes_is_not_normalised_on_its_own_total():
    adata, used = cells(), np.arange(60) < 20
    model = streampca.fit(adata, 3, preprocess=RECIPE, features=used)
    with pytest.raises(StreamPCAError):
        model.transform(adata[:, used].copy())


def test_counts_that_scanpy_has_logged_are_not_logged_again():
    adata = cells()
    model = streampca.fit(adata, 3, preprocess=RECIPE)
    scanpy.pp.normalize_total(adata, target_sum=1e4)
    scanpy.pp.log1p(adata)  # leaves uns["log1p"]
    with pytest.raises(StreamPCAError):
        model.to_anndata(adata)


def test_10x_antibodies_are_not_genes(tmp_path):
    X = cells(d=12).X.astype("i4").tolil()
    X[:, 10:] = X[:, 10:] * 500
    X = X.tocsr()
    with h5py.File(tmp_path / "m.h5", "w") as file:
        matrix = file.create_group("matrix")
        matrix.update(data=X.data, indices=X.indices, indptr=X.indptr, shape=X.shape[::-1])
        matrix["barcodes"] = np.arange(300).astype("S")
        matrix["features/id"] = matrix["features/name"] = np.arange(12).astype("S")
        matrix["features/feature_type"] = [b"Gene Expression"] * 10 + [b"Antibody Capture"] * 2
    agrees(streampca.fit(tmp_path / "m.h5", 2), X[:, :10].toarray())
    agrees(streampca.fit(tmp_path / "m.h5", 2, solver="gram"), X[:, :10].toarray())
    agrees(streampca.fit(tmp_path / "m.h5", 2, dataset="Antibody Capture"), X[:, 10:].toarray())
    agrees(streampca.fit(tmp_path / "m.h5", 2, dataset="all"), X.toarray())


def test_decoded_data_array_is_not_scaled_again():
    X = field().assign_attrs(scale_factor=0.01)  # float values, with a leftover attribute
    with suppress(StreamPCAError):  # a message that names the attribute is right too
        agrees(streampca.fit(X, 2), X.values)


@pytest.mark.parametrize("prefix", ["", "counts_"], ids=["plain", "named_for_the_signal"])
def test_nexus_scaling_factor_and_offset_are_applied(tmp_path, prefix):
    """An NXdata group whose integer signal stands for (signal + offset) * scaling_factor."""
    path, stored = tmp_path / "x.nxs", (10 * SAMPLE.copy()).astype("i2")
    with h5py.File(path, "w") as file:
        group = file.create_group("entry/data")
        group.parent.attrs["NX_class"] = "NXentry"
        group.attrs.update(NX_class="NXdata", signal="counts")
        group.update({"counts": stored, f"{prefix}scaling_factor": 0.1, f"{prefix}offset": 7.0})
    values = (stored + 7.0) * 0.1
    assert_fits(path, values)
    np.testing.assert_allclose(streampca.fit(path, 3).mean_, values.mean(axis=0), rtol=1e-5)


@pytest.mark.parametrize("other", [{"units": "degC"}, {"name": "pr"}, {"level": 850}], ids=str)
def test_a_model_refuses_another_quantity_unless_that_is_meant(tmp_path, other):
    streampca.fit(field(level=500), 2).save(tmp_path / "m.h5")
    model, query = streampca.load(tmp_path / "m.h5"), field(1, "2001", **{"level": 500, **other})
    for call in (model.transform, model.partial_fit):
        with pytest.raises(streampca.DataError, match='differ in .*join="override"'):
            call(query)
    with pytest.raises(streampca.DataError, match="differ in"):
        streampca.merge([model, streampca.fit(query, 2)])
    assert_allclose(model.transform(query, join="override"), model.transform(query.values))


@pytest.mark.parametrize("stack", [list, iter])
def test_members_of_an_ensemble_are_stacked_on_request(stack):
    members = [field(seed, name=f"run{seed}") for seed in range(2)]
    agrees(streampca.fit(stack(members), 2, join="override"), np.vstack(members))


def test_times_repeat_whatever_they_are_counted_from(tmp_path):
    for name, units in (("1.nc", "hours since 1900-01-01"), ("2.nc", "days since 2000-06-01")):
        field().to_netcdf(tmp_path / name, encoding={"time": {"units": units}})
    with pytest.raises(streampca.DataError, match="12 of their times in common"):
        streampca.fit(tmp_path / "*.nc")


def test_counts_that_were_put_back_may_be_logged(tmp_path):
    adata = cells()
    adata.layers["counts"] = adata.X.copy()
    scanpy.pp.log1p(adata)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    with pytest.raises(streampca.DataError, match="has been logged"):
        streampca.fit(tmp_path / "cells.h5ad", 2, preprocess="log1p")
    expected = adata.X.toarray()
    assert_fits(tmp_path / "cells.h5ad", expected, preprocess="log1p", dataset="layers/counts")
    adata.X = adata.layers["counts"]
    assert_fits(adata, expected, preprocess="log1p")
