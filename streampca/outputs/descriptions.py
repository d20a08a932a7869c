"""The names, axes and CF attributes of a model's results."""

from functools import cache

from ..formats.labels import Coordinate, Labels
from ..options import ModelOptions
from .layout import COMPONENT, Description

_LONG_NAMES = {
    "error": "squared distance from the principal subspace",
    "prediction": "least-squares prediction",
}


def units(features: Labels, options: ModelOptions) -> dict[str, str]:
    """The data's, unless `preprocess` has made them unknown. An origin of time would mislead."""
    text = features.quantity.get("units", "").partition(" since ")[0]
    return {"units": text} if text and not options.preprocess else {}


def of_what(features: Labels) -> str:
    return features.quantity.get("variable", "the data")


@cache
def numbered_components(count: int) -> Labels:
    numbers = Coordinate(COMPONENT, (COMPONENT,), range(count), {"long_name": "component number"})
    return Labels((count,), (COMPONENT,), (numbers,))


def scores(count: int, features: Labels, options: ModelOptions) -> Description:
    attrs = {"long_name": f"principal component scores of {of_what(features)}"}
    factor = options.feature_factor
    known = factor is None or isinstance(factor, str)  # the caller's factor may have any units
    if options.whiten or (known and options.scale is True):
        attrs["units"] = "1"
    elif known and not options.scale:
        attrs |= units(features, options)
    return Description("scores", numbered_components(count), attrs)


def data(count: int, features: Labels, options: ModelOptions, as_input: bool) -> Description:
    attrs = {
        "long_name": f"{of_what(features)} from {count} principal component{'s' * (count > 1)}"
    }
    name = features.quantity.get("variable", "data")
    return Description(name, features, attrs | units(features, options), as_input)


def plain(name: str, row_shape: tuple[int, ...]) -> Description:
    """For a result that has no more to say."""
    attrs = {"long_name": _LONG_NAMES.get(name, name)}
    return Description(name, Labels(row_shape, ("column",)[: len(row_shape)]), attrs)
