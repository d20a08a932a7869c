"""Sizes in bytes, to and from text."""

import re

from .errors import OptionError

MB = 10**6
_PREFIXES = "kMGTPE"


def parse_size(size: float | str) -> int:
    """Bytes in a number or in text such as "512MB" or "1.5 GiB"."""
    match = re.fullmatch(
        r"\s*(\d+\.?\d*(?:e\+?\d+)?)\s*(?:([kmgtpe])(i?))?b?\s*", str(size).lower()
    )
    if not match or not 0 < float(match[1]) < 1e30:
        raise OptionError(f'memory={size!r} is not a size; give bytes or text such as "512MB"')
    power = _PREFIXES.lower().index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def format_size(size: float) -> str:
    """Three significant digits and a decimal unit."""
    for prefix in ("", *_PREFIXES):
        if size < 999.5 or prefix == _PREFIXES[-1]:
            break
        size /= 1000
    return f"{size:.3g} {prefix}B"


def ceil_div(total: int, step: int) -> int:
    return -(-total // step)


def round_up(total: int, step: int) -> int:
    return ceil_div(total, step) * step
