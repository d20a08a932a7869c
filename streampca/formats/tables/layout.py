"""Checks of what DuckDB took for a CSV's separator, title and header."""

import re
from collections.abc import Sequence
from statistics import mode

import pyarrow as pa

from ...errors import DataError, listing
from ...storage.tables.text import Layout, TextFile
from .spelling import look_numeric


def is_unnamed(name: str) -> bool:
    return bool(re.fullmatch(r"column\d+|Unnamed: 0", name))


def _fields(line: str, layout: Layout) -> list[str]:
    """Those that are not empty."""
    fields = (each.strip('" ') for each in re.findall(f'"[^"]*"|[^{layout.delim}]+', line))
    return list(filter(None, fields))


def layout_of(file: TextFile) -> Layout:
    """DuckDB's, but for two ordinary kinds of file that none of its options gets right."""
    layout = file.sniff()
    # It prefers more columns, which 1,5;2,5 has when it is parted at the commas.
    lines = list(filter(None, file.head[layout.skip :]))
    for delim in ";\t" if layout.delim == "," else "":
        decimal = re.compile(rf"\d,\d+{delim}|{delim}[-+]?\d+,\d")
        if all(delim in line for line in lines) and any(map(decimal.search, lines)):
            layout = file.sniff(delim=delim)
    # A spreadsheet pads its title with separators, and it then takes that for the header.
    if 2 * sum(map(is_unnamed, list(layout.columns)[1:])) >= len(layout.columns):
        filled = [len(_fields(line, layout)) for line in file.head[layout.skip :]]
        full = next((at for at, count in enumerate(filled) if 2 * count > max(filled)), 0)
        layout = file.sniff(delim=layout.delim, skip=layout.skip + full) if full else layout
    return layout


def check_top(file: TextFile, layout: Layout, numeric: Sequence[str], has_index: bool) -> None:
    """No sample may pass for a title or the header. `numeric` names the columns of numbers."""
    name, width = file.name, len(layout.columns)
    even = "give every row the same number of fields, and quote any that holds the separator"
    # It makes one column of a file in which a line is too short or too long.
    if width == 1 and not numeric:
        widths = {at + 1: len(re.split("[,;\t|]", x)) for at, x in enumerate(file.head) if x}
        usual = mode(widths.values())
        odd = [str(line) for line, count in widths.items() if count != usual]
        raise DataError(
            f"{name} reads as one column of text"
            + (f", and its lines differ from the rest at {listing(odd)}" if odd else "")
            + f". Delete lines of notes or spaces, {even}. Part fields by commas, semicolons or "
            "tabs; or for spaces, pass pandas.read_csv(path, sep=r'\\s+')"
        )
    # It skips all the rows above one that has a field too many.
    skipped = (look_numeric(pa.array(_fields(x, layout), "str")) for x in file.head[: layout.skip])
    if any(each.true_count > max(1, len(numeric) / 2) for each in skipped):
        raise DataError(
            f"line {layout.skip + 1} of {name} has {width} fields, unlike the rows "
            f"of numbers above it; {even}, or delete what is no part of the table"
        )
    # It numbers the names that repeat.
    names = [re.sub(r"(_\d+)+$", "", each) for each in numeric if not is_unnamed(each)]
    if numeric and not has_index and not look_numeric(pa.array(names, "str")).false_count:
        if len(names) > 1 and names == [str(at) for at in range(len(names))]:  # as from pandas
            return
        raise DataError(
            f"line {layout.skip + 1} of {name} should name the columns, but holds numbers: "
            f"{listing(names, 3)}. If it is a sample, add a line of names above it, or pass "
            "pandas.read_csv(path, header=None). If these are names, put a letter before one"
            + (f". If the names are in an earlier line, {even}" if layout.skip else "")
        )
