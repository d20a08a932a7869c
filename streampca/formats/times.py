"""Times as instants that can be compared, whatever units and origin each file counts them in."""

import numpy as np

from ..options import Data

ZONE = "local_time_zone"  # the attribute of zoned times, which are held in UTC
_MICROSECONDS = {
    "nanosecond": 1e-3, "microsecond": 1, "millisecond": 1e3, "second": 1e6, "sec": 1e6,
    "minute": 6e7, "min": 6e7, "hour": 3.6e9, "hr": 3.6e9, "day": 8.64e10,
}  # fmt: skip


def instants(values: np.ndarray, attrs: dict[str, str]) -> np.ndarray | None:
    """Dates, or CF's "days since ..." as the time from 1970 in their own calendar; else None."""
    if values.dtype.kind == "M":
        return values
    unit, since, origin = attrs.get("units", "").partition(" since ")
    step = _MICROSECONDS.get(unit.strip().lower().removesuffix("s"))
    if not (since and step and values.dtype.kind in "iuf"):
        return None
    import cftime

    calendar = attrs.get("calendar", "standard").lower()
    try:
        date = cftime.num2date(0, f"days since {origin}", calendar)
        start = int(cftime.date2num(date, "microseconds since 1970-01-01", calendar))
    except ValueError:
        return None
    if step <= 1:
        return (np.rint(values * step).astype(np.int64) + start).astype("M8[us]")
    # Fractions of a day do not hold a time to the microsecond.
    return np.rint(values * (step / 1e3) + start / 1e3).astype("M8[ms]")


def zone_of(dtype: Data) -> dict[str, str]:
    """As attributes, from a type of pandas or Arrow."""
    zone = getattr(getattr(dtype, "pyarrow_dtype", dtype), "tz", None)
    return {ZONE: str(zone)} if zone else {}


def in_own_zone(index: Data, attrs: dict[str, str]) -> Data:
    """A pandas index with the zone that it came with, in which its days and months begin."""
    return index.tz_localize("UTC").tz_convert(attrs[ZONE]) if ZONE in attrs else index


def in_common_unit(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both rounded to the coarser of their units, or to milliseconds if that is coarser still."""
    unit = next((u for u in ("M8[ms]", "M8[us]") if u in (a.dtype, b.dtype)), None)
    if unit is None:
        return a, b
    half = np.timedelta64(500, "us" if unit == "M8[ms]" else "ns")

    def rounded(times: np.ndarray) -> np.ndarray:
        return (times if np.can_cast(times.dtype, unit) else times + half).astype(unit, copy=False)

    return rounded(a), rounded(b)
