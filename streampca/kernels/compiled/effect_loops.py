"""The compiled form of `effects.subtract_fit`, which spares BLAS its very thin products."""

from ..workspace import Array
from .compiling import inlined, kernel


@inlined
def _add_times(sums: Array, factor: float, values: Array) -> None:
    for j in range(len(sums)):
        sums[j] += factor * values[j]


@kernel
def subtract_fit(
    data: Array,
    shift: Array,
    places: Array,
    terms: Array,
    fit: Array,
    coefficients: Array,
    strip: int,
    out: Array,
) -> None:
    """A row of `terms` or `fit` has its group's entry, then the covariates'. `fit` may be empty."""
    rows, width = data.shape
    groups = len(coefficients) - terms.shape[1]  # less one
    for first in range(0, width, strip):
        last = min(width, first + strip)
        centre = shift[first:last]
        for i in range(rows):
            row, given = out[i, first:last], data[i, first:last]
            for j in range(last - first):
                row[j] = given[j] - centre[j]
            for k in range(fit.shape[1]):
                _add_times(coefficients[groups + k if k else places[i], first:last], fit[i, k], row)
        for i in range(rows):
            for k in range(terms.shape[1]):
                own = coefficients[groups + k if k else places[i], first:last]
                _add_times(out[i, first:last], -terms[i, k], own)
