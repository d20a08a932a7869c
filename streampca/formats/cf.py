"""The CF conventions of NetCDF and of xarray's Zarr. A plain array is the case with none."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

from ..storage.nodes import Leaf, Node
from .encoding import Encoding
from .labels import Coordinate
from .lookup import is_sparse_group, lookup, matrices, matrix, only, shape_of
from .variable import Variable

_TIME_NAMES = ("time", "valid_time", "time_counter", "t")
_KEPT_ATTRIBUTES = ("units", "calendar", "standard_name", "long_name", "axis", "positive")
_LEVEL_NAMES = ("lev", "plev", "height", "depth", "pressure", "isobaric", "altitude")
_NOT_DATA = (
    "bounds", "climatology", "coordinates", "cell_measures", "ancillary_variables", "grid_mapping",
    "formula_terms",
)  # fmt: skip


def _is_level(coordinate: Coordinate) -> bool:
    attrs = coordinate.attrs
    by_name = coordinate.name.lower().startswith(_LEVEL_NAMES) or coordinate.name == "z"
    return by_name or attrs.get("axis") == "Z" or "positive" in attrs


def certainty(coordinate: Coordinate, kind: str) -> int:
    """How surely it is a "latitude" or a "longitude", from 0 up. Attributes count before names."""
    attrs, name = coordinate.attrs, coordinate.name.lower()
    short, direction = kind[:3], "n(orth)?" if kind == "latitude" else "e(ast)?"
    signs = (
        re.fullmatch(f"(nav_|x)?({kind}|{short}s?)", name),
        re.fullmatch(f"degrees?_?{direction}", attrs.get("units", "").lower()),
        attrs.get("standard_name") == kind,
    )
    return max((rank for rank, sign in enumerate(signs, 1) if sign), default=0)


def quantity(name: object, units: object, coords: Sequence[Coordinate]) -> dict[str, str]:
    """What a variable measures, as far as it says."""
    found = {"variable": name, "units": units}
    for level in (c for c in coords if not c.dims and _is_level(c)):
        value = level.load().item()
        found[level.name] = value if isinstance(value, str) else f"{value:.6g}"
    texts = {key: value.strip() for key, value in found.items() if isinstance(value, str)}
    return {key: text for key, text in texts.items() if text and not text.startswith("__xarray")}


def time_axes(dims: Sequence[str], coords: Sequence[Coordinate]) -> tuple[int, ...] | None:
    """The one axis that is time, by name or else by its coordinate."""
    timed = {coordinate.name for coordinate in coords if coordinate.is_time}
    for names in (("time",), timed, _TIME_NAMES):
        axes = tuple(axis for axis, dim in enumerate(dims) if dim in names or dim.lower() in names)
        if len(axes) == 1:
            return axes
    return None


def helper_names(attr: Callable[[str], object]) -> list[str]:
    """The variables that some attributes name as coordinates, bounds and the like."""
    return [name for key in _NOT_DATA for name in str(attr(key) or "").split()]


def is_bounds(name: str, shape: Sequence[int]) -> bool:
    """Tools often keep the bounds and drop the attribute that points to them."""
    return name.endswith(("_bnds", "_bounds")) and tuple(shape[-1:]) in ((2,), (4,))


def only_variable(group: Node) -> Node:
    """The one array that is not a coordinate, a bound or another array's helper."""
    found = list(matrices(group))
    if len(found) > 1:
        helpers = {name for node in (group, *found) for name in helper_names(node.text)}
        helpers |= {dim for node in found for dim in node.dims or ()}
        found = [n for n in found if n.key not in helpers and not is_bounds(n.key, shape_of(n))]
    tables = [node for node in found if len(shape_of(node)) > 1]
    return only(group, tables or [node for node in found if node.shape])


def _coordinate(root: Node, variable: Node, name: str, sizes: dict[str, int]) -> Coordinate | None:
    folders = variable.path.split("/")[:-1]
    nearest_first = (
        root.get("/".join([*folders[:depth], name])) for depth in range(len(folders), -1, -1)
    )
    node = next(filter(None, nearest_first), None)
    if not node or node.shape is None or node.text("NAME").startswith("This is a netCDF dimension"):
        return None
    dims, shape = (node.dims or (name,)) if node.shape else (), node.shape
    if node.dtype == "S1" and len(shape) > 1:  # text, spelled along the last axis
        dims, shape = dims[: len(shape) - 1], shape[:-1]
    if shape != tuple(sizes.get(dim) for dim in dims):
        return None
    attrs = {key: text for key in _KEPT_ATTRIBUTES if (text := node.text(key))}
    encoding = Encoding.of(node.attr, node.dtype, default_fill=False)
    labels = encoding and replace(encoding, low=None, high=None)  # a label is never out of range
    return Coordinate(name, dims, node.array(), attrs, encoding=labels)


def _is_netcdf(root: Node, node: Node) -> bool:
    """In other files, the largest integer may well be a saturated pixel."""
    ids = (each.attr("_Netcdf4Dimid") for each in map(root.get, node.dims or ()) if each)
    marks = (root.attr("_NCProperties"), node.attr("_Netcdf4Coordinates"))
    return isinstance(node, Leaf) or any(mark is not None for mark in chain(marks, ids))


def variable(root: Node, node: Node) -> Variable:
    values, dims = matrix(node), node.dims
    if node.shape is None:
        return Variable(values)
    default_fill = dims is not None and (values.dtype.kind == "f" or _is_netcdf(root, node))
    encoding, units = Encoding.of(node.attr, values.dtype, default_fill), node.text("units")
    if dims is None or len(set(dims)) != len(node.shape):
        return Variable(values, encoding=encoding, quantity=quantity(None, units, ()))
    sizes = dict(zip(dims, node.shape, strict=True))
    names = dict.fromkeys([*dims, *node.text("coordinates").split()])
    coords = [found for name in names if (found := _coordinate(root, node, name, sizes))]
    measured = quantity(node.key, units, coords)
    return Variable(values, dims, time_axes(dims, coords), coords, (), encoding, quantity=measured)


def any_array(root: Node, dataset: str | None) -> Variable:
    """The named array or the only one, with whatever CF attributes it has."""
    if dataset is None and {"train", "test", "neighbors"} <= set(root.keys()):  # ann-benchmarks
        dataset = "train"
    node = lookup(root, dataset or "")
    if node.shape is None and not is_sparse_group(node):
        node = only_variable(node)
    return variable(root, node)
