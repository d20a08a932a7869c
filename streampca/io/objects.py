"""Other libraries' objects as tables, recognised without importing those libraries."""

import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from ..errors import DataError, UnsupportedDataError, listing
from .arrays import Array, Box
from .conventions import find_table
from .conventions.cells import DIMS
from .conventions.cf import helper_names, is_bounds, time_axes
from .conventions.tables import DatasetNotFoundError, Table, is_sparse_group
from .flat import behind_memmap
from .foreign import files_behind, is_a
from .labels import Coordinate, Packing
from .locations import LocalLocation, Location
from .memory import MemoryArray
from .sparse_parts import SparsePart
from .zarr_store import StoreLocation, ZarrNode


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


class _NetcdfVariable(MemoryArray):
    """It decodes as it is sliced. The library behind it crashes if two threads enter it."""

    lock = threading.Lock()

    def _slice(self, box: Box) -> Any:
        with self.lock:
            return self.values[box].astype(float)


def _sparse(matrix: Any, name: str) -> SparsePart:
    if len(matrix.shape) != 2:
        raise DataError(f"{name} is sparse with shape {matrix.shape}; it needs two axes")
    if getattr(matrix, "format", "") not in ("csr", "csc"):
        matrix = matrix.tocsr()
    arrays = (MemoryArray(values, name) for values in (matrix.data, matrix.indices, matrix.indptr))
    return SparsePart(name, matrix.shape, matrix.format == "csr", *arrays)


def _frame_dtype(frame: Any, name: str) -> np.dtype:
    dtypes = set(frame.dtypes)
    if any(dtype.kind not in "biuf" for dtype in dtypes):
        others = (f"{c!r} ({d})" for c, d in frame.dtypes.items() if d.kind not in "biuf")
        raise UnsupportedDataError(
            f"{name} has columns that are not real numbers: {listing(others)}; "
            "use .select_dtypes('number')"
        )

    def plain(dtype: Any) -> Any:
        """A nullable column needs room for NaN."""
        if isinstance(dtype, np.dtype):
            return dtype
        return getattr(dtype, "numpy_dtype", float) if dtype.kind == "f" else float

    return np.result_type(*map(plain, dtypes)) if dtypes else np.dtype(float)


def _columns(frame: Any, dim: str = "column") -> list[Coordinate]:
    """Only text names features, as in scikit-learn."""
    named = all(isinstance(column, str) for column in frame.columns)
    return [Coordinate(dim, (dim,), np.array(frame.columns, object))] if named else []


def _dataframe(frame: Any, name: str) -> Table:
    values = _Frame(frame, name, _frame_dtype(frame, name))
    rows = Coordinate("index", ("index",), frame.index)
    return Table(values, ("index", "column"), (0,), [rows, *_columns(frame)])


def _to_numpy(frame: Any, dtype: np.dtype) -> np.ndarray:
    return _Frame(frame, "", dtype)._slice((slice(None),))


def _dask_frame(frame: Any, name: str) -> Table:
    import dask.array as da
    from dask import delayed

    dtype, width = _frame_dtype(frame, name), len(frame.columns)
    blocks = [
        da.from_delayed(delayed(_to_numpy, pure=True)(part, dtype), (np.nan, width), dtype)
        for part in frame.to_delayed()
    ]
    return Table(da.concatenate(blocks), ("index", "column"), (0,), _columns(frame))


def _named(keys: Sequence[str], get: Callable[[str], Any], dataset: str | None, name: str) -> str:
    """`dataset` if it is among the keys, or else the only key."""
    if dataset in keys or (dataset is None and len(keys) == 1):
        return dataset or keys[0]
    shapes = listing((f"{key!r} {get(key).shape}" for key in keys), 30) or "none"
    if dataset is None:
        raise DataError(f"{name} holds {len(keys)} arrays; choose one with dataset=: {shapes}")
    raise DatasetNotFoundError(f"{name} has no dataset {dataset!r}; it has {shapes}")


def coordinates_of(array: Any) -> list[Coordinate]:
    """A DataArray's coordinates. A stacked axis is described by its levels."""
    coords = []
    for key, coordinate in array.coords.items():
        variable, index = coordinate.variable, array.indexes.get(key)
        if is_a(index, "pandas", "MultiIndex") and key not in index.names:
            continue
        if is_a(index, "xarray", "CFTimeIndex"):  # as numbers, which a model file can hold
            variable = sys.modules["xarray"].coders.CFDatetimeCoder().encode(variable)
        attrs = {k: value for k, value in variable.attrs.items() if isinstance(value, str)}
        coords.append(Coordinate(str(key), tuple(map(str, variable.dims)), variable, attrs))
    return coords


def _data_array(array: Any, name: str) -> Table:
    dims, coords = tuple(map(str, array.dims)), coordinates_of(array)
    # A variable that is still on disk is sliced first and loaded after.
    values = array.data if array.chunks else MemoryArray(array.variable, name)
    # xarray leaves NetCDF's default fill unmasked.
    unmasked = "source" in array.encoding and "_FillValue" not in array.encoding
    packing = Packing.of(array.attrs.get, array.dtype, netcdf=unmasked)
    return Table(
        values, dims, time_axes(dims, coords), coords, packing=packing, files=files_behind(array)
    )


def _dataset(data: Any, dataset: str | None, name: str) -> Table:
    helpers = {key for v in data.variables.values() for key in helper_names(v.attrs.get)}
    numeric = {str(key): v for key, v in data.data_vars.items() if v.dtype.kind in "biuf"}
    keys = [
        key
        for key, v in numeric.items()
        if key == dataset or (v.ndim > 1 and key not in helpers and not is_bounds(key, v.shape))
    ]
    return _data_array(numeric[_named(keys, numeric.get, dataset, name)], name)


def _anndata(adata: Any, dataset: str | None, name: str) -> Table:
    @cache
    def get(key: str) -> Any:
        """Only on demand, since a view copies each matrix that is asked for."""
        slot, _, inner = key.partition("/")
        return adata.raw.X if slot == "raw" else getattr(adata, slot)[inner] if inner else adata.X

    dataset = "raw/X" if dataset in ("raw", "raw.X") else dataset and dataset.strip("/")
    keys = [f"{slot}/{key}" for slot in ("layers", "obsm") for key in getattr(adata, slot) if key]
    keys += [] if adata.raw is None else ["raw/X"]
    if dataset not in keys and get("X") is not None:
        keys, dataset = ["X", *keys], dataset or "X"
    dataset = _named(keys, get, dataset, name)
    values = get(dataset)
    frames = {"obs": adata.obs}
    if not dataset.startswith("obsm/"):
        frames["var"] = adata.raw.var if dataset == "raw/X" else adata.var
    coords = [Coordinate(dim, (dim,), frame.index) for dim, frame in frames.items()]
    coords += _columns(values, "var") if is_a(values, "pandas", "DataFrame") else []
    flags = [
        Coordinate(str(column), (dim,), np.asarray(frame[column].fillna(False), bool))
        for dim, frame in frames.items()
        for column in frame.columns
        if frame[column].dtype.kind == "b"
    ]
    inner = table_of(values, None, name)
    if inner is None or len(inner.values.shape) != 2:
        raise UnsupportedDataError(f"{dataset!r} of {name} is not a matrix")
    return Table(inner.values, DIMS, (0,), coords, flags, files=inner.files)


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
    is_array = node.shape is not None or is_sparse_group(node)
    if item.path and is_array and (root := ZarrNode.at(top)):
        # From the root, where the store's convention is told.
        return find_table(root, f"{item.path}/{dataset or ''}")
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
        return _dataset(data, dataset, name)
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
    if is_a(data, "netCDF4", "Variable"):
        dims = data.dimensions
        return Table(_NetcdfVariable(data, name, float), dims, time_axes(dims, ()))
    if is_a(data, "anndata", "Raw"):
        raise UnsupportedDataError("give the AnnData itself, with dataset='raw/X'")
    if is_a(data, "xarray", "DataTree"):
        raise UnsupportedDataError("give one variable of the DataTree, such as tree['group/sst']")
    if hasattr(data, "__array__"):
        return Table(MemoryArray(np.asarray(data), name))
    return None
