"""MATLAB v7.3. HDF5 shows dense arrays with their axes reversed, and sparse ones as CSC groups."""

from collections.abc import Iterator

import numpy as np

from ..errors import UnsupportedDataError, listing
from ..storage.arrays import Reversed
from ..storage.memory import MemoryArray
from ..storage.nodes import Node
from ..storage.sparse import SparsePart
from .lookup import arrays, is_true, lookup, only
from .variable import Variable

_NUMERIC = ("double", "single", "logical", "int", "uint")


def _shape(node: Node) -> tuple[int, ...]:
    if node.shape is not None:
        return node.shape[::-1]
    return int(np.ravel(node.attr("MATLAB_sparse"))[0]), lookup(node, "jc").array().shape[0] - 1


def _is_matrix(node: Node) -> bool:
    return node.text("MATLAB_class").startswith(_NUMERIC) and not is_true(node.attr("MATLAB_empty"))


def _variables(group: Node) -> Iterator[Node]:
    for node in group.children():
        if _is_matrix(node):
            yield node
        elif node.text("MATLAB_class") == "struct":
            yield from _variables(node)


def variable(root: Node, dataset: str | None) -> Variable | None:
    if dataset is not None:
        node = root.get(dataset) or root.get(dataset.replace(".", "/"))
        if node is None or not node.text("MATLAB_class"):
            return None
    elif any(child.text("MATLAB_class") for child in root.children()):
        found = list(_variables(root))
        # MATLAB stores scalars and vectors as matrices too.
        found = [node for node in found if sorted(_shape(node))[-2] > 1] or found
        node = only(root, found, listing((f"{node.path!r} {_shape(node)}" for node in found), 30))
    else:
        return None
    if not _is_matrix(node):
        empty = is_true(node.attr("MATLAB_empty"))
        kind = "empty" if empty else f"a MATLAB {node.text('MATLAB_class')}"
        raise UnsupportedDataError(f"{node.name} is {kind}, not a numeric matrix")
    if node.shape is not None:
        return Variable(Reversed(node.array()))
    nothing = MemoryArray(np.zeros(0, np.int32), node.name)  # an all-zero matrix stores neither
    data, rows = arrays(node, "data", "ir") if node.child("ir") else (nothing, nothing)
    height, width = _shape(node)
    return Variable(SparsePart(node.name, (height, width), False, data, rows, *arrays(node, "jc")))
