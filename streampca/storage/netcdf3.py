"""NetCDF-3, whose variables lie uncompressed in the file."""

import io
import math
import struct

import numpy as np

from ..errors import ReadError
from ..sizes import round_up
from .flat import FlatArray, dense_strides
from .locations import Location
from .nodes import Leaf, Node

_TYPES = ("", "i1", "S1", ">i2", ">i4", ">f4", ">f8", "u1", ">u2", ">u4", ">i8", ">u8")


class _Header:
    """The header of the classic, 64-bit offset and 64-bit data variants.

    SciPy's reader is of no use here: it maps or loads the data, and knows only the first two.
    """

    def __init__(self, head: bytes) -> None:
        self.stream, self.length = io.BytesIO(head), len(head)
        version = self.take(4)[3]
        self.count_format = ">q" if version == 5 else ">i"
        self.offset_format = ">i" if version == 1 else ">q"

    def take(self, size: int) -> bytes:
        if not 0 <= size <= self.length - self.stream.tell():
            raise EOFError
        return self.stream.read(round_up(size, 4))[:size]

    def number(self, form: str = "") -> int:
        form = form or self.count_format
        return int(struct.unpack(form, self.take(struct.calcsize(form)))[0])

    def name(self) -> str:
        return self.take(self.number()).decode(errors="replace")

    def entries(self) -> range:
        self.number(">i")  # the list's tag
        return range(self.number())

    def dtype(self) -> np.dtype:
        return np.dtype(_TYPES[self.number(">i")])

    def attributes(self) -> dict[str, object]:
        found: dict[str, object] = {}
        for _ in self.entries():
            name, dtype = self.name(), self.dtype()
            data = self.take(self.number() * dtype.itemsize)
            found[name] = data.rstrip(b"\0") if dtype.kind == "S" else np.frombuffer(data, dtype)
        return found


def _parse(location: Location, header: _Header) -> Node:
    records = header.number()
    dims = [(header.name(), header.number()) for _ in header.entries()]
    root = Leaf(location.name)
    root.attrs = header.attributes()
    variables, record_bytes = [], []
    for _ in header.entries():
        name, axes = header.name(), [dims[header.number()] for _ in range(header.number())]
        attrs, dtype = header.attributes(), header.dtype()
        header.number()  # the variable's size, which overflows for large ones
        offset = header.number(header.offset_format)
        variables.append((name, axes, attrs, dtype, offset))
        if axes and not axes[0][1]:  # a length of 0 marks the record dimension
            record_bytes.append(math.prod(size for _, size in axes[1:]) * dtype.itemsize)
    # Records interleave, each padded to 4 bytes unless there is only one such variable.
    record = sum(round_up(size, 4 if len(record_bytes) > 1 else 1) for size in record_bytes)
    if records < 0:
        raise ReadError(f"{location.name} is still being written: it has no record count")
    for name, axes, attrs, dtype, offset in variables:
        shape = [size or records for _, size in axes]
        strides = list(dense_strides(shape, dtype.itemsize))
        if axes and not axes[0][1]:
            strides[0] = record
        array = FlatArray(f"{location.name}:{name}", location, offset, shape, dtype, strides)
        root.members[name] = leaf = Leaf(location.name, name, array)
        leaf.attrs, leaf.dims = attrs, tuple(dim for dim, _ in axes)
    return root


def open_netcdf3(location: Location) -> Node:
    for size in (2**16, 2**20, 2**26):
        try:
            return _parse(location, _Header(location.read(0, size).tobytes()))
        except EOFError:
            continue
        except IndexError, TypeError:
            break
    raise ReadError(f"{location.name} has a truncated or damaged NetCDF-3 header")
