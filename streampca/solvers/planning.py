"""Choosing a solver from shape, k, sparsity, layout and memory."""

from dataclasses import dataclass
from html import escape

from ..errors import MemoryLimitError, OptionError
from ..options import ModelOptions
from ..passes.budgets import OVERHEAD, too_little_memory
from ..passes.machine import Machine
from ..sizes import format_size
from . import covariance, gram, incremental, krylov
from .job import VECTOR_BYTES, Estimate, Problem

SOLVERS = {"covariance": covariance, "incremental": incremental, "krylov": krylov, "gram": gram}
CONTINUABLE_WIDTH = 4096  # up to here, "auto" gives a model that can be continued and merged


@dataclass(frozen=True, repr=False)
class Plan:
    """How a fit would run.

    Attributes
    ----------
    solver, reason : the solver, and why
    passes : how many times the data is expected to be read
    memory : an upper bound, in bytes, on what the fit adds to one process
    ceiling : the `memory` option, in bytes
    refinement_memory : what the extra pass takes that variances below 1e-9 of the largest need,
        if that is more than `memory`; else 0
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

    def _rows(self) -> dict[str, str]:
        rows = "?" if self.shape[0] is None else f"{self.shape[0]:,}"
        memory = f"at most {format_size(self.memory)} (ceiling {format_size(self.ceiling)})"
        if self.refinement_memory:
            memory += f"; {format_size(self.refinement_memory)} if a variance is below 1e-9 λ₁"
        return {
            "data": f"{self.data} ({rows} × {self.shape[1]:,})",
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


def choose(problem: Problem, forced: str | None = None) -> tuple[Estimate, str]:
    """The solver for data that can be read again, and why. Never a truncating one, unasked."""
    solver = forced or problem.options.solver
    if solver != "auto":
        return SOLVERS[solver].estimate(problem), "it was asked for"
    estimates: dict[str, Estimate] = {}
    refusals: dict[str, MemoryLimitError] = {}
    for name in ("covariance", "gram", "krylov"):
        try:
            estimates[name] = SOLVERS[name].estimate(problem)
        except MemoryLimitError as error:
            refusals[name] = error
        except OptionError:
            continue
        if "covariance" in estimates and problem.width <= CONTINUABLE_WIDTH:
            reason = f"with at most {CONTINUABLE_WIDTH} features it is exact and can be continued"
            return estimates["covariance"], reason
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


def choose_for_stream(options: ModelOptions, width: int, machine: Machine) -> tuple[str, str, int]:
    """The solver for data that is read once, the reason, and the memory that it takes."""
    if options.solver in ("krylov", "gram") or options.clip:
        option = "clip" if options.clip else f"solver={options.solver!r}"
        raise OptionError(
            f"{option} reads the data more than once, which a stream does not allow; use fit on a "
            "file or array"
        )
    size = incremental.sketch_size(options, width)
    count = width if options.share else options.count(width)
    model = VECTOR_BYTES * width + 24 * width * min(count, size)
    # Each state has a draft beside it, which takes the next batch.
    exact = OVERHEAD + 2 * 8 * width**2 + covariance.scratch_bytes(width, machine.cores)
    exact += covariance.solve_bytes(width, count, model)
    sketched = OVERHEAD + 5 * incremental.state_bytes(size, width) // 2 + model
    preferred = width <= CONTINUABLE_WIDTH or options.scale or 3 * size > width
    solver: str
    if options.solver != "auto":
        solver, reason = options.solver, "it was asked for"
    elif (preferred and exact <= machine.memory) or exact < sketched:
        solver, reason = "covariance", "it is exact and can be continued"
    else:
        solver = "incremental"
        reason = f"the data is read once, and a covariance would take {format_size(exact)}"
    if solver == "incremental" and options.scale and size < width:
        raise OptionError(
            f"scale=True cannot be right on a stream that is truncated to sketch_size={size} of "
            f"{width} features: the scale is known only at the end, and a truncated SVD cannot be "
            "rescaled. Fit a file, or pass feature_factor=1/std from streampca.stats, or allow "
            f"the covariance its {format_size(exact)}"
        )
    needed = exact if solver == "covariance" else sketched
    if needed > machine.memory:
        what = f"the {solver} solver, for a stream of {width:,} features,"
        raise too_little_memory(what, needed, machine.memory)
    return solver, reason, needed


def describe(problem: Problem, estimate: Estimate, reason: str) -> Plan:
    machine, budget, options = problem.machine, estimate.budget, problem.options
    threads = min(machine.cores, budget.lanes * budget.threads)
    workers = f"{threads} local thread{'s' * (threads > 1)}"
    if machine.client:
        workers = f"{machine.total_threads} threads of a Dask cluster"
    memory, fills = estimate.memory, options.missing == "mean"
    if options.clip or fills or (options.scale and estimate.solver != "covariance"):
        memory = max(memory, problem.survey_budget(48 if fills else 8).memory)
    refinement = covariance.refinement_bytes(problem) if estimate.solver == "covariance" else 0
    # Few fits need it, so it counts only where it leaves the bound close to the usual truth.
    if refinement <= min(1.25 * memory, machine.memory):
        memory, refinement = max(memory, refinement), 0
    passes, source = estimate.passes + bool(options.clip) + fills, problem.source
    return Plan(
        source.name,
        source.shape,
        estimate.solver,
        reason,
        passes,
        memory,
        machine.memory,
        workers,
        refinement,
    )
