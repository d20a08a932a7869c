"""What can be told about other libraries' objects without importing those libraries."""

import os
import sys
from typing import Any

import numpy as np

from ..options import Data


def is_a(data: object, module: str, *classes: str) -> bool:
    """`isinstance`, given that an object's module must have been imported for it to exist."""
    found = (getattr(sys.modules.get(module), name, None) for name in classes)
    return isinstance(data, tuple(filter(None, found)))


def _store_folder(store: Any) -> str | None:
    if is_a(store, "zarr.storage", "FsspecStore"):  # as Dask opens even a local path
        return store.path if "file" in np.ravel(store.fs.protocol) else None
    return getattr(store, "root", None)


def _wrapped(data: Data) -> list[Data]:
    """The arrays that a lazy one reads from."""
    if is_a(data, "dask.array", "Array"):
        # Dask keeps what it was made from in layers of a single entry.
        layers = (layer for name, layer in data.dask.layers.items() if name.startswith("original-"))
        return [getattr(item, "value", item) for layer in layers for item in layer.values()]
    if is_a(data, "xarray", "DataArray"):
        return [data.variable._data]  # `data` would load it
    if type(data).__module__.startswith("xarray."):  # a chain of wrappers ends in a file's reader
        inner = (getattr(data, key, None) for key in ("array", "_array", "datastore"))
        return [item for item in inner if item is not None]
    return []


def files_behind(data: Data) -> tuple[str, ...]:
    """The local files that an object is known to read from, which no output may replace."""
    if inner := _wrapped(data):
        found = [file for item in inner for file in files_behind(item)]
        source = data.encoding.get("source") if is_a(data, "xarray", "DataArray") else None
        return tuple(dict.fromkeys([*found, source] if isinstance(source, str) else found))
    if is_a(data, "zarr", "Array"):
        if is_a(data.store, "zarr.storage", "ZipStore"):
            return (os.fspath(data.store.path),)
        folder = _store_folder(data.store)
        return (os.path.join(folder, data.path),) if folder else ()
    if is_a(data, "h5py", "Dataset"):
        name = data.file.filename
    else:
        name = getattr(data, "filename", None) or getattr(data, "_filename", None)
    return (os.fspath(name),) if isinstance(name, str | os.PathLike) else ()
