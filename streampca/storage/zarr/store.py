"""The groups and arrays of a Zarr v2 or v3 store.

Each array's own metadata is read, never the consolidated copy, which may be stale.
"""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ...errors import ReadError, StreamPCAError
from ...kernels.workspace import Workspace
from ..arrays import StoredArray
from ..locations import Bytes, Location, Stamp
from ..nodes import Node
from . import METADATA_FILES
from .arrays import ZarrChunks, ZarrLibraryArray
from .metadata import Metadata, check_understood, dtype_of, fill_value, layout_of, sharding_of

if TYPE_CHECKING:
    from zarr.abc.store import Store


def _read_json(location: Location) -> Metadata | None:
    try:
        return dict(json.loads(location.read().tobytes()))
    except FileNotFoundError:
        return None
    except ReadError:
        raise
    except (ValueError, TypeError) as error:
        raise ReadError(f"{location.name} is not valid Zarr metadata: {error}") from None


class ZarrNode(Node):
    """`document` is the name of the file that `metadata` came from."""

    def __init__(
        self, location: Location, document: str, metadata: Metadata, file: str, path: str
    ) -> None:
        self.location, self.document, self.metadata = location, document, metadata
        self.file, self.path = file, path
        if "shape" in metadata:
            shape = metadata["shape"]
            listed = isinstance(shape, list) and all(isinstance(size, int) for size in shape)
            if not listed or not all(0 <= size < 2**62 for size in shape):
                raise ReadError(f"{self.name} has Zarr metadata with the impossible shape {shape}")
            self.shape, self.dtype = tuple(shape), dtype_of(metadata)
        else:  # an array is checked only if it is read
            check_understood(self.name, metadata)

    @classmethod
    def at(
        cls, location: Location, file: str = "", path: str = "", documents: Sequence[str] = ()
    ) -> ZarrNode | None:
        """The node that one of `documents` describes; by default, that of either version."""
        for document in documents or METADATA_FILES:
            if (metadata := _read_json(location.child(document))) is not None:
                return cls(location, document, metadata, file or location.name, path)
        return None

    @cached_property
    def _attrs(self) -> Metadata:
        if self.document == "zarr.json":
            return self.metadata.get("attributes") or {}
        return _read_json(self.location.child(".zattrs")) or {}

    def attr(self, name: str) -> object:
        value = self._attrs.get(name)
        if name == "_FillValue" and self.is_numeric:  # as xarray stores it
            if "_ARRAY_DIMENSIONS" in self._attrs and self.metadata.get("fill_value") is not None:
                return fill_value(self.metadata, self.dtype)
            if isinstance(value, str) and value.endswith("="):
                return np.frombuffer(base64.b64decode(value), "<f8")[0]
        return value

    @cached_property
    def dims(self) -> tuple[str, ...] | None:
        names = self.metadata.get("dimension_names") or self._attrs.get("_ARRAY_DIMENSIONS")
        return tuple(names) if names and all(names) else None

    def keys(self) -> list[str]:
        if self.shape is not None:
            return []
        if not self.location.listable:
            # There is no listing, so only the consolidated copy knows.
            joint = self.metadata.get("consolidated_metadata")
            joint = joint or _read_json(self.location.child(".zmetadata"))
            if joint:
                return sorted({key.partition("/")[0] for key in joint["metadata"] if key[0] != "."})
        try:
            return [key for key in self.location.children() if key[0] != "." and key != "zarr.json"]
        except FileNotFoundError:
            return []

    def child(self, key: str) -> Node | None:
        if self.shape is not None:
            return None
        documents = METADATA_FILES[:1] if self.document == "zarr.json" else METADATA_FILES[1:]
        return self.at(self.location.child(key), self.file, self.below(key), documents)

    def array(self) -> StoredArray:
        """The fastest reader that fully understands the array's layout."""
        if self.shape is None:
            return super().array()
        check_understood(self.name, self.metadata)
        described = self.name, self.location, self.document, self.metadata
        try:
            layout = self.is_numeric and self.shape and layout_of(self.metadata, self.dtype)
            # Reading a deflated zip member by range would inflate it once for every chunk in it.
            if layout and (not sharding_of(self.metadata) or self.location.seekable):
                return ZarrChunks(*described, layout)
            return ZarrLibraryArray(*described)
        except StreamPCAError:
            raise
        except (LookupError, TypeError, ValueError, OverflowError) as error:
            raise ReadError(
                f"{self.name} has Zarr metadata that is not understood: {error!r}"
            ) from None


@dataclass(frozen=True, repr=False, eq=False)
class StoreLocation(Location):
    """A key in an open zarr-python store that has no path of its own."""

    store: Store
    key: str
    portable = False

    @property
    def remote(self) -> bool:  # type: ignore[override]
        return type(self.store).__name__ != "MemoryStore"

    @property
    def name(self) -> str:
        return f"{type(self.store).__name__}/{self.key}".rstrip("/")

    def child(self, key: str) -> StoreLocation:
        return replace(self, key=f"{self.key}/{key}".lstrip("/"))

    def read(
        self, start: int = 0, size: int | None = None, space: Workspace | None = None
    ) -> Bytes:
        from zarr.abc.store import RangeByteRequest, SuffixByteRequest
        from zarr.core.buffer import default_buffer_prototype
        from zarr.core.sync import sync

        part = RangeByteRequest(start, start + size) if size and start >= 0 else None
        wanted = SuffixByteRequest(-start) if start < 0 else part
        try:
            found = sync(self.store.get(self.key, default_buffer_prototype(), wanted))
        except Exception as error:  # each store raises its own kind, perhaps with a secret in it
            raise ReadError(f"{self.name} cannot be read: {type(error).__name__}") from None
        if found is None:
            raise self.absent()
        return np.frombuffer(found.to_bytes(), np.uint8)

    def children(self) -> list[str]:
        from zarr.core.sync import collect_aiterator

        return sorted(collect_aiterator(self.store.list_dir(self.key)))

    def stamp(self) -> Stamp:
        data = self.read()
        return len(data), data.tobytes()
