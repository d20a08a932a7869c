"""Known effects, which are removed before the PCA: groups' means, and slopes on covariates."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple

import numpy as np

from ..errors import DataError
from . import dense
from .blocks import Block, Matrix
from .workspace import Workspace

Array = np.ndarray

DENSE_GROUPS = 32  # more than this in one block are summed through a sparse matrix
STRIP_VALUES = 2**16  # that stay in cache between a fit and its subtraction


class Design(NamedTuple):
    """The names of a model's groups and of each covariate; "" for one that was given as data."""

    groups: str | None = None
    covariates: tuple[str, ...] = ()
    named: bool = False  # whether the covariates are columns of the data


def _level(label: object) -> object:
    """Text or a number; None for a gap."""
    label = label.item() if isinstance(label, np.number | np.bool) else label
    if isinstance(label, Real):
        return label if label == label else None
    if isinstance(label, str | bytes):
        return label.decode(errors="replace") if isinstance(label, bytes) else str(label)
    return None if label is None or str(label) in ("<NA>", "NaT") else str(label)


def group_codes(labels: Array, levels: Array | None = None) -> tuple[Array, Array]:
    """Each label's place among the groups, or -1 for a gap; and the groups, `levels` first."""
    if labels.dtype == object:
        seen: dict[object, int] = {}
        codes = np.array([seen.setdefault(label, len(seen)) for label in labels], np.intp)
        distinct = list(seen)
    else:
        labels = labels.astype("M8[ms]") if labels.dtype.kind == "M" else labels
        unique, codes = np.unique(labels, return_inverse=True)
        distinct = list(unique)
    table = {level: at for at, level in enumerate(() if levels is None else levels.tolist())}
    places = [
        -1 if key is None else table.setdefault(key, len(table)) for key in map(_level, distinct)
    ]
    kinds = {isinstance(level, str): level for level in table}
    if len(kinds) > 1:
        raise DataError(
            f"the groups mix text and numbers, such as {kinds[True]!r} and {kinds[False]!r}"
        )
    return np.array(places, np.intp)[codes], np.array(
        list(table), object if True in kinds else None
    )


class Terms(NamedTuple):
    """A block's `groups` (their numbers), each row's place among them, and its `covariates`."""

    groups: Array
    places: Array
    covariates: Array

    @classmethod
    def of(cls, block: Block) -> Terms:
        codes = block.sides.get("groups", np.zeros(len(block), np.intp))
        groups, places = np.unique(codes, return_inverse=True)
        return cls(groups, places, block.sides.get("covariates", np.zeros((len(block), 0))))

    def indicator(self, weights: Array | float = 1.0) -> Matrix:
        """(rows, groups), with each row's weight in its group's column."""
        rows, count = len(self.places), len(self.groups)
        if count <= DENSE_GROUPS:
            return np.eye(count)[self.places] * np.reshape(weights, (-1, 1))
        from scipy.sparse import csr_array

        entries = np.ones(rows) * weights, self.places, np.arange(rows + 1)
        return csr_array(entries, shape=(rows, count))

    def matrix(self, columns: Array) -> Matrix:
        """With the first of some columns spread over the groups."""
        if isinstance(left := self.indicator(columns[:, 0]), np.ndarray):
            return np.hstack([left, columns[:, 1:]])
        from scipy.sparse import hstack

        return hstack([left, columns[:, 1:]], format="csr")


def subtract_fit(
    data: Array, shift: Array, own: Terms, fit: Array | None, coefficients: Array, space: Workspace
) -> Array:
    """data - shift - its group's coefficients - its covariates @ the other coefficients.

    With `fit`, the coefficients, which must be zero, are first found: as the sums of the rows,
    less `shift`, times its first column for their groups and times the others for the covariates.
    """
    out, strip = space.buffer("residuals", data.shape), max(64, STRIP_VALUES // len(data))
    terms = np.column_stack([np.ones(len(data)), own.covariates])
    if space.compiled and data.dtype in (np.float32, np.float64) and data.flags.c_contiguous:
        from .compiled import effect_loops

        factors = np.ascontiguousarray(terms[:, :0] if fit is None else fit)
        given = dense.read_only(data), np.array(shift), own.places, np.ascontiguousarray(terms)
        effect_loops.subtract_fit(*given, factors, coefficients, strip, out)
        return out
    fitted, sums = own.matrix(terms), None if fit is None else own.matrix(fit).T
    for columns in dense.row_slices(data.shape[1], strip):
        values = data[:, columns] - shift[columns]
        if sums is not None:
            coefficients[:, columns] = sums @ values
        np.subtract(values, fitted @ coefficients[:, columns], out=out[:, columns])
    return out


@dataclass(frozen=True, eq=False)
class Effects:
    """A row's fitted value is shift + offsets[its group] + (its covariates - origin) @ slopes."""

    levels: Array | None  # the groups' labels
    shift: Array  # each feature's mean
    offsets: Array  # NaN in a group that had no value
    origin: Array
    slopes: Array
    explained: Array  # each feature's sum of squares that the effects account for

    @property
    def count(self) -> int:
        """The degrees of freedom that they take."""
        return len(self.offsets) + len(self.slopes)

    def changed(self, change: Callable[[Array], Array]) -> Effects:
        """With each array over the features put through a function."""
        names = ("shift", "offsets", "slopes", "explained")
        return replace(self, **{name: change(getattr(self, name)) for name in names})

    def _terms(self, block: Block) -> tuple[Terms, Array]:
        own = Terms.of(block)
        offsets = self.offsets[own.groups]
        if (unknown := np.isnan(offsets).all(axis=1)).any():
            counted = True if block.weights is None else block.weights > 0
            rows = unknown[own.places] & counted & ~np.isnan(block.data).all(axis=1)
            if rows.any():
                raise DataError(
                    f"{block.place(int(rows.argmax()))} is in a group of which the model has used "
                    "no sample; leave it out with `samples`"
                )
        coefficients = np.ascontiguousarray(np.vstack([np.nan_to_num(offsets), self.slopes]))
        return own._replace(covariates=own.covariates - self.origin), coefficients

    def residuals(self, block: Block, space: Workspace) -> Array:
        terms, coefficients = self._terms(block)
        return subtract_fit(block.data, self.shift, terms, None, coefficients, space)

    def fitted(self, block: Block) -> Array:
        own, coefficients = self._terms(block)
        offsets, slopes = np.split(coefficients, [len(own.groups)])
        return offsets[own.places] + own.covariates @ slopes + self.shift
