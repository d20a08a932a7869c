"""From stored values to what they mean: every gap becomes NaN here, and packing is undone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from ..errors import listing
from ..kernels import blocks
from ..kernels.blocks import Matrix
from ..storage.memory import with_room_for_gaps
from ..storage.nodes import as_text

Attributes = Callable[[str], Any]

# What NetCDF leaves where nothing was written. Bytes have none, since all their values are in use.
DEFAULT_FILLS = {
    "f4": 9.969209968386869e36, "f8": 9.969209968386869e36,
    "i2": -(2**15) + 1, "i4": -(2**31) + 1, "i8": -(2**63) + 2,
    "u2": 2**16 - 1, "u4": 2**32 - 1, "u8": 2**64 - 2,
}  # fmt: skip


def _numbers(value: ArrayLike | None) -> list[float]:
    values = np.ravel([] if value is None else value)
    return values.tolist() if values.dtype.kind in "iuf" else []


def _as_stored(numbers: Sequence[float], dtype: np.dtype, either_sign: bool) -> np.ndarray:
    """Those of some numbers that the dtype can hold. With `either_sign` only their bits count."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return np.array([number for number in numbers if number == number], dtype)
    size, limits = 256**dtype.itemsize, np.iinfo(dtype)
    low, high = (-size // 2, size - 1) if either_sign else (limits.min, limits.max)
    bits = [int(n) % size for n in numbers if low <= n <= high and n == int(n)]
    return np.array(bits, np.uint64).astype(dtype)


@dataclass(frozen=True, eq=False)
class Encoding:
    """Values are read as `stored`, masked, and then scaled.

    They are missing if they lie within `tolerance` of one of the `marks`, below `low` or above
    `high`. `given` says that the marks are the user's and not the file's.
    """

    stored: np.dtype
    marks: Sequence[float] | np.ndarray = ()
    low: float | None = None
    high: float | None = None
    scale: float = 1.0
    offset: float = 0.0
    tolerance: float = 0.0
    given: bool = False

    @classmethod
    def of(cls, attr: Attributes, dtype: np.dtype, default_fill: bool) -> Encoding | None:
        """What the CF attributes declare, as netCDF4-python reads them."""
        if dtype.kind not in "iuf":
            return None
        unsigned = "".join(as_text(np.ravel(attr("_Unsigned")))).lower()
        kind = "f" if dtype.kind == "f" else {"true": "u", "false": "i"}.get(unsigned, dtype.kind)
        stored = np.dtype(f"{dtype.str[0]}{kind}{dtype.itemsize}")
        fills = _numbers(attr("_FillValue"))
        if default_fill and not fills and stored == dtype:
            fills = _numbers(DEFAULT_FILLS.get(dtype.str[1:]))
        marks = _as_stored(fills + _numbers(attr("missing_value")), stored, either_sign=True)
        both = _as_stored(_numbers(attr("valid_range")), stored, stored != dtype)
        ends = (_numbers(attr(name))[:1] for name in ("valid_min", "valid_max"))
        alone = (next(iter(_as_stored(end, stored, stored != dtype)), None) for end in ends)
        low, high = both if len(both) == 2 else alone
        scale = float([*_numbers(attr("scale_factor")), 1][0])
        offset = float([*_numbers(attr("add_offset")), 0][0])
        found = cls(stored, np.unique(marks), low, high, scale, offset)
        return found if found.masks or found.scales or stored != dtype else None

    @classmethod
    def with_marks(
        cls, declared: Encoding | None, dtype: np.dtype, marks: Sequence[float]
    ) -> Encoding:
        """`missing_values`, in place of all that the file declares to be missing."""
        base = declared or cls(dtype)
        held = _as_stored(marks, np.dtype("u1") if dtype.kind == "b" else base.stored, False)
        return replace(base, marks=held, low=None, high=None, tolerance=0.0, given=True)

    def after_scaling(self, dtype: np.dtype) -> Encoding:
        """The same gaps, in values that another library has already scaled and rounded."""
        marks = [float(mark) * self.scale + self.offset for mark in self.marks]
        step = abs(self.scale) / 2 if self.scales and self.stored.kind != "f" else 0.0
        ends = [end if end is None else end * self.scale + self.offset for end in self._ends()]
        low, high = ends[:: -1 if self.scale < 0 else 1]
        low, high = low if low is None else low - step, high if high is None else high + step
        return Encoding(dtype, marks, low, high, tolerance=step)

    def _ends(self) -> Iterator[float | None]:
        return (None if end is None else float(end) for end in (self.low, self.high))

    @property
    def scales(self) -> bool:
        return self.scale != 1 or self.offset != 0

    @property
    def masks(self) -> bool:
        return bool(len(self.marks)) or self.low is not None or self.high is not None

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(float) if self.scales else with_room_for_gaps(self.stored)

    @property
    def declaration(self) -> str:
        """What the file calls missing, for a message; empty if that is nothing unusual."""
        marks = [mark for mark in self.marks if abs(float(mark)) < 9e36]
        rules = [f"{listing(marks)} (by a fill_value or missing_value)"] if marks else []
        for side, end in zip(("below", "above"), self._ends(), strict=True):
            rules += [] if end is None else [f"values {side} {end:g} (by a valid range)"]
        return "" if self.given else " and ".join(rules)

    def _gaps(self, values: np.ndarray) -> Iterator[np.ndarray]:
        for mark in self.marks:
            yield np.abs(values - mark) < self.tolerance if self.tolerance else values == mark
        if self.low is not None:
            yield values < self.low
        if self.high is not None:
            yield values > self.high

    def _decode(self, values: np.ndarray) -> np.ndarray:
        if {values.dtype.kind, self.stored.kind} == {"i", "u"}:
            values = values.view(self.stored)
        gaps = [hits for hits in self._gaps(values) if hits.any()]
        if not gaps and not self.scales:
            return values
        values = values.astype(self.dtype.newbyteorder("="))
        if self.scales:
            values *= self.scale
            values += self.offset
        for hits in gaps:
            np.copyto(values, np.nan, where=hits)
        return values

    def decode(self, data: Matrix) -> Matrix:
        return blocks.map_values(data, self._decode)
