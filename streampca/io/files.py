"""From a path or URL to the tree inside it. The format is told by its bytes, since suffixes lie."""

import glob
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from ..errors import NotFoundError, UnsupportedDataError, listing
from .flat import open_npy
from .locations import LocalLocation, Location, ZipLocation
from .netcdf3 import open_netcdf3
from .nodes import Leaf, Node
from .remote import RemoteLocation, as_file, is_url
from .zarr_store import ZarrNode

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"


def _natural(location: Location) -> list[Any]:
    return [
        int(run) if at % 2 else run for at, run in enumerate(re.split(r"([0-9]+)", location.name))
    ]


def locate(
    path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None
) -> list[Location]:
    """The one location that a path names, or those that it matches as a glob."""
    text = os.fspath(path).removeprefix("file://")
    found: list[Any]
    if is_url(text):
        whole: Location = (url := RemoteLocation(text, dict(storage_options or {})))
        if not glob.has_magic(url.name.partition("://")[2].partition("/")[2]):
            return [url]
        found = url.glob()
    else:
        text = os.path.expanduser(text)
        whole = LocalLocation(os.path.abspath(text))
        if os.path.lexists(text) or not glob.has_magic(text):
            return [whole]
        found = [LocalLocation(os.path.abspath(match)) for match in glob.glob(text, recursive=True)]
    if not found:
        raise NotFoundError(f"nothing matches {whole.name}")
    return sorted(found, key=_natural)


def _unsupported(location: Location, head: bytes) -> UnsupportedDataError:
    name = location.name
    stem = name.lower().removesuffix(".gz")
    if head.startswith(b"PAR1"):
        kind, feed = (
            "Parquet",
            f"(b.to_pandas() for b in pyarrow.parquet.ParquetFile({name!r}).iter_batches())",
        )
    elif head.startswith(b"MATLAB 5") or (
        stem.endswith(".mat") and head and not head.startswith(b"MATLAB 7")
    ):
        kind, feed = "a MATLAB file older than v7.3", f"[scipy.io.loadmat({name!r})['X']]"
    elif stem.endswith(".npz"):
        kind, feed = "a NumPy archive", f"[numpy.load({name!r})['arr_0']]"
    elif stem.endswith(".mtx"):
        kind, feed = "a Matrix Market file", f"[scipy.io.mmread({name!r})]"
    elif stem.endswith((".csv", ".tsv", ".txt")) or (
        head and head.isascii() and b"\n" in head and b"\0" not in head
    ):
        kind, feed = (
            "text, such as CSV",
            f"pandas.read_csv({name!r}, sep=None, engine='python', chunksize=100_000)",
        )
    else:
        kind = "not a Zarr, HDF5, NetCDF or .npy file" if head else "empty"
        return UnsupportedDataError(
            f"{name} is {kind}. Other formats go in as batches of rows: streampca.fit(batch for batch in reader)"
        )
    return UnsupportedDataError(
        f"{name} is {kind}, which streampca does not read. Feed it in as batches: streampca.fit({feed})"
    )


def _is_hdf5(location: Location, head: bytes) -> bool:
    """The signature lies at 0, or after a user block of 512 bytes times a power of two."""
    if any(head.startswith(_HDF5_SIGNATURE, at) for at in (0, 512, 1024, 2048)):
        return True
    later = (2**power for power in range(12, (location.stamp()[0] or 1).bit_length()))
    return not location.remote and any(
        location.read(at, 8).tobytes() == _HDF5_SIGNATURE for at in later
    )


def _head(location: Location) -> bytes | None:
    """A file's first bytes; None for what is, or may be, a folder."""
    if isinstance(location, LocalLocation):
        return None if os.path.isdir(location.path) else location.read(0, 4096).tobytes()
    if not isinstance(location, RemoteLocation) or location.name.rstrip("/").endswith(".zarr"):
        return None
    try:
        head = location.read(0, 4096).tobytes()
    except FileNotFoundError:
        return None
    return (
        head if head.strip()[:1] not in (b"", b"<") else None
    )  # a folder marker, or a listing page


@contextmanager
def open_tree(location: Location) -> Iterator[Node]:
    head = _head(location)
    if head is not None and head.startswith(b"PK") and not location.name.endswith(".npz"):
        location, head = ZipLocation.of(location, as_file(location)), None
    if head is None:
        if root := ZarrNode.at(location):
            yield root
            return
        if isinstance(location, RemoteLocation):
            raise location.absent()
        raise UnsupportedDataError(
            f"{location.name} is not a Zarr store: it has no zarr.json, .zarray or .zgroup among "
            f"[{listing(location.children(), 5)}]. To stack the files in a folder, give a glob such as 'folder/*.h5'"
        )
    if head.startswith(b"\x93NUMPY"):
        yield Leaf(location.name, array=open_npy(location))
    elif head[:4] in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
        yield open_netcdf3(location)
    elif _is_hdf5(location, head):
        from . import hdf5

        with hdf5.open_file(location) as file:
            yield hdf5.Hdf5Node(file, location.name, remote=location if location.remote else None)
    else:
        raise _unsupported(location, head)
