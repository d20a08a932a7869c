"""What a Zarr array's metadata says about how its chunks are stored."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...errors import ReadError, UnsupportedDataError, listing
from .. import codecs
from ..arrays import Boundaries, Fill, largest_step, regular_grid
from ..locations import Location

Metadata = dict[str, Any]
_BYTE_CODECS = ("zlib", "gzip", "zstd", "blosc", "lz4", "crc32c")
_V3_FIELDS = {
    "zarr_format", "node_type", "attributes", "consolidated_metadata", "shape", "data_type",
    "chunk_grid", "chunk_key_encoding", "fill_value", "codecs", "storage_transformers",
    "dimension_names",
}  # fmt: skip


class Layout(NamedTuple):
    """How one chunk is encoded. `order` lists its axes as stored, slowest first."""

    dtype: np.dtype
    order: tuple[int, ...]
    codecs: tuple[str, ...]


class Sharding(NamedTuple):
    chunks: tuple[int, ...]
    per_shard: tuple[int, ...]
    index_first: bool
    index_checked: bool

    @property
    def index_bytes(self) -> int:
        return 16 * math.prod(self.per_shard) + codecs.CHECKSUM_BYTES * self.index_checked

    def read_index(self, shard: Location) -> np.ndarray | None:
        """The start and size of each chunk in a shard; None if there is no such shard."""
        size = self.index_bytes
        try:
            data = shard.read_exactly(0 if self.index_first else -size, size)
        except FileNotFoundError:
            return None
        try:
            data = codecs.strip_checksum("crc32c", data) if self.index_checked else data
        except ValueError as why:
            raise ReadError(f"{shard.name} has a truncated or corrupt shard index: {why}") from None
        return data.view("<u8").reshape(*self.per_shard, 2)


def _named(entry: str | Metadata) -> tuple[str, Metadata]:
    """A v3 extension point, which may be a bare name."""
    if isinstance(entry, str):
        return entry, {}
    return entry["name"], entry.get("configuration", {})


def check_understood(name: str, metadata: Metadata) -> None:
    """In Zarr v3 an unknown field may change what the values mean, unless it says otherwise."""
    unknown = [
        repr(key)
        for key, value in metadata.items()
        if key not in _V3_FIELDS
        and not (isinstance(value, dict) and value.get("must_understand") is False)
    ]
    if unknown and metadata.get("zarr_format") == 3:
        raise UnsupportedDataError(
            f"{name} has the Zarr extension {listing(unknown)}, which a reader must understand and "
            "streampca does not. Read it with the program that wrote it, and pass that array"
        )


def dtype_of(metadata: Metadata) -> np.dtype:
    """The array's dtype, or `object` for one that NumPy does not know."""
    described = metadata.get("dtype", metadata.get("data_type"))
    try:
        return np.lib.format.descr_to_dtype(described) if described else np.dtype(object)
    except TypeError, ValueError:
        return np.dtype(object)


def fill_value(metadata: Metadata, dtype: np.dtype) -> Fill:
    value = metadata["fill_value"]
    if isinstance(value, str) and value.startswith("0x"):
        return np.frombuffer(bytes.fromhex(value[2:]), dtype.newbyteorder(">"))[0]
    return dtype.type(float(value) if isinstance(value, str) else value or 0)


def key_format(metadata: Metadata) -> tuple[tuple[str, ...], str]:
    """What a chunk's key begins with, and what separates its parts."""
    kind, options = _named(metadata.get("chunk_key_encoding", "v2"))
    if kind == "default":
        return ("c",), options.get("separator", "/")
    if kind == "v2":
        return (), options.get("separator") or metadata.get("dimension_separator") or "."
    raise ValueError(f"unknown chunk key encoding {kind!r}")


def _axis_boundaries(size: int, lengths: int | list[int | tuple[int, int]]) -> Boundaries:
    """From one chunk length, or from a list of lengths and (length, repeats) pairs."""
    if isinstance(lengths, int):
        if lengths < min(size, 1):
            raise ValueError(f"a chunk length of {lengths}")
        return regular_grid([size], [max(1, lengths)])[0]
    runs = ([run] if isinstance(run, int) else itertools.repeat(*run) for run in lengths)
    boundaries = [0]
    for length in itertools.takewhile(lambda _: boundaries[-1] < size, itertools.chain(*runs)):
        if length < 1:
            raise ValueError(f"a chunk length of {length}")
        boundaries.append(boundaries[-1] + length)
    if boundaries[-1] < size:
        raise ValueError(f"chunks that cover {boundaries[-1]} of an axis of {size}")
    return tuple(boundaries)


def file_grid(metadata: Metadata) -> tuple[Boundaries, ...]:
    """The boundaries of what is stored in one file: chunks, or else shards."""
    if "chunks" in metadata:
        lengths = metadata["chunks"]
    else:
        kind, grid = _named(metadata["chunk_grid"])
        lengths = grid["chunk_shape" if kind == "regular" else "chunk_shapes"]
    return tuple(_axis_boundaries(*axis) for axis in zip(metadata["shape"], lengths, strict=True))


def _byte_codec(name: str, options: Metadata, dtype: np.dtype) -> str:
    name = name.removeprefix("numcodecs.")
    if name == "shuffle" and options.get("elementsize", 4) == dtype.itemsize:
        return name
    return name if name in _BYTE_CODECS and options.get("location") in (None, "end") else "other"


def _v2_layout(metadata: Metadata, dtype: np.dtype) -> Layout:
    stages = filter(None, [*(metadata.get("filters") or ()), metadata.get("compressor")])
    order = tuple(range(len(metadata["shape"])))[:: -1 if metadata["order"] == "F" else 1]
    return Layout(dtype, order, tuple(_byte_codec(stage["id"], stage, dtype) for stage in stages))


def _v3_layout(stages: Sequence[str | Metadata], dtype: np.dtype, axes: int) -> Layout | None:
    (name, options), *rest = map(_named, stages)
    order = tuple(range(axes))
    if name == "transpose" and sorted(options["order"]) == list(order):
        order = tuple(options["order"])
        (name, options), *rest = rest
    if name != "bytes":
        return None
    stored = dtype.newbyteorder(">" if options.get("endian") == "big" else "<")
    return Layout(stored, order, tuple(_byte_codec(*stage, dtype) for stage in rest))


def sharding_of(metadata: Metadata) -> Sharding | None:
    """How chunks lie in shards, if there are shards and their indexes can be read directly."""
    stages = [_named(stage) for stage in metadata.get("codecs", ())]
    if [name for name, _ in stages] != ["sharding_indexed"]:
        return None
    options, shards = stages[0][1], file_grid(metadata)
    index = _v3_layout(options["index_codecs"], np.dtype("u8"), 1)
    if not index or index.dtype != "<u8" or index.codecs not in ((), ("crc32c",)):
        return None
    if not all(isinstance(boundaries, range) for boundaries in shards):
        return None
    chunks = tuple(options["chunk_shape"])
    lengths = list(zip(map(largest_step, shards), chunks, strict=True))
    if any(chunk < 1 or shard % chunk for shard, chunk in lengths):
        raise ValueError(f"chunks of {chunks}, which do not divide the shards")
    per_shard = tuple(shard // chunk for shard, chunk in lengths)
    return Sharding(chunks, per_shard, options.get("index_location") == "start", bool(index.codecs))


def layout_of(metadata: Metadata, dtype: np.dtype) -> Layout | None:
    """How each chunk is encoded, if that is fully understood."""
    layout: Layout | None = None
    if metadata["zarr_format"] == 2:
        layout = _v2_layout(metadata, dtype)
    elif not metadata.get("storage_transformers"):
        holder = _named(metadata["codecs"][0])[1] if sharding_of(metadata) else metadata
        layout = _v3_layout(holder["codecs"], dtype, len(metadata["shape"]))
    return layout if layout and codecs.can_decode(layout.codecs) else None
