"""The CF conventions of NetCDF and of xarray's Zarr. A plain array is the case with none."""

from collections.abc import Callable, Sequence
from typing import Any

from ..labels import Coordinate, Packing
from ..nodes import Node
from .tables import Table, matrices, matrix, only, shape_of

_TIME_NAMES = ("time", "valid_time", "time_counter", "t")
_KEPT_ATTRIBUTES = ("units", "calendar", "standard_name", "long_name", "axis")
_NOT_DATA = (
    "bounds",
    "climatology",
    "coordinates",
    "cell_measures",
    "ancillary_variables",
    "grid_mapping",
    "formula_terms",
)


def is_time(coordinate: Coordinate) -> bool:
    attrs = coordinate.attrs
    return (
        attrs.get("axis") == "T"
        or attrs.get("standard_name") == "time"
        or " since " in attrs.get("units", "")
        or coordinate.values.dtype.kind == "M"
    )


def time_axes(dims: Sequence[str], coords: Sequence[Coordinate]) -> tuple[int, ...] | None:
    """The one axis that is time, by name or else by its coordinate."""
    timed = {coordinate.name for coordinate in coords if is_time(coordinate)}
    for names in (("time",), timed, _TIME_NAMES):
        axes = tuple(axis for axis, dim in enumerate(dims) if dim in names or dim.lower() in names)
        if len(axes) == 1:
            return axes
    return None


def helper_names(attr: Callable[[str], Any]) -> list[str]:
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
        found = [n for n in found if n.key not in helpers and not is_bounds(n.key, shape_of(n))]
    tables = [node for node in found if len(shape_of(node)) > 1]
    return only(group, tables or [node for node in found if node.shape])


def _coordinate(root: Node, variable: Node, name: str, sizes: dict[str, int]) -> Coordinate | None:
    folders = variable.path.split("/")[:-1]
    nearest_first = (
        root.get("/".join([*folders[:depth], name])) for depth in range(len(folders), -1, -1)
    )
    node = next(filter(None, nearest_first), None)
    if (
        node is None
        or node.shape is None
        or node.text("NAME").startswith("This is a netCDF dimension")
    ):
        return None
    dims, shape = (node.dims or (name,)) if node.shape else (), node.shape
    if node.dtype == "S1" and len(shape) > 1:  # text, spelled along the last axis
        dims, shape = dims[: len(shape) - 1], shape[:-1]
    if shape != tuple(sizes.get(dim) for dim in dims):
        return None
    attrs = {key: text for key in _KEPT_ATTRIBUTES if (text := node.text(key))}
    packing = Packing.of(node.attr, node.dtype, netcdf=False)
    return Coordinate(name, dims, node.array(), attrs, packing=packing)


def variable(root: Node, node: Node) -> Table:
    values, dims = matrix(node), node.dims
    if node.shape is None:
        return Table(values)
    packing = Packing.of(node.attr, values.dtype, netcdf=dims is not None)
    if dims is None or len(set(dims)) != len(node.shape):
        return Table(values, packing=packing)
    sizes = dict(zip(dims, node.shape, strict=True))
    names = dict.fromkeys([*dims, *node.text("coordinates").split()])
    coords = [found for name in names if (found := _coordinate(root, node, name, sizes))]
    return Table(values, dims, time_axes(dims, coords), coords, packing=packing)
