"""What `help` shows: its examples run, and it names every parameter."""

import doctest
import inspect
import re
from typing import get_args

import pytest

import streampca
from streampca import plot, report
from streampca.sklearn import IncrementalPCA

TOP = [getattr(streampca, name) for name in (*streampca.__all__, "open")]
CLASSES = [streampca.StreamingPCA, streampca.Regression, IncrementalPCA]
METHODS = [
    member
    for owner in CLASSES
    for name, member in vars(owner).items()
    if inspect.isfunction(member) and not name.startswith("_")
]
PICTURES = [plot.scree, plot.scores, plot.loadings, plot.modes, report.page, report.write]
FUNCTIONS = [*filter(inspect.isfunction, TOP), *METHODS, *PICTURES]
CALLABLES = [*FUNCTIONS, streampca.StreamingPCA, IncrementalPCA]
WITH_EXAMPLES = [each for each in (streampca, *CALLABLES) if ">>>" in (each.__doc__ or "")]


def name_of(public):
    return getattr(public, "__qualname__", public.__name__)


def entries(public, heading):
    section = inspect.getdoc(public).partition(f"{heading}\n{'-' * len(heading)}\n")[2]
    lines = re.findall(r"^(\w[\w, ]*) : ", section.partition("\n\n")[0], re.MULTILINE)
    return {name for line in lines for name in line.split(", ")}


@pytest.mark.parametrize("public", CALLABLES, ids=name_of)
def test_every_parameter_is_documented(public):
    parameters = inspect.signature(public).parameters
    names = set(parameters) - {"self", "options"}
    if "options" in parameters:
        names |= set(get_args(parameters["options"].annotation)[0].__annotations__)
    if public is streampca.regress:  # it refuses these options of the model
        names -= {"solver", "whiten", "clip", "ddof", "feature_factor"}
        names -= {"sketch_size", "tol", "max_passes", "random_state", "groups", "covariates"}
    assert entries(public, "Parameters") == names


@pytest.mark.parametrize("public", FUNCTIONS, ids=name_of)
def test_results_are_documented(public):
    returns = inspect.signature(public).return_annotation is not None
    assert ("Returns\n-------" in inspect.getdoc(public)) == returns


@pytest.mark.parametrize(
    "record", [streampca.Plan, streampca.Info, streampca.Stats, streampca.Regression]
)
def test_every_field_is_documented(record):
    fields = {name for name in record.__annotations__ if not name.startswith("_")}
    assert entries(record, "Attributes") == fields


@pytest.mark.parametrize("public", WITH_EXAMPLES, ids=name_of)
def test_examples_run(public):
    test = doctest.DocTestParser().get_doctest(public.__doc__, {}, name_of(public), None, 0)
    failed, attempted = doctest.DocTestRunner().run(test)
    assert attempted and not failed
