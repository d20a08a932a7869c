"""One file or object on its way through the formats, and what a format must offer."""

import os
from contextlib import ExitStack
from functools import cached_property
from typing import NamedTuple, Protocol

from ..errors import DataError, UnsupportedDataError
from ..options import Data
from ..storage.files import enclosing_store, first_bytes, open_tree
from ..storage.locations import LocalLocation, Location
from ..storage.nodes import Node
from ..storage.zarr.store import StoreLocation, ZarrNode
from .foreign import is_a
from .labels import Labels
from .lookup import is_sparse_group
from .variable import Variable

Tree = tuple[Node, str | None]  # a root, and the dataset that is asked for below it


class Roles(NamedTuple):
    """What decides which of a table's columns are features. One that an option names is none."""

    ids: tuple[str, ...] = ()  # which must exist, and which results carry
    sides: tuple[str, ...] = ()  # each of which may instead be a path
    expected: Labels | None = None  # the features of a model, or its components
    first: Labels | None = None  # the features of the first of several shards


NO_ROLES = Roles()


class Item(ExitStack):
    """`data` is a `Location` or another library's object. Files that it opens close with it."""

    def __init__(self, data: Data, dataset: str | None, name: str, roles: Roles = NO_ROLES) -> None:
        super().__init__()
        self.data, self.dataset, self.name, self.roles = data, dataset, name, roles
        self.not_a_tree: UnsupportedDataError | None = None  # why a file is none

    @cached_property
    def head(self) -> bytes | None:
        """A file's first bytes; None for a folder or an object."""
        return first_bytes(self.data) if isinstance(self.data, Location) else None

    @cached_property
    def tree(self) -> Tree | None:
        """The groups and arrays of a Zarr, HDF5, NetCDF or .npy file, open or not."""
        data, dataset = self.data, self.dataset
        if is_a(data, "anndata.abc", "CSRDataset", "CSCDataset"):
            data = data.group
        if is_a(data, "h5py", "Dataset", "Group"):
            return _hdf5(data, dataset)
        if is_a(data, "zarr", "Array", "Group"):
            return _zarr(data, dataset)
        if not isinstance(data, Location):
            return None
        store, dataset = enclosing_store(data, dataset)
        try:
            return self.enter_context(open_tree(store, self.head)), dataset
        except UnsupportedDataError as error:
            self.not_a_tree = error
            return None


class Format(Protocol):
    def find(self, item: Item) -> Variable | None:
        """The array that the item stands for, reading no values; None if it is not this format."""


def _hdf5(handle: Data, dataset: str | None) -> Tree:
    from ..storage.hdf5.datasets import Hdf5Node, own_path

    if not handle:
        raise DataError("the h5py object belongs to a file that has been closed")
    file = handle.file.filename if handle.file.driver != "fileobj" else "the HDF5 file"
    node = Hdf5Node(handle, file, own_path(handle).strip("/"))
    if handle.name and (node.shape is not None or is_sparse_group(node) or dataset):
        # From the root, where the file's convention is told.
        return Hdf5Node(handle.file, file), node.below(dataset or "")
    return Hdf5Node(handle, f"{file}:{node.path}".rstrip(":")), dataset


def _zarr(handle: Data, dataset: str | None) -> Tree:
    store = handle.store
    top: Location = (
        LocalLocation(os.path.abspath(store.root))
        if is_a(store, "zarr.storage", "LocalStore")
        else StoreLocation(store, "")
    )
    node = ZarrNode.at(top.child(handle.path) if handle.path else top)
    if node is None:
        raise top.child(handle.path).absent()
    is_array = node.shape is not None or is_sparse_group(node)
    if handle.path and is_array and (root := ZarrNode.at(top)):
        # From the root, where the store's convention is told.
        return root, f"{handle.path}/{dataset or ''}"
    return node, dataset
