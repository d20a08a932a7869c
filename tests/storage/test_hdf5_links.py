"""HDF5 data that lies elsewhere: behind links, in raw files, or in a virtual dataset's sources."""

import anndata
import h5py
import numpy as np
import pytest
from servers import http_server
from storage_checks import assert_fits, assert_refused, sample, write_hdf5

import streampca


def write_series(path, pattern, rows, columns):
    """A virtual dataset that stacks the blocks in the files named by a %b pattern."""
    whole = h5py.h5s.create_simple((0, columns), (h5py.h5s.UNLIMITED, columns))
    whole.select_hyperslab((0, 0), (h5py.h5s.UNLIMITED, 1), (rows, 1), (rows, columns))
    creation = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    creation.set_virtual(whole, pattern.encode(), b"x", h5py.h5s.create_simple((rows, columns)))
    with h5py.File(path, "w", libver="latest") as file:
        h5py.h5d.create(file.id, b"x", h5py.h5t.IEEE_F64LE, whole, creation)
    return path


def test_lost_external_link_is_not_replaced_by_another_array(tmp_path):
    """The main array is an external link to a lost file, beside a small array of dark frames."""
    link = h5py.ExternalLink("lost.h5", "/x")
    path = write_hdf5(tmp_path / "main.h5", data=link, dark=sample(10, seed=1))
    assert_refused(path)


def test_soft_link_to_an_external_link(tmp_path):
    """`data` is a soft link to `link`, which is an external link to x in another file."""
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file.create_dataset("x", data=sample(), chunks=(10, 12))
    links = {"data": h5py.SoftLink("/link"), "link": h5py.ExternalLink("other.h5", "/x")}
    assert_fits(write_hdf5(tmp_path / "main.h5", **links), sample(), dataset="data")


def test_soft_link_to_an_external_link_whose_file_has_a_namesake(tmp_path):
    """A soft link `data` to an external link, whose file also holds an unrelated `data`."""
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file.create_dataset("x", data=sample(), chunks=(10, 12))
        file["data"] = 10 * sample(seed=1)
    links = {"data": h5py.SoftLink("/link"), "link": h5py.ExternalLink("other.h5", "/x")}
    assert_fits(write_hdf5(tmp_path / "main.h5", **links), sample(), dataset="data")


def test_truncated_external_storage_is_refused(tmp_path):
    """An HDF5 dataset stored in a raw file, which has lost its second half."""
    path, raw, values = tmp_path / "x.h5", tmp_path / "x.raw", sample()
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, external=[(raw, 0, values.nbytes)])
    assert_fits(path, values)
    raw.write_bytes(raw.read_bytes()[: values.nbytes // 2])
    assert_refused(path)


def test_interleaved_virtual_dataset_with_an_unfinished_source_is_refused(tmp_path):
    """Two sources give alternate rows, and the second was written only half way."""
    layout = h5py.VirtualLayout((120, 12), "f8")
    for at, written in enumerate([60, 30]):
        with h5py.File(tmp_path / f"part{at}.h5", "w") as file:
            source = file.create_dataset("x", (60, 12), "f8", chunks=(10, 12))
            source[:written] = sample()[at::2][:written]
            layout[at::2] = h5py.VirtualSource(source)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    assert_refused(tmp_path / "x.h5")


def test_virtual_series_with_a_lost_middle_file_is_refused(tmp_path):
    """A virtual dataset over part%b.h5, where part1.h5 is lost and part2.h5 is still there."""
    for at, block in enumerate(np.split(sample(), 3)):
        write_hdf5(tmp_path / f"part{at}.h5", x=block)
    path = write_series(tmp_path / "x.h5", "part%b.h5", 40, 12)
    assert_fits(path, sample())
    (tmp_path / "part1.h5").unlink()
    assert_refused(path)


@pytest.mark.parametrize("dataset", ["data", "soft", "group/x"])
def test_external_link_in_a_file_read_through_a_url(tmp_path, dataset):
    write_hdf5(tmp_path / "other.h5", x=sample())
    links = {"data": h5py.ExternalLink("other.h5", "/x"), "soft": h5py.SoftLink("/data")}
    links["group"] = h5py.ExternalLink("other.h5", "/")
    path = write_hdf5(tmp_path / "main.h5", **links, x=10 * sample(seed=1), own=h5py.SoftLink("/x"))
    assert_fits(path, sample(), dataset=dataset)
    with http_server(tmp_path) as server:
        assert_refused(f"{server.url}/main.h5", "cannot be followed", dataset=dataset)
        assert_fits(f"{server.url}/main.h5", 10 * sample(seed=1), dataset="own")
    with open(path, "rb") as opened, h5py.File(opened) as file:
        assert_refused(file, "cannot be followed", dataset=dataset)


@pytest.mark.parametrize("link", [h5py.SoftLink("/gone"), h5py.ExternalLink("gone.h5", "/x")])
@pytest.mark.parametrize("member", ["X", "var", "obs/_index"])
def test_a_lost_link_in_an_anndata(tmp_path, link, member):
    anndata.AnnData(sample(), layers={"other": sample(seed=1)}).write_h5ad(tmp_path / "x.h5ad")
    with h5py.File(tmp_path / "x.h5ad", "r+") as file:
        del file[member]
        file[member] = link
    assert_refused(tmp_path / "x.h5ad", f"'{member}' is a link to .*lost")


def test_lost_links_in_nexus_matter_where_the_signal_may_be(tmp_path):
    path, lost = tmp_path / "x.nxs", h5py.ExternalLink("gone.h5", "/x")
    with h5py.File(path, "w") as file:
        file["entry/data/counts"], file["entry/detector/mask"] = sample(), lost
        for name, kind in [("entry", "NXentry"), ("entry/detector", "NXdetector")]:
            file[name].attrs["NX_class"] = kind
        file["entry/data"].attrs.update(NX_class="NXdata", signal="counts")
    assert_fits(path, sample())
    with h5py.File(path, "r+") as file:
        file["entry/main"] = lost
    assert_refused(path, "'entry/main' is a link.*dataset=")
    assert_fits(path, sample(), dataset="entry/data/counts")


def test_external_storage_that_is_changed_lost_or_remote(tmp_path):
    path, raw = tmp_path / "x.h5", tmp_path / "b.raw"
    with h5py.File(path, "w") as file:
        pieces = [(tmp_path / "a.raw", 16, 800), (raw, 0, h5py.h5f.UNLIMITED)]
        file.create_dataset("x", data=sample(), external=pieces)
    assert_fits(source := streampca.open(path), sample())
    with http_server(tmp_path) as server:
        assert_refused(f"{server.url}/x.h5", "raw files")
    raw.write_bytes(raw.read_bytes()[:-1])
    assert_refused(source, "changed")
    raw.unlink()
    assert_refused(path, "b.raw, which is lost")


@pytest.mark.parametrize("fill", [0, np.nan])
@pytest.mark.parametrize("lack", ["chunks", "mapping"])
def test_unwritten_samples_of_a_virtual_dataset_that_hdf5_assembles(tmp_path, fill, lack):
    data, layout = sample(), h5py.VirtualLayout((120, 12), "f8")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        layout[::2] = h5py.VirtualSource(file.create_dataset("even", data=data[::2]))
        odd = file.create_dataset("odd", (60, 12), "f8", chunks=(10, 12), fillvalue=fill)
        odd[: 30 if lack == "chunks" else 60] = data[1::2][: 30 if lack == "chunks" else 60]
        mapped = 60 if lack == "chunks" else 30
        layout[1 : 2 * mapped : 2] = h5py.VirtualSource(odd)[:mapped]
        inner = file.create_virtual_dataset("x", layout, fillvalue=-1)
        outer = h5py.VirtualLayout((120, 12), "f8")
        outer[:] = h5py.VirtualSource(inner)
        file.create_virtual_dataset("nested", outer)
    for dataset in ("x", "nested"):
        assert_refused(tmp_path / "x.h5", "rows 61 to 61 have no stored chunk", dataset=dataset)
        assert_fits(
            tmp_path / "x.h5", data[np.r_[:60, 60:120:2]], dataset=dataset, unwritten="skip"
        )


def test_a_series_with_an_unfinished_or_rewritten_member(tmp_path):
    data = sample()
    data[5] = 0  # which is no gap while nothing is lacking
    for at, block in enumerate(np.split(data, 3)):
        write_hdf5(tmp_path / f"part{at}.h5", x=block)
    path = write_series(tmp_path / "x.h5", "part%b.h5", 40, 12)
    assert_fits(source := streampca.open(path), data)
    with h5py.File(tmp_path / "part2.h5", "w") as file:
        file.create_dataset("x", (40, 12), "f8", chunks=(10, 12))[:20] = data[80:100]
    assert_refused(source, "changed")
    assert_refused(path, "rows 100 to 100 have no stored chunk", samples=slice(10, None))


def test_a_handle_reached_through_a_soft_and_an_external_link(tmp_path):
    write_hdf5(tmp_path / "other.h5", x=sample(), data=10 * sample(seed=1))
    links = {"data": h5py.SoftLink("/link"), "link": h5py.ExternalLink("other.h5", "/x")}
    with h5py.File(write_hdf5(tmp_path / "main.h5", **links)) as file:
        assert_fits(file["data"], sample())
