"""Instrument formats: NeXus and HyperSpy."""

import re

import numpy as np

from ..arrays import MemoryArray
from ..labels import Coordinate
from ..nodes import Node
from .tables import Table, index, is_true, lookup, only

_SIGNAL_AXES = {"spectrum": 1, "image": 2}


def _signal(root: Node, group: Node) -> Node | None:
    if name := group.text("signal"):
        return lookup(root, group.below(name))
    return next((node for node in group.children() if node.text("signal") == "1"), None)


def _default_groups(root: Node) -> list[Node]:
    """The NXdata group that the `default` attributes lead to, or else all that are on the way."""
    group = root
    for _ in range(8):
        following = group.get(group.text("default")) if group.text("default") else None
        group = following or group
    return [
        node for node in group.walk(4) if node.shape is None and node.text("NX_class") == "NXdata"
    ]


def nexus(root: Node, dataset: str | None) -> Table | None:
    if dataset is not None:
        node = root.get(dataset)
        group = node if node and node.shape is None else root.get(dataset.rpartition("/")[0])
        if not (node and group and group.text("NX_class") == "NXdata"):
            return None
        node = _signal(root, group) if node is group else node
    elif root.text("NX_class") or any(child.text("NX_class") for child in root.children()):
        signals = [signal for group in _default_groups(root) if (signal := _signal(root, group))]
        matrices = [signal for signal in signals if len(signal.shape or ()) > 1]
        node = only(root, matrices or signals) if signals else None
    else:
        return None
    if node is None or node.shape is None:
        return None
    group = lookup(root, node.path.rpartition("/")[0])
    names = re.split(r"[ :,]+", group.text("axes") or node.text("axes"))
    names = names if len(names) == len(node.shape) else ["."] * len(node.shape)
    dims = tuple(
        name if name not in ("", ".") else f"dim_{axis}" for axis, name in enumerate(names)
    )
    coords = [
        c
        for dim, size in zip(dims, node.shape, strict=True)
        for c in index(dim, size, group.child(dim))
    ]
    leading = len(dims) - _SIGNAL_AXES.get(node.text("interpretation"), len(dims))
    return Table(node.array(), dims, tuple(range(leading)) or None, coords)


def hyperspy(root: Node, dataset: str | None) -> Table | None:
    experiments = root.child("Experiments")
    signals = (
        [data for e in experiments.children() if (data := e.child("data"))] if experiments else []
    )
    signals = [
        data for data in signals if dataset is None or data.path in (dataset, f"{dataset}/data")
    ]
    if not signals:
        return None
    node = only(root, signals)
    values = node.array()
    dims, navigated, coords = [], [], []
    for number, size in enumerate(values.shape):
        axis = root.get(f"{node.path.rpartition('/')[0]}/axis-{number}")
        if axis is None:
            return None
        name = axis.text("name")
        dims.append(name if name not in ("", "_None_", "<undefined>", *dims) else f"dim_{number}")
        navigated += [number] * is_true(axis.attr("navigate"))
        if axis.attr("scale") is not None and axis.attr("offset") is not None and size < 2**24:
            positions = float(axis.attr("offset")) + float(axis.attr("scale")) * np.arange(size)
            coords.append(Coordinate(dims[-1], (dims[-1],), MemoryArray(positions, name)))
        else:
            coords += index(dims[-1], size, axis.child("axis"))
    return Table(values, tuple(dims), tuple(navigated) or None, coords)
