"""Choosing a solver from shape, k, sparsity, layout and memory."""

from contextlib import suppress
from dataclasses import dataclass, replace
from html import escape

from ..errors import MemoryLimitError, OptionError
from ..formats.tables.columns import roles_shown
from ..options import MEDIAN_TOTAL
from ..passes.budgets import OVERHEAD, too_little_memory
from ..passes.machine import Machine
from ..passes.medians import median_budget
from ..sizes import format_size
from . import covariance, gram, incremental, krylov
from .job import VECTOR_BYTES, Estimate, Problem, Solver, StreamSolver
from .krylov_sizes import on_samples_side

SOLVERS: dict[str, Solver] = {
    "covariance": covariance,
    "incremental": incremental,
    "gram": gram,
    "krylov": krylov,
}
CONTINUABLE_WIDTH = 4096  # up to here, "auto" gives a model that can be continued and merged


@dataclass(frozen=True, repr=False)
class Plan:
    """How a fit would run.

    Attributes
    ----------
    data : str
        The data's name.
    shape : tuple
        (n, d), where n is None while unknown.
    solver, reason : str
        The solver, and why.
    passes : float
        How many times the data is expected to be read.
    memory, ceiling : int
        An upper bound on the bytes that the fit adds to one process, and the `memory`
        option.
    workers : str
        What it would run on.
    refinement_memory : int
        What the extra pass takes that variances below 1e-9 of the largest need, if that is
        more than `memory`; else 0.
    columns : tuple of (str, str)
        For a table, which of its columns are features and which are ids.
    """

    data: str
    shape: tuple[int | None, int]
    solver: str
    reason: str
    passes: float
    memory: int
    ceiling: int
    workers: str
    refinement_memory: int = 0
    columns: tuple[tuple[str, str], ...] = ()

    def _rows(self) -> dict[str, str]:
        rows = "?" if self.shape[0] is None else f"{self.shape[0]:,}"
        memory = f"at most {format_size(self.memory)} (ceiling {format_size(self.ceiling)})"
        if self.refinement_memory:
            memory += f"; {format_size(self.refinement_memory)} if a variance is below 1e-9 λ₁"
        return {
            "data": f"{self.data} ({rows} × {self.shape[1]:,})",
            **dict(self.columns),
            "solver": f"{self.solver}, because {self.reason}",
            "passes": f"{'about ' * (self.solver == 'krylov')}{self.passes:g}",
            "memory": memory,
            "runs on": self.workers,
        }

    def __repr__(self) -> str:
        return "\n".join(f"{name:<8} {text}" for name, text in self._rows().items())

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align:left">{1}</{0}>'.format
        rows = (
            f"<tr>{cell('th', name)}{cell('td', escape(text))}</tr>"
            for name, text in self._rows().items()
        )
        return f"<table>{''.join(rows)}</table>"


def check_width(width: int, machine: Machine) -> None:
    """Refuse a width whose vectors alone would not fit, before any of them is built."""
    if (needed := OVERHEAD + VECTOR_BYTES * width) > machine.memory:
        raise too_little_memory(f"a model of {width:,} features", needed, machine.memory)


def check_solver(name: object) -> None:
    if not isinstance(name, str) or name not in ("auto", *SOLVERS):
        raise OptionError(f"solver={name!r} is not valid; give one of {('auto', *SOLVERS)}")


def _candidates(problem: Problem, asked: str) -> list[str]:
    """Data that can be read again never gets a truncating solver unasked."""
    check_solver(asked)
    names = list(SOLVERS) if asked == "auto" else [asked]
    if not problem.streamed:
        return [name for name in names if name == asked or not SOLVERS[name].truncates]
    names = [name for name in names if isinstance(SOLVERS[name], StreamSolver)]
    if problem.options.clip or not names:
        option = "clip" if problem.options.clip else f"solver={asked!r}"
        raise OptionError(
            f"{option} reads the data more than once, which a stream does not allow; use fit on a "
            "file or array"
        )
    return names


def _is_worth_a_covariance(problem: Problem) -> bool:
    """Whatever it costs, since it can be continued and loses nothing."""
    width = problem.width
    large_sketch = problem.streamed and 3 * incremental.sketch_size(problem.options, width) > width
    return width <= CONTINUABLE_WIDTH or large_sketch


def choose(problem: Problem, forced: str | None = None) -> tuple[Estimate, str]:
    """The solver for a file or a stream, and why."""
    asked = forced or problem.options.solver
    estimates: dict[str, Estimate] = {}
    refusals: dict[str, MemoryLimitError] = {}
    for name in _candidates(problem, asked):
        try:
            estimates[name] = SOLVERS[name].estimate(problem)
        except MemoryLimitError as error:
            refusals[name] = error
            continue
        except OptionError:
            if asked == name or (problem.streamed and not estimates):
                raise
            continue
        if asked == name:
            return estimates[name], "it was asked for"
        if name == "covariance" and _is_worth_a_covariance(problem):
            return estimates[name], "it is exact and can be continued"
    if not estimates:
        raise min(refusals.values(), key=lambda error: error.needed)
    best = min(estimates.values(), key=lambda estimate: estimate.seconds)
    others = [
        f"{e.solver} would take about {e.seconds / best.seconds:.2g} times as long"
        for e in estimates.values()
        if e is not best
    ]
    others += [f"{name} would need {format_size(error.needed)}" for name, error in refusals.items()]
    return best, " and ".join(others)


def rival_of(problem: Problem, chosen: Estimate) -> Estimate | None:
    """The fastest other solver that keeps to the plan's memory, if the choice was ours and rested
    on a guess of the number of steps."""
    if chosen.solver != "krylov" or problem.options.solver != "auto":
        return None
    within, found = replace(problem, machine=replace(problem.machine, memory=chosen.memory)), []
    for name in set(_candidates(problem, "auto")) - {chosen.solver}:
        with suppress(MemoryLimitError, OptionError):
            found.append(SOLVERS[name].estimate(within))
    found = [each for each in found if each.memory <= chosen.memory]
    return min(found, key=lambda each: (each.seconds, each.solver), default=None)


def plan_of(problem: Problem) -> Plan:
    estimate, reason = choose(problem)
    machine, budget, options = problem.machine, estimate.budget, problem.options
    threads = min(machine.cores, budget.lanes * budget.threads)
    workers = f"{threads} local thread{'s' * (threads > 1)}"
    if machine.client:
        workers = f"{machine.total_threads} threads of a Dask cluster"
    memory, fills = estimate.memory, options.missing == "mean" and not problem.streamed
    surveys = options.clip or fills or (options.scale and estimate.solver != "covariance")
    if not options.clip and (estimate.solver == "gram" or on_samples_side(estimate)):
        # A block of features finds its own scale, and fills its own gaps.
        surveys, fills = options.missing.startswith("drop"), False
    if surveys:
        memory = max(memory, problem.survey_budget(48 if fills else 8).memory)
    if medians := options.preprocess.count(MEDIAN_TOTAL):
        memory = max(memory, median_budget(problem.scan, machine).memory)
    refines = estimate.solver == "covariance" and not problem.streamed
    refinement = covariance.refinement_bytes(problem) if refines else 0
    # Few fits need it, so it counts only where it leaves the bound close to the usual truth.
    if refinement <= min(1.25 * memory, machine.memory):
        memory, refinement = max(memory, refinement), 0
    passes, data = estimate.passes + bool(options.clip) + fills + medians, problem.source
    solver, ceiling = estimate.solver, machine.memory
    columns = tuple(roles_shown(data.sample_labels[0], data.features).items())
    return Plan(
        data.name, data.shape, solver, reason, passes, memory, ceiling, workers, refinement, columns
    )
