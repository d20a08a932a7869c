"""DataFrames in a pandas HDFStore, whose columns are split into blocks by dtype."""

import pickletools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import ReadError, UnsupportedDataError, listing
from ..arrays import Array, Columns
from ..labels import Coordinate
from ..nodes import Node, as_text
from .tables import Table, index, lookup, only

_Group = tuple[Array, str | None, list[Any]]  # an array, its field, and the labels of its columns


def _literal(pickled: Any) -> Any:
    """The lists, tuples, text and numbers in a pickle, or None if it holds anything else.

    The opcodes are only listed, never run, so a file cannot execute code.
    """
    if not isinstance(pickled, bytes):
        return None
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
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
    except (ValueError, LookupError, AttributeError):
        pass
    return None


def _refuse(frame: Node, labels: Sequence[Any], kind: str) -> UnsupportedDataError:
    return UnsupportedDataError(
        f"{frame.name}: the columns {listing(labels)} hold {kind}, not real numbers. Feed the others in "
        "as batches: streampca.fit(frame.select_dtypes('number') for frame in "
        "pandas.read_hdf(path, chunksize=100_000))"
    )


def _table_groups(frame: Node) -> tuple[list[_Group], list[Any] | None]:
    table = lookup(frame, "table")
    array, groups = table.array(), []
    levels = _literal(frame.attr("levels")) or []  # a MultiIndex is stored among the columns
    for field in table.dtype.names or ():
        if field == "index" or field in levels:
            continue
        dtype = table.dtype[field]
        labels = _literal(table.attr(f"{field}_kind"))
        labels = (
            labels
            if isinstance(labels, list)
            else [(field, i) for i in range(dtype.itemsize // dtype.base.itemsize)]
        )
        kind = (
            "categories"
            if table.text(f"{field}_meta") == "category"
            else table.text(f"{field}_dtype")
        )
        if not kind.startswith(("float", "int", "uint", "bool")):
            raise _refuse(frame, labels, kind)
        groups.append((array, field, labels))
    axes = _literal(frame.attr("non_index_axes"))
    return groups, axes and [label for label in axes[0][1] if label not in levels]  # type: ignore[return-value]


def _fixed_labels(frame: Node, key: str) -> list[Any] | None:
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


def _fixed_groups(frame: Node) -> tuple[list[_Group], list[Any] | None]:
    groups: list[_Group] = []
    for block in range(int(frame.attr("nblocks") or 0)):
        node, labels = (
            lookup(frame, f"block{block}_values"),
            _fixed_labels(frame, f"block{block}_items"),
        )
        if not node.is_numeric or node.text("value_type"):
            raise _refuse(frame, labels or [], node.text("value_type") or "text or objects")
        groups.append(
            (node.array(), None, labels or [(block, i) for i in range((node.shape or (0,))[-1])])
        )
    return groups, _fixed_labels(frame, "axis0")


def hdf_store(root: Node, dataset: str | None) -> Table | None:
    if dataset is None and not (root.text("PYTABLES_FORMAT_VERSION") or root.text("pandas_type")):
        return None
    nodes = (
        root.walk(4)
        if dataset is None
        else filter(None, [root.get(dataset.removesuffix("/table"))])
    )
    found = [node for node in nodes if node.text("pandas_type") in ("frame", "frame_table")]
    if not found:
        return None
    frame = only(root, found, listing(repr(node.path) for node in found))
    groups, columns = (_table_groups if frame.child("table") else _fixed_groups)(frame)
    stored = [label for _, _, labels in groups for label in labels]
    if not stored:
        raise ReadError(f"{frame.name} is a DataFrame with no columns")
    if columns and len(set(columns)) == len(stored) and set(columns) == set(stored):
        places = {label: place for place, label in enumerate(columns)}
        placed = [
            (array, field, [places[label] for label in labels]) for array, field, labels in groups
        ]
    elif len(groups) == 1:
        placed, columns = [(*groups[0][:2], list(range(len(stored))))], stored
    else:
        raise UnsupportedDataError(
            f"{frame.name}: the order of the columns is stored as pickled objects, which are never loaded. "
            "Use streampca.fit(pandas.read_hdf(path)) if you trust the file"
        )
    whole = len(placed) == 1 and not placed[0][1] and placed[0][2] == list(range(len(stored)))
    values = placed[0][0] if whole else Columns(frame.name, placed)
    named = all(isinstance(label, str) for label in columns)
    coords = [Coordinate("column", ("column",), np.array(columns, object))] * named
    rows = frame.child("axis1")
    if rows and rows.text("kind") in ("integer", "string", "float"):
        coords += index("index", values.shape[0], rows)
    return Table(values, ("index", "column"), (0,), coords)
