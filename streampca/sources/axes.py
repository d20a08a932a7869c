"""Which axes of an array index samples, and which features."""

import math
from numbers import Integral

from ..errors import DataError, OptionError
from ..formats.labels import Labels, numbered

Axes = tuple[int, ...]


def _others(labels: Labels, axes: Axes) -> Axes:
    return tuple(axis for axis in range(len(labels.dims)) if axis not in axes)


def given(choice: object, labels: Labels, name: str) -> Axes:
    """The axes that `sample_axes` names."""
    dims, axes = labels.dims, []
    for axis in choice if isinstance(choice, list | tuple) else [choice]:
        if isinstance(axis, str) and axis in dims:
            axes.append(dims.index(axis))
        elif isinstance(axis, Integral) and -len(dims) <= int(axis) < len(dims):
            axes.append(int(axis) % len(dims))
        else:
            raise OptionError(f"sample_axes={choice!r}: {name} has only the axes {dims}")
    if len(set(axes)) < len(axes):
        raise OptionError(f"sample_axes={choice!r} names an axis twice")
    return tuple(axes)


def inferred(labels: Labels, by_convention: Axes | None, expected: Labels | None) -> Axes | None:
    """The sample axes by the names of a model's `expected` features, the format, or their shape."""
    if expected is None or not expected.shape:
        return by_convention
    in_common = tuple(axis for axis, dim in enumerate(labels.dims) if dim in expected.dims)
    if expected.has_named_axes and len(in_common) == len(expected.dims):
        return _others(labels, in_common)
    if by_convention is not None:
        return by_convention
    every, count = tuple(range(len(labels.dims))), len(expected.dims)
    as_fitted = tuple(axis for axis in every if numbered(axis) in expected.dims)
    last, first = every[-count:], every[:count]
    # A matrix is transposed only if the fitted one was.
    for axes in [as_fitted, last] if len(every) == 2 else [as_fitted, last, first]:
        if labels.part(axes).shape == expected.shape:
            return _others(labels, axes)
    return None


def default(labels: Labels, name: str, column_allowed: bool) -> Axes:
    """Rows, where there is no doubt."""
    shape = labels.shape
    if len(shape) == 2 or (len(shape) == 1 and column_allowed):
        return (0,)
    if len(shape) < 2:
        raise DataError(
            f"{name} has shape {shape}, but PCA needs samples × features. Reshape it to (1, -1) "
            "if it is one sample, or pass sample_axes=0 if it is one feature"
        )
    outcomes = []
    for axes in [*(tuple(range(count)) for count in range(1, len(shape))), (len(shape) - 1,)]:
        rows, width = (math.prod(labels.part(some).shape) for some in (axes, _others(labels, axes)))
        outcomes.append(f"sample_axes={axes if len(axes) > 1 else axes[0]} gives {rows} × {width}")
    named = f" {labels.dims}" if labels.has_named_axes else ""
    raise DataError(
        f"{name} has shape {shape}{named}, so say which axes index samples: {'; '.join(outcomes)}"
    )


def of_features(labels: Labels, sample_axes: Axes, expected: Labels | None) -> Axes:
    """The other axes: in a model's order if it has the same ones, or else as they are stored."""
    axes = _others(labels, sample_axes)
    if expected and set(expected.dims) == {labels.dims[axis] for axis in axes}:
        return tuple(map(labels.dims.index, expected.dims))
    return axes


def beside(labels: Labels, samples: Labels) -> Axes:
    """The sample axes of a side column: those that the data's samples have too, or else rows."""
    shared = tuple(axis for axis, dim in enumerate(labels.dims) if dim in samples.dims)
    if labels.has_named_axes and shared:
        return shared
    on_grid = labels.shape[: len(samples.shape)] == samples.shape
    return tuple(range(len(samples.shape) if on_grid and samples.shape else len(labels.shape[:1])))
