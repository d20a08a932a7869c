"""The one rule for which of a table's columns are features, ids and side columns."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from ...errors import DataError, listing
from ...options import Data
from ..item import Roles
from ..labels import Coordinate, Labels
from ..lookup import DatasetNotFoundError
from ..times import zone_of
from ..variable import Variable

DIMS = ("index", "column")
SAMPLED_ROWS = 200
SHOWN_NAMES = 30
VECTOR = "vector column"  # a note among the features' columns, which names the one they came from
TITLE = "long_name"  # the attribute that keeps an index's own name


class Kind(Enum):
    NUMBER = auto()  # or boolean
    TEXT = auto()  # or objects, which may hide numbers
    LABEL = auto()  # dates, categories and the like
    INDEX = auto()
    VECTORS = auto()  # of floats
    LISTS = auto()  # of integers, which may as well be tokens or tags
    OTHER = auto()


class Choice(NamedTuple):
    """Positions among the columns. With `is_vector`, one column holds all the features."""

    features: list[int]
    is_vector: bool
    ids: list[int]
    sides: list[int]


class NoRowsError(DataError):
    """A table has no rows, from which its features could be told."""


def named_ids(names: Sequence[object], roles: Roles) -> set[str]:
    """Those of `ids`. In a table that is read as scores, all but PC1, PC2, ... are ids."""
    ids = set(roles.ids)
    if roles.expected and roles.expected.dims in (("component",), ("pc",)):
        others = {str(name) for name in names if not re.fullmatch(r"PC\d+", str(name))}
        ids |= others if len(others) < len(names) else set()
    return ids


def _is_number(value: Data) -> bool:
    try:
        float(value.replace(",", ".") if isinstance(value, str) else value)
    except TypeError, ValueError:
        return False
    return True


def _check_is_label(column: object, values: Sequence[object], name: str) -> None:
    """A column of numbers that was read as text must not pass for a label."""
    strays = [value for value in values if not _is_number(value)]
    if 2 * len(strays) < len(values):
        raise DataError(
            f"the column {column!r} of {name} holds numbers as text or objects, such as "
            f"{(strays or values)[0]!r}. Convert it to floats if it is a feature, or else pass "
            f"ids={str(column)!r}"
        )


def _vector_column(
    names: Sequence[object],
    kinds: Sequence[Kind],
    head: Callable[[int], Sequence[Any]],
    dataset: str | None,
    name: str,
) -> int | None:
    lists = [at for at, kind in enumerate(kinds) if kind in (Kind.VECTORS, Kind.LISTS)]
    if dataset is not None:
        found = [at for at in lists if str(names[at]) == dataset]
        if not found:
            raise DatasetNotFoundError(
                f"{name} has no column of vectors {dataset!r}; it has "
                f"{listing(repr(names[at]) for at in lists) or 'none'}"
            )
    else:
        found = [at for at in lists if kinds[at] is Kind.VECTORS]
        found = found or [at for at in lists if len(set(map(len, head(at)))) == 1]
    if len(found) > 1:
        raise DataError(
            f"{name} has several columns of vectors; choose one with dataset=: "
            + listing(repr(names[at]) for at in found)
        )
    return found[0] if found else None


def choose(
    names: Sequence[object],
    kinds: Sequence[Kind],
    head: Callable[[int], Sequence[Any]],
    dataset: str | None,
    roles: Roles,
    name: str,
) -> Choice:
    """`head` gives a column's first values that are not null."""
    ids, vector = named_ids(names, roles), _vector_column(names, kinds, head, dataset, name)
    choice = Choice([] if vector is None else [vector], vector is not None, [], [])
    for at, (column, kind) in enumerate(zip(map(str, names), kinds, strict=True)):
        if at == vector:
            continue
        if column in ids or kind is Kind.INDEX:
            choice.ids.append(at)
        elif kind is Kind.NUMBER and vector is None:
            (choice.sides if column in roles.sides else choice.features).append(at)
        elif kind in (Kind.NUMBER, Kind.TEXT, Kind.LABEL):
            if kind is Kind.TEXT and vector is None and column not in roles.sides:
                _check_is_label(names[at], head(at), name)
            choice.ids.append(at)
    if not choice.features:
        raise DataError(
            f"{name} has no column of numbers or vectors, which leaves no features; its columns "
            f"are [{listing(map(repr, names))}]"
        )
    order = roles.first.names if roles.first and vector is None else None
    places = {} if order is None else {names[at]: at for at in choice.features}
    if order is not None and len(order) == len(choice.features) and places.keys() == set(order):
        return choice._replace(features=[places[column] for column in order])
    return choice


def vector_width(head: Sequence[Any], column: object, roles: Roles, name: str) -> int:
    """That of the first vector, or if all are null, that of the model or of the first shard."""
    if len(head) and len(head[0]):
        return len(head[0])
    if (known := roles.first or roles.expected) and known.size:
        return known.size
    raise DataError(f"the column {column!r} of {name} has no first vector to give the width")


def vector_name(features: Labels) -> str | None:
    """The column of vectors that some features were read from, if they were."""
    note = features.column(VECTOR)
    return note.attrs[TITLE] if note else None


def along_rows(name: object, values: Data, dtype: Data = None) -> Coordinate:
    return Coordinate(str(name), DIMS[:1], values, zone_of(dtype))


def table_variable(
    values: Data,
    features: Sequence[Coordinate] | str,
    index: Sequence[Coordinate],
    ids: Sequence[Coordinate],
    sides: Sequence[Coordinate],
    roles: Roles,
) -> Variable:
    """`features` are their labels, or the name of their one column.

    An index of one level goes by the name of the axis, and options may also use its own.
    """
    coords, sides = [replace(each, is_level=len(index) > 1) for each in index], list(sides)
    if len(index) == 1 and (own := index[0]).name != DIMS[0]:
        coords = [replace(own, name=DIMS[0], attrs=own.attrs | {TITLE: own.name})]
        (coords if own.name in roles.ids else sides).append(own)
    taken = {each.name for each in coords}
    for each in ids:
        clashes = each.name in taken
        coords.append(
            replace(each, name=f"{each.name}_", attrs={TITLE: each.name}) if clashes else each
        )
    if isinstance(features, str):
        sides.append(Coordinate(VECTOR, DIMS[1:], np.zeros(values.shape[1]), {TITLE: features}))
    else:
        coords += features
    return Variable(values, DIMS, (0,), coords, sides)


def roles_shown(samples: Labels, features: Labels) -> dict[str, str]:
    """Which columns of a table are what, for printing; nothing for other data."""
    if samples.dims + features.dims != DIMS:
        return {}
    vector, index = vector_name(features), features.index(DIMS[1])
    names = (" ".join(map(str, each)) for each in zip(*(c.load() for c in index), strict=True))
    ids = dict.fromkeys(each.attrs.get(TITLE, each.name) for each in samples.coords)
    return {
        "features": f"the vectors in {vector}" if vector else listing(names, SHOWN_NAMES),
        "ids": listing(ids, SHOWN_NAMES) or "none",
    }
