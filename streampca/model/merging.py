"""Joining models into the model of all their rows."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import fields

import numpy as np

from ..errors import DataError, OptionError
from ..kernels.effects import Design
from ..options import ModelOptions
from ..summaries.accumulator import Accumulator
from .fitting import Fitted
from .streams import continuable, solver_settings

# Merged models must agree in all other options. These are compared once resolved, or play no part.
_NOT_COMPARED = {
    "features", "feature_factor", "solver", "sketch_size", "tol", "max_passes", "random_state",
    "groups", "covariates",
}  # fmt: skip


def _checked_weights(weights: Sequence[float] | None, count: int) -> list[float]:
    values = np.ones(count) if weights is None else np.asarray(weights)
    numbers = values.shape == (count,) and values.dtype.kind in "biuf"
    if not (numbers and all(0 <= value < math.inf for value in values) and values.any()):
        raise OptionError(
            f"weights={weights!r} must be {count} finite numbers, none negative and not all zero"
        )
    return [float(value) for value in values]


def _check_alike(models: Sequence[tuple[int, Mapping[str, object]]]) -> None:
    """Refuse numbered models whose settings differ from those of the first."""
    for number, theirs in models[1:]:
        first, mine = models[0]
        for name in mine:
            if mine[name] != theirs[name]:
                raise OptionError(
                    f"models {first} and {number} differ in {name}: "
                    f"{mine[name]!r} and {theirs[name]!r}"
                )


def _weighted(state: Accumulator, factor: float, name: str) -> Accumulator:
    done = state.finished(name)
    done.summary = done.summary.continuable()
    if factor != 1:
        done.scale_weights(factor)
    return done


def merge(
    models: Sequence[tuple[Fitted | None, ModelOptions]], weights: Sequence[float] | None
) -> Fitted | None:
    """A new state of all the models' rows; None if none of them has seen data."""
    factors = _checked_weights(weights, len(models))
    names = [field.name for field in fields(ModelOptions) if field.name not in _NOT_COMPARED]
    settings = [{name: getattr(own, name) for name in names} for _, own in models]
    _check_alike(list(enumerate(settings)))
    begun = {at: fitted for at, (fitted, _) in enumerate(models) if fitted}
    if not begun:
        return None
    states = {at: continuable(each, models[at][1], "be merged") for at, each in begun.items()}
    # Where only some models have names or coordinates, the others are held to those.
    labelled = max(begun, key=lambda at: len(begun[at].features.labels.coords))
    features = begun[labelled].features
    for at, each in begun.items():
        if difference := features.difference(each.features):
            raise DataError(f"models {labelled} and {at} differ in {difference}")
    _check_alike([(at, solver_settings(state)) for at, state in states.items()])
    designs = [(at, (each.design or Design())._asdict()) for at, each in begun.items()]
    _check_alike(designs)
    # One copy at a time, since each may be d × d.
    copies = (_weighted(state, factors[at], f"model {at}") for at, state in states.items())
    merged = next(copies)
    for other in copies:
        merged.merge(other)
    epsilon = max(each.epsilon for each in begun.values())
    absent = sum(each.absent_chunks for each in begun.values())
    return Fitted(features, epsilon, None, merged, absent, begun[labelled].design)
