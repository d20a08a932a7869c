"""Instrument formats: NeXus and HyperSpy."""

import math
import re
from collections.abc import Sequence
from numbers import Real

import numpy as np

from ..errors import UnsupportedDataError
from ..storage.nodes import Node
from .cf import quantity
from .encoding import Encoding
from .labels import Coordinate, numbered
from .lookup import index, is_true, lookup, only
from .variable import Variable

_SIGNAL_AXES = {"spectrum": 1, "image": 2}
_NO_NAME = ("", ".", "_None_", "<undefined>")


def _signal(root: Node, group: Node) -> Node | None:
    if name := group.text("signal"):
        return lookup(root, group.below(name))
    return next((node for node in group.children() if node.text("signal") == "1"), None)


def _default_signal(root: Node, start: Node) -> Node | None:
    """The signal that the `default` attributes lead to, or else the only one below them."""
    for _ in range(8):
        start = start.get(start.text("default")) or start
    groups = (node for node in start.walk(4) if node.text("NX_class") == "NXdata")
    signals = [signal for group in groups if (signal := _signal(root, group))]
    matrices = [signal for signal in signals if len(signal.shape or ()) > 1]
    return only(root, matrices or signals) if signals else None


def _distinct(names: Sequence[str]) -> tuple[str, ...]:
    return tuple(
        numbered(axis) if name in _NO_NAME or name in names[:axis] else name
        for axis, name in enumerate(names)
    )


def _number(group: Node, signal: Node, name: str, default: float) -> float:
    """A field that is named for the signal, or else for the whole group's."""
    own = signal.key == group.text("signal") or not group.text("signal")
    field = group.child(f"{signal.key}_{name}") or (group.child(name) if own else None)
    if field is None:
        return default
    if not field.is_numeric or math.prod(field.shape or ()) != 1:
        raise UnsupportedDataError(f"{field.name} is not a single number, so it cannot be applied")
    return float(field.array().read_all().item())


def _scaling(group: Node, signal: Node) -> Encoding | None:
    """A value is (stored + offset) × scaling_factor."""
    scale, offset = _number(group, signal, "scaling_factor", 1), _number(group, signal, "offset", 0)
    encoding = Encoding(signal.dtype, scale=scale, offset=offset * scale)
    return encoding if encoding.scales else None


def nexus(root: Node, dataset: str | None) -> Variable | None:
    node = root.get(dataset or "")
    if node and node.shape is None:
        classed = node.text("NX_class") or any(child.text("NX_class") for child in node.children())
        node = _default_signal(root, node) if classed else None
    if node is None or node.shape is None:
        return None
    group = lookup(root, node.folder)
    if group.text("NX_class") != "NXdata":
        return None
    names = group.texts("axes") or node.texts("axes")
    names = re.split(r"[ :,]+", names[0]) if len(names) == 1 else names
    dims = _distinct(names if len(names) == len(node.shape) else ["."] * len(node.shape))
    coords = []
    for dim, size in zip(dims, node.shape, strict=True):
        coords += index(dim, size, group.child(dim))
    leading = len(dims) - _SIGNAL_AXES.get(node.text("interpretation"), len(dims))
    values, axes = node.array(), tuple(range(leading)) or None
    measured = quantity(None, node.text("units"), ())
    return Variable(values, dims, axes, coords, (), _scaling(group, node), quantity=measured)


def _positions(axis: Node, dim: str, size: int) -> list[Coordinate]:
    """A HyperSpy axis lists its values, or is uniform. One given by a formula gets none."""
    offset, scale = axis.attr("offset"), axis.attr("scale")
    uniform = isinstance(offset, Real) and isinstance(scale, Real) and not axis.text("expression")
    if not uniform or size >= 2**24:
        return index(dim, size, axis.child("axis"))
    attrs = {"units": axis.text("units")} if axis.text("units") not in _NO_NAME else {}
    return [Coordinate(dim, (dim,), float(offset) + float(scale) * np.arange(size), attrs)]


def hyperspy(root: Node, dataset: str | None) -> Variable | None:
    experiments = root.child("Experiments")
    signals = [
        data
        for experiment in (experiments.children() if experiments else ())
        if (data := experiment.child("data")) and dataset in (None, data.path, data.folder)
    ]
    if not signals:
        return None
    node = only(root, signals)
    values = node.array()
    found = (root.get(f"{node.folder}/axis-{number}") for number in range(len(values.shape)))
    axes = list(filter(None, found))
    if len(axes) < len(values.shape):
        return None
    dims = _distinct([axis.text("name") for axis in axes])
    coords = [c for each in map(_positions, axes, dims, values.shape, strict=True) for c in each]
    navigated = tuple(number for number, axis in enumerate(axes) if is_true(axis.attr("navigate")))
    return Variable(values, dims, navigated or None, coords)
