"""DataFrames in a pandas HDFStore, whose columns are split into blocks by dtype."""

import math
import pickletools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import DataError, UnsupportedDataError, listing
from ..storage.arrays import Columns, StoredArray
from ..storage.nodes import Node, as_text
from .labels import Coordinate
from .lookup import lookup, only
from .variable import Variable

_Group = tuple[StoredArray, str | None, list[Any]]  # an array, its field, and its columns' labels
_TIME_UNITS = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}


def _literal(pickled: object) -> Any:
    """The lists, tuples, text and numbers in a pickle, or None if it holds anything else.

    The opcodes are only listed, never run, so a file cannot execute code.
    """
    if isinstance(pickled, str):
        pickled = pickled.encode(errors="surrogateescape")
    if not isinstance(pickled, bytes):
        return None
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[object, object] = {}
    try:
        for opcode, argument, _ in pickletools.genops(bytes(pickled)):
            if opcode.name == "MARK":
                marks.append(len(stack))
            elif opcode.name in ("LIST", "TUPLE"):
                items, stack = stack[marks[-1] :], stack[: marks.pop()]
                stack.append(items if opcode.name == "LIST" else tuple(items))
            elif opcode.name == "APPEND":
                stack[-2].append(stack.pop())
            elif opcode.name == "PUT":
                memo[argument] = stack[-1]
            elif opcode.name in ("GET", "UNICODE", "STRING", "INT", "LONG", "FLOAT", "NONE"):
                stack.append(memo[argument] if opcode.name == "GET" else argument)
            else:
                return stack[0] if opcode.name == "STOP" else None
    except ValueError, LookupError, AttributeError:
        pass
    return None


def _refuse(frame: Node, labels: Sequence[object], kind: str) -> UnsupportedDataError:
    return UnsupportedDataError(
        f"{frame.name}: the columns {listing(labels)} hold {kind}, not real numbers. Feed the "
        "others in as batches: streampca.fit(frame.select_dtypes('number') for frame in "
        "pandas.read_hdf(path, chunksize=100_000)), or without chunksize for the fixed format"
    )


def _table_groups(frame: Node) -> tuple[list[_Group], list[object] | None]:
    table = lookup(frame, "table")
    array = table.array()
    groups: list[_Group] = []
    levels = _literal(frame.attr("levels")) or []  # a MultiIndex is stored among the columns
    for field in table.dtype.names or ():
        if field == "index" or field in levels:
            continue
        labels = _literal(table.attr(f"{field}_kind"))
        if not isinstance(labels, list):
            labels = [(field, at) for at in range(math.prod(table.dtype[field].shape))]
        kind = table.text(f"{field}_dtype")
        if table.text(f"{field}_meta") == "category":
            kind = "categories"
        if not kind.startswith(("float", "int", "uint", "bool")):
            raise _refuse(frame, labels, kind)
        groups.append((array, field, labels))
    axes = _literal(frame.attr("non_index_axes"))
    return groups, [label for label in axes[0][1] if label not in levels] if axes else None


def _fixed_labels(frame: Node, key: str) -> list[object] | None:
    def plain(node: Node) -> list[Any]:
        values = node.array().read_all()
        return list((as_text(values) if values.dtype.kind == "S" else values).tolist())

    if node := frame.child(key):
        return None if node.dtype == object else plain(node)
    depth = int(frame.attr(f"{key}_nlevels") or 0)
    levels = [
        (plain(lookup(frame, f"{key}_level{i}")), plain(lookup(frame, f"{key}_label{i}")))
        for i in range(depth)
    ]
    return list(zip(*([names[code] for code in codes] for names, codes in levels), strict=True))


def _fixed_groups(frame: Node) -> tuple[list[_Group], list[object] | None]:
    groups: list[_Group] = []
    for block in range(int(frame.attr("nblocks") or 0)):
        node = lookup(frame, f"block{block}_values")
        labels = _fixed_labels(frame, f"block{block}_items")
        if node.attr("shape") is not None:  # how pandas marks the placeholder for no values
            raise DataError(f"{frame.name} is an empty DataFrame")
        if not node.is_numeric or node.text("value_type"):
            raise _refuse(frame, labels or [], node.text("value_type") or "text or objects")
        array = node.array()
        groups.append((array, None, labels or [(block, at) for at in range(array.shape[-1])]))
    return groups, _fixed_labels(frame, "axis0")


def _row_labels(frame: Node) -> list[Coordinate]:
    """The index, unless it has several levels or holds objects."""
    if table := frame.child("table"):
        node, member, kind = table, "index", table.text("index_kind")
    elif axis := frame.child("axis1"):
        node, member, kind = axis, None, axis.text("kind")
    else:
        return []
    attrs = {}
    if dates := re.fullmatch(r"datetime64(?:\[(\w+).*\])?", kind):
        attrs["units"] = f"{_TIME_UNITS[dates[1] or 'ns']} since 1970-01-01"
    elif kind not in ("integer", "string", "float") or _literal(frame.attr("levels")):
        return []
    return [Coordinate("index", ("index",), node.array(), attrs, member)]


def _in_order(frame: Node, groups: list[_Group], columns: list[object] | None) -> StoredArray:
    """The blocks joined, with each column where the DataFrame had it."""
    stored = [label for _, _, labels in groups for label in labels]
    places = {label: place for place, label in enumerate(columns or ())}
    if len(places) == len(stored) and places.keys() == set(stored):
        groups = [(array, field, [places[c] for c in labels]) for array, field, labels in groups]
    elif len(groups) == 1:
        groups = [(*groups[0][:2], list(range(len(stored))))]
    else:
        raise UnsupportedDataError(
            f"{frame.name}: the labels that order the columns repeat, or are pickled objects, "
            "which are never loaded. Use streampca.fit(pandas.read_hdf(path)) if you trust the file"
        )
    array, field, first = groups[0]
    return array if not field and first == list(range(len(stored))) else Columns(frame.name, groups)


def hdf_store(root: Node, dataset: str | None) -> Variable | None:
    if dataset is not None:
        nodes = list(filter(None, [root.get(dataset), root.get(dataset.removesuffix("/table"))]))
    elif root.text("PYTABLES_FORMAT_VERSION") or root.text("pandas_type"):
        nodes = list(root.walk(4))
    else:
        return None
    found = {n.path: n for n in nodes if n.text("pandas_type") in ("frame", "frame_table")}
    if not found:
        return None
    frame = only(root, list(found.values()), listing(map(_summary, found.values()), 30))
    groups, columns = (_table_groups if frame.child("table") else _fixed_groups)(frame)
    if not groups:
        raise DataError(f"{frame.name} is a DataFrame with no columns")
    values, coords = _in_order(frame, groups, columns), _row_labels(frame)
    if columns and all(isinstance(label, str) for label in columns):
        coords.append(Coordinate("column", ("column",), np.array(columns, object)))
    return Variable(values, ("index", "column"), (0,), coords)


def _summary(frame: Node) -> str:
    rows = frame.child("table") or frame.child("axis1") or frame.child("axis1_label0")
    return repr(frame.path) + (f" ({rows.shape[0]} rows)" if rows and rows.shape else "")
