"""What the columns of a CSV that came back as text spell: numbers, truth values, dates or names."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc

from ...errors import DataError

Converter = Callable[[pa.Array], pa.Array]

TOTALS = ("total", "total:", "totals", "grand total", "sum")
_SPACES = " '’\u00a0\u202f\u2009"  # which may part thousands


def _number(mark: str, thousands: str) -> str:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{thousands}{_SPACES}]\d{{3}})+"
    whole += rf"|[1-9]\d?(?:[{thousands}]\d\d)+[{thousands}]\d{{3}}"  # as in India
    return rf"[-+−]?(?:(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?|inf|infinity)"


_NUMBERS = {".": _number(".", ","), ",": _number(",", ".")}  # by their decimal mark
_EITHER = "|".join(_NUMBERS.values())
# A number with a currency, a percent sign, a bound or a spreadsheet's quoting.
_DRESSED = rf"""[-+−(<>='"\p{{Sc}}\pZ]*(?:{_EITHER})[-%)"\p{{Sc}}\pZ]*"""
_GAPS = pa.array(["", "na", "n/a", "#n/a", "null", "none", "<na>", "nan"])


def _matches(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, f"^(?:{pattern})$")


def _cells(texts: pa.Array) -> pa.Array:
    """Trimmed and in lower case, with a null for each gap."""
    texts = pc.utf8_lower(pc.utf8_trim_whitespace(texts))
    return pc.if_else(pc.is_in(texts, _GAPS), None, texts)


def look_numeric(texts: pa.Array) -> pa.Array:
    return _matches(_cells(texts), _EITHER)


def to_numbers(mark: str, texts: pa.Array) -> pa.Array:
    thousands = "," if mark == "." else "."
    texts = pc.replace_substring_regex(_cells(texts), f"[+{thousands}{_SPACES}]", "")
    return pc.replace_substring(pc.replace_substring(texts, ",", "."), "−", "-").cast(pa.float64())


def _to_flags(texts: pa.Array) -> pa.Array:
    return pc.equal(_cells(texts), "true")


def _to_exact(kind: pa.DataType, texts: pa.Array) -> pa.Array:
    return pc.if_else(pc.is_valid(_cells(texts)), texts, None).cast(kind)


def _holds(kind: pa.DataType, texts: pa.Array) -> bool:
    """Integers must be spelled as they would be written, so that 007 stays as it is."""
    try:
        values = texts.cast(kind)
    except pa.ArrowInvalid:
        return False
    if getattr(kind, "tz", None):  # in UTC, another zone's times would have other days and months
        return not pc.match_substring_regex(texts, r"(Z|[-+]00:?0*)$").false_count
    return kind != pa.int64() or values.cast(texts.type).equals(texts)


@dataclass
class Survey:
    """All the cells of one column that are no gaps."""

    name: str
    cells: int = 0
    numeric: int = 0
    flags: int = 0
    totals: int = 0
    last: str = ""
    strays: dict[str, str] = field(default_factory=dict)  # the first that each mark cannot read
    marked: dict[str, str] = field(default_factory=dict)  # the first that holds each mark
    # Only ISO dates are read as dates, since 01/02/2024 is ambiguous.
    exact: tuple[pa.DataType, ...] = (
        pa.int64(), pa.date32(), pa.timestamp("us"), pa.timestamp("us", "UTC"),
    )  # fmt: skip

    def add(self, texts: pa.Array) -> None:
        cells = _cells(texts)
        texts, cells = texts.filter(cells.is_valid()), cells.drop_null()
        self.cells += len(cells)
        self.last = texts[-1].as_py() if len(texts) else self.last
        self.exact = tuple(kind for kind in self.exact if _holds(kind, texts))
        for mark, pattern in _NUMBERS.items():
            if (
                mark not in self.strays
                and (at := _matches(cells, pattern).index(False).as_py()) >= 0
            ):
                self.strays[mark] = texts[at].as_py()
            if mark not in self.marked:
                found = texts.filter(pc.match_substring(cells, mark))
                self.marked |= {mark: found[0].as_py()} if len(found) else {}
        if self.marks:
            self.numeric += len(cells)
            return
        self.numeric += _matches(cells, _DRESSED).true_count
        self.flags += pc.is_in(cells, pa.array(["true", "false"])).true_count
        self.totals += pc.is_in(cells, pa.array(TOTALS)).true_count

    @property
    def is_numeric(self) -> bool:
        return 2 * self.numeric >= self.cells

    @property
    def marks(self) -> list[str]:
        """The decimal marks with which every cell is a number."""
        return [mark for mark in _NUMBERS if mark not in self.strays]

    def mark(self, of_file: Collection[str], file: str) -> str:
        if not self.marks:
            strays = pa.array(list(self.strays.values()))
            plain = strays.filter(pc.invert(look_numeric(strays))).to_pylist()
            stray = plain[0] if plain else " and ".join(self.strays.values())
            raise DataError(
                f"the column {self.name!r} of {file} holds numbers, but also {stray!r}. Write it "
                "as a plain number, or as NA if it is missing; or if the column is no feature, "
                f"pass ids={self.name!r}"
            )
        if len(self.marks) == 1 or not self.marked:
            return self.marks[0]
        if len(of_file) == 1 or not (of_file or "," in self.marked):
            return next(iter(of_file), ".")
        raise DataError(
            f"the column {self.name!r} of {file} holds {next(iter(self.marked.values()))!r}, whose "
            "mark may part decimals or thousands. Save the file with decimal points and no "
            f"thousands separators; or if the column is no feature, pass ids={self.name!r}"
        )


def converters(
    surveys: Iterable[Survey], ids: Collection[str], sides: Collection[str], file: str
) -> dict[str, Converter]:
    """A doubtful mark goes by the other columns."""
    surveys = list(surveys)
    of_file = {s.marks[0] for s in surveys if len(s.marks) == 1 and s.name not in ids}
    found: dict[str, Converter] = {}
    for each in surveys:
        name, is_named = each.name, each.name in ids or each.name in sides
        if each.cells and each.flags == each.cells:
            found[name] = _to_flags
        elif each.cells and each.exact and (is_named or not each.is_numeric):
            found[name] = partial(_to_exact, each.exact[0])
        elif name in ids:
            if each.marks == ["."]:  # such as a latitude
                found[name] = partial(to_numbers, ".")
        elif each.is_numeric and (each.marks or not is_named):
            found[name] = partial(to_numbers, each.mark(of_file, file))
        else:
            found[name] = partial(_to_exact, pa.string())
    return found
