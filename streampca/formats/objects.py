"""Other libraries' arrays and containers, recognised without importing those libraries."""

import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from ..errors import DataError, UnsupportedDataError, listing
from ..options import Data
from ..storage.arrays import Box
from ..storage.flat import behind_memmap
from ..storage.memory import MemoryArray
from ..storage.sparse import SparsePart
from .cells import DIMS, log_unit, may_be_logged
from .cf import helper_names, is_bounds, quantity, time_axes
from .encoding import Encoding
from .foreign import files_behind, is_a
from .foreign_labels import coordinates_of
from .labels import Coordinate
from .lookup import DatasetNotFoundError
from .variable import Variable

_DECODED = {"_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned"}


class _Tensor(MemoryArray):
    """Converted a box at a time, since NumPy has no bfloat16 and the tensor may be on a GPU."""

    def _slice(self, box: Box) -> np.ndarray:
        values = self.values[box].cpu()
        return (values.float() if self.dtype == np.float32 else values).numpy()


def torch_tensor(tensor: Data, name: str) -> Variable:
    torch = sys.modules["torch"]
    tensor = tensor.detach()
    if tensor.layout != torch.strided:
        from scipy.sparse import coo_array

        entries = tensor.to_sparse_coo().coalesce().cpu()
        values, places = entries.values().double().numpy(), tuple(entries.indices().numpy())
        return scipy_matrix(coo_array((values, places), tensor.shape), name)
    if not tensor.is_floating_point():
        return Variable(_Tensor(tensor, name, torch.empty(0, dtype=tensor.dtype).numpy().dtype))
    dtype = np.float64 if tensor.dtype == torch.float64 else np.float32
    return Variable(_Tensor(tensor, name, dtype), epsilon=torch.finfo(tensor.dtype).eps)


class _NetcdfVariable(MemoryArray):
    """It decodes as it is sliced. The library behind it crashes if two threads enter it."""

    lock = threading.Lock()

    def _slice(self, box: Box) -> np.ndarray:
        with self.lock:
            return self.values[box].astype(float)


def scipy_matrix(matrix: Data, name: str) -> Variable:
    if len(matrix.shape) != 2:
        raise DataError(f"{name} is sparse with shape {matrix.shape}; it needs two axes")
    if getattr(matrix, "format", "") not in ("csr", "csc"):
        matrix = matrix.tocsr()
    arrays = (MemoryArray(values, name) for values in (matrix.data, matrix.indices, matrix.indptr))
    return Variable(SparsePart(name, matrix.shape, matrix.format == "csr", *arrays))


def _named(keys: Sequence[str], get: Callable[[str], Data], dataset: str | None, name: str) -> str:
    """`dataset` if it is among the keys, or else the only key."""
    if dataset in keys or (dataset is None and len(keys) == 1):
        return dataset or keys[0]
    shapes = listing((f"{key!r} {get(key).shape}" for key in keys), 30) or "none"
    if dataset is None:
        raise DataError(f"{name} holds {len(keys)} arrays; choose one with dataset=: {shapes}")
    raise DatasetNotFoundError(f"{name} has no dataset {dataset!r}; it has {shapes}")


def _encoding(array: Data, name: str) -> Encoding | None:
    """What xarray has left to decode. Arithmetic keeps the attributes, but not the `encoding`."""
    attrs, done = dict(array.attrs), array.encoding
    as_read, netcdf = "dtype" in done, "source" in done and "chunks" not in done
    if not as_read and array.dtype.kind == "f":
        attrs = {key: value for key, value in attrs.items() if not key.startswith("valid_")}
        if (left := Encoding.of(attrs.get, array.dtype, False)) and left.scales:
            raise DataError(
                f"{name} holds floats but has the attribute scale_factor or add_offset, so it is "
                "unclear whether they have been applied. Use .drop_attrs(deep=False) if they have, "
                "and xarray.decode_cf if not"
            )
    if not as_read or not _DECODED & set(done):
        return Encoding.of(attrs.get, array.dtype, netcdf)
    # It applies neither valid ranges nor NetCDF's default fill.
    stored = Encoding.of((attrs | done).get, np.dtype(done["dtype"]), netcdf)
    if stored and "_FillValue" in done:
        stored = replace(stored, marks=())
    return stored.after_scaling(array.dtype) if stored and stored.masks else None


def data_array(array: Data, name: str) -> Variable:
    dims, coords = tuple(map(str, array.dims)), coordinates_of(array)
    return Variable(
        # A variable that is still on disk is sliced first and loaded after.
        array.data if array.chunks else MemoryArray(array.variable, name),
        dims,
        time_axes(dims, coords),
        coords,
        encoding=_encoding(array, name),
        files=files_behind(array),
        quantity=quantity(array.name, array.attrs.get("units"), coords),
    )


def xarray_dataset(data: Data, dataset: str | None, name: str) -> Variable:
    helpers = {key for v in data.variables.values() for key in helper_names(v.attrs.get)}
    numeric = {str(key): v for key, v in data.data_vars.items() if v.dtype.kind in "biuf"}
    keys = [
        key
        for key, v in numeric.items()
        if key == dataset or (v.ndim > 1 and key not in helpers and not is_bounds(key, v.shape))
    ]
    return data_array(numeric[_named(keys, numeric.get, dataset, name)], name)


def anndata(
    adata: Data, dataset: str | None, name: str, find: Callable[[Data, None, str], Variable | None]
) -> Variable:
    @cache
    def get(key: str) -> Data:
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
    columns = [
        Coordinate(str(key), (dim,), values.fillna(False) if values.dtype.kind == "b" else values)
        for dim, frame in frames.items()
        for key, values in frame.items()
    ]
    inner = find(values, None, name)
    if inner is None or len(inner.values.shape) != 2:
        raise UnsupportedDataError(f"{dataset!r} of {name} is not a matrix")
    if is_a(values, "pandas", "DataFrame"):
        coords += [
            replace(c, name="var", dims=("var",)) for c in inner.coords if c.name == "column"
        ]
    noted = "log1p" in adata.uns and may_be_logged(dataset)
    logged = log_unit(dict(adata.uns["log1p"]).get("base")) if noted else 0
    return Variable(inner.values, DIMS, (0,), coords, columns, files=inner.files, logged=logged)


def numpy_array(data: Data, name: str) -> Variable:
    stored = behind_memmap(data) if isinstance(data, np.memmap) else None
    masked = isinstance(data, np.ndarray) and hasattr(data, "mask")
    values = stored or MemoryArray(data if masked else np.asarray(data), name)
    return Variable(values, files=files_behind(data) if isinstance(data, np.ndarray) else ())


def dask_array(data: Data, name: str) -> Variable:
    return Variable(data, files=files_behind(data))


def netcdf_variable(data: Data, name: str) -> Variable:
    dims, measured = data.dimensions, quantity(data.name, getattr(data, "units", None), ())
    values = _NetcdfVariable(data, name, float)
    return Variable(values, dims, time_axes(dims, ()), quantity=measured)
