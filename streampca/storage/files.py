"""From a path or URL to the tree inside it. The format is told by its bytes, since suffixes lie."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

from ..errors import NotFoundError, ReadError, UnsupportedDataError, listing
from .flat import open_npy
from .locations import LocalLocation, Location, ZipLocation
from .netcdf3 import open_netcdf3
from .nodes import Leaf, Node
from .remote import RemoteLocation, as_file, is_url
from .zarr import METADATA_FILES
from .zarr.store import ZarrNode

SHARD_SUFFIXES = (".parquet", ".parq", ".pq", ".arrow", ".feather", ".ipc")
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_ZIP_SIGNATURES = (b"PK\x03\x04", b"PK\x05\x06")
_LFS_POINTER = b"version https://git-lfs"


def natural_order(name: str) -> list[int | str]:
    """A key that sorts "day2" before "day10"."""
    return [int(run) if at % 2 else run for at, run in enumerate(re.split(r"([0-9]+)", name))]


def _without_file_scheme(text: str) -> str:
    """The path that a file URI names. One that was never percent-encoded is found too."""
    if not (uri := re.fullmatch(r"file:(?://(?:localhost(?=/))?|(?=/))(.*)", text, re.DOTALL)):
        return text
    path = uri[1].removeprefix("/") if os.path.splitdrive(uri[1][1:])[0] else uri[1]
    decoded = unquote(path, errors="surrogateescape")
    return path if os.path.lexists(path) and not os.path.lexists(decoded) else decoded


def _entries(folder: Location) -> dict[str, bool]:
    """The names in a folder, and whether each is a folder."""
    if isinstance(folder, RemoteLocation):
        return folder._listing()
    try:
        with os.scandir(folder.name) as entries:
            return {entry.name: entry.is_dir() for entry in entries}
    except OSError as error:
        raise ReadError(f"{folder.name} cannot be listed: {error.strerror}") from None


def _shards_in(folder: Location, entries: Mapping[str, bool]) -> Iterator[Location]:
    """The Parquet and Arrow files of a data set, at any depth, as pyarrow finds them."""
    if "_delta_log" in entries:
        raise UnsupportedDataError(
            f"{folder.name} is a Delta table, whose files include rows that were deleted; give "
            "deltalake.DeltaTable(path).to_pyarrow_dataset().to_batches()"
        )
    for name, is_folder in entries.items():
        if name.startswith((".", "_")) or name.endswith(".zarr"):
            continue
        if is_folder:
            yield from _shards_in(folder.child(name), _entries(folder.child(name)))
        elif name.endswith(SHARD_SUFFIXES):
            yield folder.child(name)


def _shards(location: Location) -> list[Location]:
    """The files that a folder of tables stands for, or else the location itself."""
    if isinstance(location, RemoteLocation):
        suffix = os.path.splitext(location.name)[1]
        if not location.listable or suffix not in ("", *SHARD_SUFFIXES):
            return [location]
    elif not os.path.isdir(location.name):
        return [location]
    try:
        if any(location.child(name).exists() for name in METADATA_FILES):
            return [location]
        entries = _entries(location)
    except OSError:  # a file may be readable where listing is not allowed
        return [location]
    return list(_shards_in(location, entries)) or [location]


def locate(
    path: str | os.PathLike[str], storage_options: Mapping[str, object] | None
) -> list[Location]:
    """The one location that a path names, or those that it stands for as a glob or a folder."""
    text = _without_file_scheme(os.fspath(path))
    found: Sequence[Location]
    if is_url(text):
        url = RemoteLocation(text, dict(storage_options or {}))
        name, found = url.name, url.glob()
    else:
        text = os.path.expanduser(text)
        name = os.path.abspath(text)
        if os.path.lexists(text) or not glob.has_magic(text):
            matches = [name]
        else:
            matches = glob.glob(text, recursive=True)
        found = [LocalLocation(os.path.abspath(match)) for match in matches]
    if not found:
        raise NotFoundError(f"nothing matches {name}")
    if len(found) == 1 or not found[0].remote:  # each look into a remote folder costs requests
        found = list({each.name: each for one in found for each in _shards(one)}.values())
    return sorted(found, key=lambda location: natural_order(location.name))


def _other_format(name: str, head: bytes) -> tuple[str, str] | None:
    """A format that is not read here, and the code that gives its rows as batches."""
    stem = name.lower().removesuffix(".gz")
    if not head.startswith(b"MATLAB 7") and (head.startswith(b"MATLAB") or stem.endswith(".mat")):
        largest = f"max(scipy.io.loadmat({name!r}).values(), key=numpy.size)"
        return "a MATLAB file older than v7.3", f"[{largest}]"
    if stem.endswith(".npz") and head.startswith((b"indices.npy", b"row.npy", b"offsets.npy"), 30):
        return "a SciPy sparse archive", f"[scipy.sparse.load_npz({name!r})]"
    if stem.endswith(".npz"):
        return "a NumPy archive", f"[max(numpy.load({name!r}).values(), key=numpy.size)]"
    if stem.endswith(".mtx"):
        return "a Matrix Market file", f"[scipy.io.mmread({name!r})]"
    return None


def _unreadable(name: str, head: bytes) -> Exception:
    if not head:
        return ReadError(f"{name} is empty; write or copy it again")
    if head.startswith(_LFS_POINTER):
        return ReadError(f"{name} is a Git LFS pointer, not the data; run `git lfs pull`")
    if other := _other_format(name, head):
        return UnsupportedDataError(
            f"{name} is {other[0]}, which streampca does not read. "
            f"Feed it in as batches: streampca.fit({other[1]})"
        )
    return UnsupportedDataError(
        f"{name} is not a Zarr, HDF5, NetCDF or .npy file, nor Parquet or Arrow. A table of text "
        "must be named .csv, .tsv or .txt. Other formats go in as batches of rows: "
        "streampca.fit(batch for batch in reader)"
    )


def _is_hdf5(location: Location, head: bytes) -> bool:
    """The signature lies at 0, or after a user block of 512 bytes times a power of two."""
    if any(head.startswith(_HDF5_SIGNATURE, at) for at in (0, 512, 1024, 2048)):
        return True
    later = (2**power for power in range(12, (location.stamp()[0] or 1).bit_length()))
    signed = (location.read(at, 8).tobytes() == _HDF5_SIGNATURE for at in later)
    return not location.remote and any(signed)


def first_bytes(location: Location) -> bytes | None:
    """A file's first bytes; None for what is, or may be, a folder."""
    if isinstance(location, LocalLocation):
        return None if os.path.isdir(location.path) else location.read(0, 4096).tobytes()
    if not isinstance(location, RemoteLocation) or location.name.rstrip("/").endswith(".zarr"):
        return None
    try:
        head = location.read(0, 4096).tobytes()
    except FileNotFoundError:
        return None
    is_marker_or_listing = head.strip()[:1] in (b"", b"<")
    return None if is_marker_or_listing else head


def _is_group(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("zarr.json", ".zgroup"))


def enclosing_store(location: Location, dataset: str | None) -> tuple[Location, str | None]:
    """For a path to an array inside a Zarr store, the store and that array's name.

    The store's root is where the convention is told, and with it the array's labels.
    """
    store, path = location, ""
    if isinstance(location, RemoteLocation):
        top, inside, path = location.url.partition(".zarr/")
        store = replace(location, url=f"{top}.zarr")
        path = path if inside and "?" not in path and "::" not in path else ""
    elif isinstance(location, LocalLocation):
        folder = Path(location.path)
        while folder.name and folder.is_dir() and _is_group(folder.parent):
            folder = folder.parent
        store = LocalLocation(str(folder))
        path = "/".join(Path(location.path).parts[len(folder.parts) :])
    if dataset is not None or not path.strip("/") or not (root := ZarrNode.at(store)):
        return location, dataset
    node = root.get(path)
    is_matrix = node and (node.shape is not None or node.child("indptr"))
    return (store, path) if is_matrix else (location, dataset)


@contextmanager
def open_tree(location: Location, head: bytes | None) -> Iterator[Node]:
    """`head` is the location's `first_bytes`."""
    if head and head.startswith(_ZIP_SIGNATURES) and not location.name.endswith(".npz"):
        location, head = ZipLocation.of(location, as_file(location), METADATA_FILES), None
    if head is None:
        if root := ZarrNode.at(location):
            yield root
            return
        if isinstance(location, RemoteLocation):
            raise location.absent()
        raise UnsupportedDataError(
            f"{location.name} is not a Zarr store: it has no zarr.json, .zarray or .zgroup among "
            f"[{listing(location.children(), 5)}]. To stack the files in a folder, "
            "give a glob such as 'folder/*.h5'"
        )
    if head.startswith(b"\x93NUMPY"):
        yield Leaf(location.name, array=open_npy(location))
    elif head[:4] in (b"CDF\x01", b"CDF\x02", b"CDF\x05"):
        yield open_netcdf3(location)
    elif _is_hdf5(location, head):
        from .hdf5 import datasets as hdf5

        with hdf5.open_file(location) as file:
            yield hdf5.Hdf5Node(file, location.name, remote=location if location.remote else None)
    else:
        raise _unreadable(location.name, head)
