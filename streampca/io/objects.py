"""Other libraries' objects as tables, recognised without importing those libraries."""

import os
import sys
from typing import Any

import numpy as np

from ..errors import DataError, UnsupportedDataError, listing
from .arrays import Array, Box, MemoryArray
from .conventions import find_table
from .conventions.cf import time_axes
from .conventions.tables import DatasetNotFoundError, Table, is_sparse_group
from .flat import behind_memmap
from .labels import Coordinate, Packing
from .locations import LocalLocation, Location
from .sparse_parts import SparsePart
from .zarr_store import StoreLocation, ZarrNode


def is_a(data: Any, module: str, *classes: str) -> bool:
    """`isinstance`, given that an object's module must have been imported for it to exist."""
    found = (getattr(sys.modules.get(module), name, None) for name in classes)
    return isinstance(data, tuple(filter(None, found)))


def files_behind(data: Any) -> tuple[str, ...]:
    """The files that an object of another library is known to read from."""
    if is_a(data, "dask.array", "Array"):
        # Dask keeps what it was made from in layers of a single entry.
        layers = (layer for name, layer in data.dask.layers.items() if name.startswith("original-"))
        found = (getattr(item, "value", item) for layer in layers for item in layer.values())
        return tuple(file for item in found for file in files_behind(item))
    if is_a(data, "zarr", "Array") and is_a(data.store, "zarr.storage", "LocalStore"):
        return (os.path.join(data.store.root, data.path),)
    if is_a(data, "xarray", "DataArray"):
        name = data.encoding.get("source")
    else:
        name = (
            data.file.filename if is_a(data, "h5py", "Dataset") else getattr(data, "filename", None)
        )
    return (os.fspath(name),) if isinstance(name, str | os.PathLike) else ()


class _Frame(MemoryArray):
    def _slice(self, box: Box) -> Any:
        rows = self.values.iloc[box]
        plain = all(isinstance(dtype, np.dtype) for dtype in set(rows.dtypes))
        return rows.to_numpy(self.dtype) if plain else rows.to_numpy(self.dtype, na_value=np.nan)


class _Tensor(MemoryArray):
    """Converted a box at a time, since NumPy has no bfloat16 and the tensor may be on a GPU."""

    def _slice(self, box: Box) -> Any:
        values = self.values[box].cpu()
        return (values.float() if self.dtype == np.float32 else values).numpy()


def _tensor(tensor: Any, name: str) -> Table:
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        from scipy.sparse import coo_array

        entries = tensor.to_sparse_coo().coalesce().cpu()
        matrix = coo_array(
            (entries.values().double().numpy(), tuple(entries.indices().numpy())), tensor.shape
        )
        return Table(_sparse(matrix, name))
    if not tensor.is_floating_point():
        return Table(_Tensor(tensor, name, torch.empty(0, dtype=tensor.dtype).numpy().dtype))
    dtype = np.float64 if tensor.dtype == torch.float64 else np.float32
    return Table(_Tensor(tensor, name, dtype), epsilon=torch.finfo(tensor.dtype).eps)


def _sparse(matrix: Any, name: str) -> SparsePart:
    if len(matrix.shape) != 2:
        raise DataError(f"{name} is sparse with shape {matrix.shape}; it needs two axes")
    matrix = (
        matrix
        if getattr(matrix, "format", "") in ("csr", "csc") and hasattr(matrix, "nnz")
        else matrix.tocsr()
    )
    arrays = (MemoryArray(values, name) for values in (matrix.data, matrix.indices, matrix.indptr))
    return SparsePart(name, matrix.shape, matrix.format == "csr", *arrays)


def _frame_dtype(frame: Any, name: str) -> np.dtype:
    kinds = dict(zip(frame.columns, frame.dtypes, strict=True))
    if others := [
        f"{column!r} ({dtype})" for column, dtype in kinds.items() if dtype.kind not in "biuf"
    ]:
        raise UnsupportedDataError(
            f"{name} has columns that are not real numbers: {listing(others)}; use .select_dtypes('number')"
        )
    dtypes = set(kinds.values())
    return (
        np.result_type(*dtypes)
        if dtypes and all(isinstance(d, np.dtype) for d in dtypes)
        else np.dtype(float)
    )


def _columns(frame: Any) -> list[Coordinate]:
    named = all(isinstance(column, str) for column in frame.columns)
    return [Coordinate("column", ("column",), np.array(frame.columns, object))] * named


def _dataframe(frame: Any, name: str) -> Table:
    rows = Coordinate("index", ("index",), frame.index)
    return Table(
        _Frame(frame, name, _frame_dtype(frame, name)),
        ("index", "column"),
        (0,),
        [rows, *_columns(frame)],
    )


def _to_numpy(frame: Any, dtype: np.dtype) -> np.ndarray:
    return _Frame(frame, "", dtype)._slice((slice(None),))


def _dask_frame(frame: Any, name: str) -> Table:
    import dask.array as da
    from dask import delayed

    dtype, width = _frame_dtype(frame, name), len(frame.columns)
    blocks = [
        da.from_delayed(delayed(_to_numpy)(part, dtype), (np.nan, width), dtype)
        for part in frame.to_delayed()
    ]
    return Table(da.concatenate(blocks), ("index", "column"), (0,), _columns(frame))


def _named(found: dict[str, Any], dataset: str | None, name: str) -> Any:
    shapes = listing((f"{key!r} {value.shape}" for key, value in found.items()), 30)
    if dataset is None and len(found) != 1:
        raise DataError(f"{name} holds {len(found)} arrays; choose one with dataset=: {shapes}")
    if dataset is not None and dataset not in found:
        raise DatasetNotFoundError(f"{name} has no dataset {dataset!r}; it has {shapes}")
    return found[dataset or next(iter(found))]


def _data_array(array: Any, name: str) -> Table:
    dims = tuple(map(str, array.dims))
    coords = [
        Coordinate(
            str(key),
            tuple(map(str, c.dims)),
            c.variable,
            {k: v for k, v in c.attrs.items() if isinstance(v, str)},
        )
        for key, c in array.coords.items()
    ]
    # A variable that is still on disk is sliced first and loaded after.
    values = array.data if array.chunks else MemoryArray(array.variable, name)
    packing = Packing.of(array.attrs.get, array.dtype, netcdf=False)
    return Table(
        values, dims, time_axes(dims, coords), coords, packing=packing, files=files_behind(array)
    )


def _anndata(adata: Any, dataset: str | None, name: str) -> Table:
    dataset = (dataset or "X").replace("raw.X", "raw/X")
    found = {"X": adata.X, "raw/X": adata.raw and adata.raw.X}
    found |= {
        f"{slot}/{key}": value
        for slot in ("layers", "obsm")
        for key, value in getattr(adata, slot).items()
    }
    values = _named(
        {key: value for key, value in found.items() if value is not None}, dataset, name
    )
    frames = {"obs": adata.obs, "var": adata.raw.var if dataset == "raw/X" else adata.var}
    if dataset.startswith("obsm/"):
        del frames["var"]
    coords = [Coordinate(dim, (dim,), frame.index) for dim, frame in frames.items()]
    flags = [
        Coordinate(str(column), (dim,), frame[column].fillna(False).to_numpy(bool))
        for dim, frame in frames.items()
        for column in frame.columns
        if frame[column].dtype.kind == "b"
    ]
    inner = table_of(
        getattr(values, "group", values), None, name
    )  # a backed sparse matrix has a group
    assert inner is not None
    return Table(inner.values, ("obs", "var"), (0,), coords, flags)


def _hdf5(item: Any, dataset: str | None) -> Table:
    from .hdf5 import Hdf5Node

    if not item:
        raise DataError("the h5py object belongs to a file that has been closed")
    file = item.file.filename if item.file.driver != "fileobj" else "the HDF5 file"
    node = Hdf5Node(item, file, (item.name or "").strip("/"))
    if item.name and (node.shape is not None or is_sparse_group(node) or dataset):
        # From the root, where the file's convention is told.
        return find_table(Hdf5Node(item.file, file), node.below(dataset or ""))
    return find_table(Hdf5Node(item, f"{file}:{node.path}".rstrip(":")), dataset)


def _zarr(item: Any, dataset: str | None) -> Table:
    store = item.store
    top: Location = (
        LocalLocation(os.path.abspath(store.root))
        if is_a(store, "zarr.storage", "LocalStore")
        else StoreLocation(store, "")
    )
    node = ZarrNode.at(top.child(item.path) if item.path else top)
    if node is None:
        raise top.child(item.path).absent()
    if (
        item.path
        and (node.shape is not None or is_sparse_group(node))
        and (root := ZarrNode.at(top))
    ):
        return find_table(root, item.path)
    return find_table(node, dataset)


def table_of(data: Any, dataset: str | None, name: str) -> Table | None:
    """The table in an object, or None if it is not one array or container."""
    if is_a(data, "h5py", "Dataset", "Group"):
        return _hdf5(data, dataset)
    if is_a(data, "zarr", "Array", "Group"):
        return _zarr(data, dataset)
    if is_a(data, "anndata", "AnnData"):
        return _anndata(data, dataset, name)
    if is_a(data, "xarray", "Dataset"):
        arrays = {
            str(k): v
            for k, v in data.data_vars.items()
            if k == dataset or (v.ndim > 1 and not str(k).endswith(("_bnds", "_bounds")))
        }
        return _data_array(_named(arrays, dataset, name), name)
    table = _single_table(data, name)
    if table and dataset is not None:
        raise DatasetNotFoundError(
            f"{name} is a single array, so dataset={dataset!r} names nothing"
        )
    return table


def _single_table(data: Any, name: str) -> Table | None:
    values: Array | None
    if isinstance(data, np.ndarray):
        values = behind_memmap(data) if isinstance(data, np.memmap) else None
        values = values or MemoryArray(data if hasattr(data, "mask") else np.asarray(data), name)
        return Table(values, files=files_behind(data))
    if hasattr(data, "tocsr"):
        return Table(_sparse(data, name))
    if is_a(data, "pandas", "DataFrame"):
        return _dataframe(data, name)
    if is_a(data, "xarray", "DataArray"):
        return _data_array(data, name)
    if is_a(data, "torch", "Tensor"):
        return _tensor(data, name)
    if is_a(data, "dask.array", "Array"):
        return Table(data, files=files_behind(data))
    if is_a(data, "dask.dataframe", "DataFrame"):
        return _dask_frame(data, name)
    if is_a(data, "dask.dataframe", "Series"):
        return Table(data.to_dask_array())
    if is_a(data, "anndata.abc", "CSRDataset", "CSCDataset"):
        return table_of(data.group, None, name)
    if is_a(data, "netCDF4", "Variable"):  # which decodes as it is sliced
        return Table(MemoryArray(data, name, float))
    if hasattr(data, "__array__"):
        return Table(MemoryArray(np.asarray(data), name))
    return None
