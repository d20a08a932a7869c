"""Each way to hold a matrix. A maker returns the data, and the values that its library reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anndata
import dask.array as da
import dask.dataframe as dd
import h5py
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import xarray as xr
from scipy import sparse

MARK = 120  # stored in a gap; real values are at most 100
CLASSIC = ["f8", "f4", "i4", "i2", "i1"]  # all that NetCDF-3 has
NUMBERS = [*CLASSIC, "i8", "u2", "u1"]
DECLARED = ["_FillValue", "missing_value", "valid_range", "valid_min", "valid_max"]


@dataclass
class Piece:
    """What a maker stores. `draw` is the case, for the choices that all its pieces share."""

    draw: object
    values: np.ndarray
    index: pd.Index
    columns: pd.Index  # of a grid: the product of lat and lon
    dims: list[str]
    path: Path

    @property
    def gaps(self):
        return np.isnan(self.values)

    def stored(self, mark=MARK):
        mark = np.nan if self.draw.encoding == "nan" else mark
        values = np.nan_to_num(self.values).astype(self.draw.dtype)
        if self.gaps.any():
            values[self.gaps] = mark
        return values

    @property
    def chunks(self):
        return len(self.index) // 3 + 1


def plain(store, read=np.asarray):
    """A maker for a matrix without labels, which may be stored with its samples in columns."""

    def make(piece):
        turn = np.transpose if piece.draw.transposed else np.asanyarray
        values = piece.stored()
        if piece.draw.encoding == "mask":
            values = np.ma.masked_array(values, piece.gaps)
        data = store(turn(values), piece)
        return data, turn(read(data))

    return make


def as_lists(values, piece):
    return values.tolist()  # None where masked


def as_sparse(values, piece):
    return piece.draw.rng.choice([sparse.csr_array, sparse.csc_matrix, sparse.coo_array])(values)


def as_npy(values, piece):
    np.save(path := piece.path.with_suffix(".npy"), values)
    return path


def as_hdf5(values, piece):
    layout = piece.draw.rng.choice([{}, {"chunks": (7, 5), "maxshape": (None, None)}])
    with h5py.File(piece.path, "w") as file:
        file.create_dataset("x", data=values, compression="gzip" if layout else None, **layout)
    return piece.path


def read_hdf5(path):
    with h5py.File(path) as file:
        return file["x"][:]


def pandas_frame(piece):
    frame = pd.DataFrame(piece.stored(), piece.index, piece.columns)
    if piece.draw.encoding == "null":
        backend = piece.draw.rng.choice(["numpy_nullable", "pyarrow"])
        frame = frame.convert_dtypes(dtype_backend=backend).mask(piece.gaps)
    return frame, frame.to_numpy(float, na_value=np.nan)


def dask_frame(piece):
    frame, values = pandas_frame(piece)
    return dd.from_pandas(frame, chunksize=piece.chunks, sort=False), values


def arrow_table(piece):
    nulls = piece.gaps & (piece.draw.encoding == "null")
    columns = [pa.array(v, mask=m) for v, m in zip(piece.stored().T, nulls.T, strict=True)]
    table = pa.table(columns, list(piece.columns))
    return table, table.to_pandas().to_numpy(float)


def polars_frame(piece):
    frame = pl.from_arrow(arrow_table(piece)[0])
    return frame, frame.to_numpy()


def cells(piece, format=None):
    X = piece.draw.rng.choice([np.asarray, sparse.csr_matrix, sparse.csc_matrix])(piece.stored())
    data = anndata.AnnData(X, pd.DataFrame(index=piece.index), pd.DataFrame(index=piece.columns))
    if format is None:
        return data, data.to_df().to_numpy()
    getattr(data, f"write_{format}")(piece.path)
    return piece.path, getattr(anndata, f"read_{format}")(piece.path).to_df().to_numpy()


def labelled_array(values, piece):
    axes = piece.columns.names
    coords = {"time": piece.index} | {a: piece.columns.unique(a).to_numpy() for a in axes}
    shape = [len(labels) for labels in coords.values()]
    return xr.DataArray(values.reshape(shape), coords, list(coords), "v").transpose(*piece.dims)


def as_matrix(values, piece):
    order = [piece.dims.index(dim) for dim in ["time", *piece.columns.names]]
    return values.transpose(order).reshape(piece.values.shape)


def cf_field(piece):
    """The stored values, with the attributes that say how to decode them."""
    encoding, dtype = piece.draw.encoding, np.dtype(piece.draw.dtype)
    marks = {"valid_min": -5, "default fill": netCDF4.default_fillvals[dtype.str[1:]]}
    field = labelled_array(piece.stored(marks.get(encoding, MARK)), piece)
    if encoding in DECLARED:
        bounds = {"valid_range": [0, 100], "valid_min": 0, "valid_max": 100}
        field.attrs[encoding] = np.array(bounds.get(encoding, MARK), dtype)[()]
    if piece.draw.packed:
        field.attrs.update(scale_factor=0.25, add_offset=200.0)
    return field


def netcdf(piece, format="NETCDF4"):
    field, overridden = cf_field(piece), piece.draw.encoding == "option"
    if overridden:
        field.attrs["missing_value"] = field.dtype.type(0)  # which the option replaces
    encoding = {} if "_FillValue" in field.attrs else {"_FillValue": None}
    unlimited = ["time"] * (piece.dims[0] == "time" and piece.draw.rng.random() < 0.5)
    field.to_netcdf(piece.path, format=format, encoding={"v": encoding}, unlimited_dims=unlimited)
    with netCDF4.Dataset(piece.path) as file:
        file.set_auto_mask(not overridden)
        return piece.path, as_matrix(file["v"][:], piece)


def cf_zarr(piece, version):
    cf_field(piece).to_zarr(piece.path, zarr_format=version, consolidated=False)
    stored = xr.open_zarr(piece.path, consolidated=False, chunks=None, mask_and_scale=False)
    attrs, values = stored["v"].attrs, stored["v"].values
    low, high = attrs.get("valid_range", [attrs.get("valid_min", -9), attrs.get("valid_max", 127)])
    decoded = xr.decode_cf(stored)["v"].where((values >= low) & (values <= high))
    return piece.path, as_matrix(decoded.values, piece)


def xarray_in_memory(piece):
    field = labelled_array(piece.stored(), piece)
    return field, as_matrix(field.values, piece)


def xarray_opened(piece, load=xr.open_dataarray, **how):
    path, values = netcdf(piece)
    return load(path, **how), values


@dataclass
class Container:
    make: Callable
    labels: str | None  # None, "columns", "frame" (rows too) or "field" (times and a grid or names)
    encodings: list[str]
    dtypes: list[str]


ANY = ["nan", "nan", "nan", "option"]  # the option is `missing_values`
WITH_MASK, WITH_NULL = ANY + ["mask"] * 3, ANY + ["null"] * 3
STORED = [*NUMBERS, "f2", ">f4", ">i2"]
OF_NETCDF = ["nan", "default fill", *DECLARED]
in_dask = plain(lambda values, piece: da.from_array(values, (piece.chunks, 5)), da.Array.compute)

CONTAINERS = {
    "numpy": Container(plain(lambda values, _: values), None, ANY, STORED),
    "masked": Container(plain(lambda values, _: values, np.ma.asarray), None, ["mask"], STORED),
    "lists": Container(plain(as_lists, partial(np.array, dtype=float)), None, WITH_MASK, NUMBERS),
    "sparse": Container(plain(as_sparse, lambda matrix: matrix.toarray()), None, ANY, NUMBERS),
    "npy": Container(plain(as_npy, np.load), None, ANY, STORED),
    "hdf5": Container(plain(as_hdf5, read_hdf5), None, ANY, STORED),
    "dask array": Container(in_dask, None, WITH_MASK, NUMBERS),
    "pandas": Container(pandas_frame, "frame", WITH_NULL, NUMBERS),
    "dask frame": Container(dask_frame, "frame", WITH_NULL, NUMBERS),
    "arrow": Container(arrow_table, "columns", WITH_NULL, NUMBERS),
    "polars": Container(polars_frame, "columns", WITH_NULL, NUMBERS),
    "anndata": Container(cells, "frame", ANY, NUMBERS),
    "h5ad": Container(partial(cells, format="h5ad"), "frame", ANY, NUMBERS),
    "anndata zarr": Container(partial(cells, format="zarr"), "frame", ANY, NUMBERS),
    "xarray": Container(xarray_in_memory, "field", ANY, NUMBERS),
    "xarray loaded": Container(
        partial(xarray_opened, load=xr.load_dataarray), "field", OF_NETCDF, NUMBERS
    ),
    "xarray opened": Container(xarray_opened, "field", OF_NETCDF, NUMBERS),
    "dask xarray": Container(
        partial(xarray_opened, chunks={"time": 9}), "field", OF_NETCDF, NUMBERS
    ),
    "netcdf3": Container(
        partial(netcdf, format="NETCDF3_64BIT"), "field", [*OF_NETCDF, "option"], CLASSIC
    ),
    "netcdf4": Container(netcdf, "field", [*OF_NETCDF, "option"], NUMBERS),
    "zarr2": Container(partial(cf_zarr, version=2), "field", [*ANY, *DECLARED], NUMBERS),
    "zarr3": Container(partial(cf_zarr, version=3), "field", [*ANY, *DECLARED], NUMBERS),
}
