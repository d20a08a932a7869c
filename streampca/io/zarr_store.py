"""Zarr v2 and v3. Common layouts are decoded directly; the others go through zarr-python.

Each array's own metadata is read, never the consolidated copy, which may be stale.
"""

import base64
import itertools
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import ReadError, StreamPCAError, UnsupportedDataError
from ..kernels.workspace import Workspace
from . import codecs
from .arrays import Array, Box, Session, Ticks, extent, largest_step, regular_grid
from .chunks import ChunkedArray, Stored
from .locations import Bytes, Location
from .nodes import Node

METADATA_FILES = ("zarr.json", ".zarray", ".zgroup")
_NO_CHUNK = 2**64 - 1


def _read_json(location: Location) -> dict[str, Any] | None:
    try:
        return dict(json.loads(location.read().tobytes()))
    except FileNotFoundError:
        return None
    except ReadError:
        raise
    except (ValueError, TypeError) as error:
        raise ReadError(f"{location.name} is not valid Zarr metadata: {error}") from None


def _named(entry: Any) -> tuple[str, dict[str, Any]]:
    """A v3 extension point, which may be a bare name."""
    return (
        (entry, {}) if isinstance(entry, str) else (entry["name"], entry.get("configuration", {}))
    )


def _dtype(metadata: dict[str, Any]) -> np.dtype:
    try:
        described = metadata.get("dtype", metadata.get("data_type"))
        return np.lib.format.descr_to_dtype(described) if described else np.dtype(object)
    except (TypeError, ValueError):
        return np.dtype(object)


def _fill(value: Any, dtype: np.dtype) -> Any:
    if isinstance(value, str) and value.startswith("0x"):
        return np.frombuffer(bytes.fromhex(value[2:]), dtype.newbyteorder(">"))[0]
    return dtype.type(float(value) if isinstance(value, str) else value or 0)


def _ticks(metadata: dict[str, Any]) -> tuple[Ticks, ...]:
    shape = metadata["shape"]
    if "chunks" in metadata:
        return regular_grid(shape, [max(1, size) for size in metadata["chunks"]])
    kind, grid = _named(metadata["chunk_grid"])
    if kind == "regular":
        return regular_grid(shape, [max(1, size) for size in grid["chunk_shape"]])
    axes: list[Ticks] = []
    for size, lengths in zip(shape, grid["chunk_shapes"], strict=True):
        if isinstance(lengths, int):
            axes.extend(regular_grid([size], [lengths]))
            continue
        runs = ([run] if isinstance(run, int) else itertools.repeat(*run) for run in lengths)
        axes.append((0, *itertools.accumulate(itertools.chain(*runs))))
    return tuple(axes)


class ZarrNode(Node):
    def __init__(
        self, location: Location, document: str, metadata: dict[str, Any], file: str, path: str
    ) -> None:
        self.location, self.document, self.metadata, self.file, self.path = (
            location,
            document,
            metadata,
            file,
            path,
        )
        if "shape" in metadata:
            self.shape, self.dtype = tuple(metadata["shape"]), _dtype(metadata)

    @classmethod
    def at(
        cls, location: Location, file: str = "", path: str = "", documents: Any = METADATA_FILES
    ) -> "ZarrNode | None":
        for document in documents:
            if (metadata := _read_json(location.child(document))) is not None:
                return cls(location, document, metadata, file or location.name, path)
        return None

    @cached_property
    def _attrs(self) -> dict[str, Any]:
        if self.document == "zarr.json":
            return self.metadata.get("attributes") or {}
        return _read_json(self.location.child(".zattrs")) or {}

    def attr(self, name: str) -> Any:
        value = self._attrs.get(name)
        if name == "_FillValue" and self.is_numeric:  # as xarray stores it
            if "_ARRAY_DIMENSIONS" in self._attrs and self.metadata.get("fill_value") is not None:
                return _fill(self.metadata["fill_value"], self.dtype)
            if isinstance(value, str) and value.endswith("="):
                return np.frombuffer(base64.b64decode(value), "<f8")[0]
        return value

    @property
    def dims(self) -> tuple[str, ...] | None:
        names = self.metadata.get("dimension_names") or self._attrs.get("_ARRAY_DIMENSIONS")
        return tuple(names) if names and all(names) else None

    def keys(self) -> list[str]:
        if self.shape is not None:
            return []
        if getattr(
            self.location, "is_http", False
        ):  # no listing, so only the consolidated copy knows
            joint = self.metadata.get("consolidated_metadata") or _read_json(
                self.location.child(".zmetadata")
            )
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

    def array(self) -> Array:
        if self.shape is None:
            return super().array()
        try:
            layout = _layout(self.metadata, self.dtype) if self.is_numeric and self.shape else None
            return ZarrChunks(self, layout) if layout else ZarrLibraryArray(self)
        except StreamPCAError:
            raise
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise ReadError(
                f"{self.name} has Zarr metadata that is not understood: {error!r}"
            ) from None


@dataclass(frozen=True)
class _Sharding:
    chunks: tuple[int, ...]
    per_shard: tuple[int, ...]
    index_first: bool
    index_checked: bool


@dataclass(frozen=True)
class _Layout:
    dtype: np.dtype
    order: tuple[int, ...]
    codecs: tuple[str, ...]
    sharding: _Sharding | None = None


def _byte_codec(name: str, options: dict[str, Any], dtype: np.dtype) -> str:
    name = name.removeprefix("numcodecs.")
    if name == "shuffle":
        return name if options.get("elementsize", 4) == dtype.itemsize else "other"
    return (
        name
        if name in ("zlib", "gzip", "zstd", "blosc", "lz4", "crc32c")
        and not options.get("location")
        else "other"
    )


def _v3_layout(stages: Sequence[Any], dtype: np.dtype, axes: int) -> _Layout | None:
    (name, options), rest = _named(stages[0]), stages[1:]
    order = tuple(range(axes))
    if name == "transpose" and isinstance(options["order"], list):
        order, (name, options), rest = tuple(options["order"]), _named(rest[0]), rest[1:]
    if name != "bytes":
        return None
    stored = dtype.newbyteorder(">" if options.get("endian") == "big" else "<")
    return _Layout(stored, order, tuple(_byte_codec(*_named(stage), dtype) for stage in rest))


def _layout(metadata: dict[str, Any], dtype: np.dtype) -> _Layout | None:
    """How the chunks are stored, if that is fully understood."""
    axes = len(metadata["shape"])
    layout: _Layout | None
    if metadata["zarr_format"] == 2:
        stages = filter(None, [*(metadata.get("filters") or ()), metadata.get("compressor")])
        order = tuple(range(axes))[:: -1 if metadata["order"] == "F" else 1]
        layout = _Layout(
            dtype, order, tuple(_byte_codec(stage["id"], stage, dtype) for stage in stages)
        )
    elif metadata.get("storage_transformers"):
        return None
    elif _named(metadata["codecs"][0])[0] != "sharding_indexed":
        layout = _v3_layout(metadata["codecs"], dtype, axes)
    else:
        options, shards = _named(metadata["codecs"][0])[1], _ticks(metadata)
        layout = _v3_layout(options["codecs"], dtype, axes)
        index = _v3_layout(options["index_codecs"], np.dtype("u8"), 1)
        plain_index = index in [
            _Layout(np.dtype("<u8"), (0,), names) for names in ((), ("crc32c",))
        ]
        regular = all(isinstance(ticks, range) for ticks in shards)
        if not (layout and index and plain_index and regular) or len(metadata["codecs"]) > 1:
            return None
        chunks = tuple(options["chunk_shape"])
        per_shard = tuple(largest_step(t) // c for t, c in zip(shards, chunks, strict=True))
        first = options.get("index_location") == "start"
        layout = replace(layout, sharding=_Sharding(chunks, per_shard, first, bool(index.codecs)))
    return layout if layout and codecs.can_decode(layout.codecs) else None


class _InStore(Array):
    """What both readers know: where each chunk's file is."""

    def __init__(self, node: ZarrNode) -> None:
        self.name, self.shape, self.dtype = node.name, node.shape or (), node.dtype
        self.location = node.location
        self.watch(node.location.child(node.document))
        kind, options = _named(node.metadata.get("chunk_key_encoding", "v2"))
        self.prefix = ("c",) if kind == "default" else ()
        default = node.metadata.get("dimension_separator") or "."
        self.separator = options.get("separator", "/" if self.prefix else default)

    def file(self, index: Sequence[int]) -> Location:
        return self.location.child(self.separator.join((*self.prefix, *map(str, index))))

    def fingerprint(self) -> Iterator[Any]:
        yield from super().fingerprint()
        yield from self.location.stamps_below()


class ZarrChunks(_InStore, ChunkedArray):
    def __init__(self, node: ZarrNode, layout: _Layout) -> None:
        super().__init__(node)
        self.dtype, self.sharding = layout.dtype, layout.sharding
        ticks = (
            regular_grid(self.shape, self.sharding.chunks)
            if self.sharding
            else _ticks(node.metadata)
        )
        self.describe(
            ticks, layout.codecs, _fill(node.metadata["fill_value"], self.dtype), layout.order
        )

    def _shard_index(self, shard: Location, sharding: _Sharding) -> np.ndarray | None:
        size = 16 * math.prod(sharding.per_shard) + codecs.CHECKSUM_BYTES * sharding.index_checked
        try:
            data = shard.whole(shard.read(0 if sharding.index_first else -size, size), 0, size)
            data = codecs.strip_checksum("crc32c", data) if sharding.index_checked else data
        except FileNotFoundError:
            return None
        except ReadError:
            raise
        except ValueError as error:
            raise ReadError(
                f"{shard.name} is truncated or corrupt: its shard index {str(error)[3:]}"
            ) from None
        return data.view("<u8").reshape(*sharding.per_shard, 2)

    def locate(self, index: tuple[int, ...], session: Session) -> Stored | None:
        if not self.sharding:
            return Stored(self.file(index), 0, None, self.codecs)
        outer, inner = zip(*map(divmod, index, self.sharding.per_shard), strict=True)
        shard = self.file(outer)
        recent = session.keep(self, dict)
        table = recent.get(outer, False)
        if table is False:
            if len(recent) * math.prod(self.sharding.per_shard) > 2**17 or len(recent) > 4096:
                recent.clear()
            table = recent[outer] = self._shard_index(shard, self.sharding)
        start, size = (_NO_CHUNK, 0) if table is None else table[inner].tolist()
        return None if start == _NO_CHUNK else Stored(shard, start, size, self.codecs)


class _Files(dict[str, Any]):
    """A location as the mapping behind a `MemoryStore`, so that zarr-python reads through us."""

    def __init__(self, location: Location, session: Session) -> None:
        self.location, self.session = location, session

    def __missing__(self, key: str) -> Any:
        from zarr.core.buffer import cpu

        try:
            data = self.location.child(key).read()
        except FileNotFoundError:
            self.session.tally.absent_chunks += not key.startswith(".") and key != "zarr.json"
            raise KeyError(key) from None
        if not len(data):
            raise ReadError(f"{self.location.child(key).name} is empty")
        self[key] = cpu.Buffer.from_array_like(data)
        return self[key]


class ZarrLibraryArray(_InStore):
    seconds_per_byte = 20e-10

    def __init__(self, node: ZarrNode) -> None:
        super().__init__(node)
        stages = [node.metadata.get(key) for key in ("filters", "compressor", "codecs")]
        if "pickle" in json.dumps(stages):
            raise UnsupportedDataError(f"{self.name} holds pickles, which could run code if loaded")
        self.grid, self.version = _ticks(node.metadata), node.metadata["zarr_format"]

    def written(self, box: Box, session: Session) -> bool:
        return any(self.file(index).exists() for index in self.chunks_in(box))

    def read(self, box: Box, session: Session) -> np.ndarray:
        import zarr

        files = _Files(self.location, session)
        store = zarr.storage.MemoryStore(files, read_only=True)
        session.tally.values += math.prod(extent(box))
        try:
            array = zarr.open_array(store, mode="r", zarr_format=self.version)
            return np.asarray(array[box])
        except ReadError:
            raise
        except Exception as error:
            where = ", ".join(f"{part.start}:{part.stop}" for part in box)
            raise ReadError(f"{self.name}: [{where}] cannot be decoded: {error!r}") from None
        finally:
            files.clear()

    def read_bytes(self, size: Sequence[int], threads: int) -> int:
        touched = [max(n, largest_step(ticks)) for n, ticks in zip(size, self.grid, strict=True)]
        return 5 * super().read_bytes(touched, threads)


@dataclass(frozen=True, repr=False, eq=False)
class StoreLocation(Location):
    """A key in an open zarr-python store that has no path of its own."""

    store: Any
    key: str
    portable = False

    @property
    def remote(self) -> bool:  # type: ignore[override]
        return type(self.store).__name__ != "MemoryStore"

    @property
    def name(self) -> str:
        return f"{type(self.store).__name__}/{self.key}".rstrip("/")

    def child(self, key: str) -> "StoreLocation":
        return replace(self, key=f"{self.key}/{key}".lstrip("/"))

    def read(
        self, start: int = 0, size: int | None = None, space: Workspace | None = None
    ) -> Bytes:
        from zarr.abc.store import RangeByteRequest, SuffixByteRequest
        from zarr.core.buffer import default_buffer_prototype
        from zarr.core.sync import sync

        part = RangeByteRequest(start, start + size) if size and start >= 0 else None
        wanted = SuffixByteRequest(-start) if start < 0 else part
        found = sync(self.store.get(self.key, default_buffer_prototype(), wanted))
        if found is None:
            raise self.absent()
        return np.frombuffer(found.to_bytes(), np.uint8)

    def children(self) -> list[str]:
        from zarr.core.sync import collect_aiterator

        return sorted(collect_aiterator(self.store.list_dir(self.key)))

    def stamp(self) -> tuple[Any, ...]:
        data = self.read()
        return len(data), data.tobytes()
