"""How the Gram solver reads features, and what that costs."""

from contextlib import suppress
from dataclasses import replace

from ..errors import MemoryLimitError, OptionError
from ..kernels import dense
from ..passes.budgets import Demand, choose_budget, decodings, too_little_memory
from ..passes.layouts import has_packed_calls
from ..passes.tasks import Budget
from ..sizes import ceil_div, round_up
from ..sources.lazy import LazySource
from ..sources.scans import RowScan
from ..sources.source import Source
from ..storage.parts import Limits
from . import covariance
from . import job as costs
from .job import Estimate, Problem, eigen_seconds

REMOVAL_BYTES = 32  # for each value of a block whose groups and covariates are fitted


def transposed_source(problem: Problem) -> Source | None:
    source, chosen = problem.source, problem.features.chosen
    if problem.scan.steps.needs_whole_rows or len(source.parts) > 1:
        return None
    return source.transposed() if chosen is None else source.transposed().select(chosen)


def estimate(problem: Problem) -> Estimate:
    rows, width, count = problem.rows, problem.width, problem.count
    source, machine = problem.source, problem.machine
    if source.shape[0] is None:
        raise OptionError(
            'solver="gram" needs the number of rows; call the Dask array\'s compute_chunk_sizes()'
        )
    results = 8 * width * (round_up(count, 8) + 4) + 2 * problem.effects_bytes
    work = rows**2 * width
    demand = Demand(
        seconds=work * costs.BLAS_PRODUCT + 4 * costs.SWEEP * rows * width,
        state=8 * rows**2,
        scratch=covariance.scratch_bytes(rows),
        per_value=20
        + 24 * (problem.options.missing == "mean" or has_packed_calls(source))
        + REMOVAL_BYTES * bool(problem.scan.design),
        shared=results,
        solve=max(covariance.solve_bytes(rows, count, 0), 4 * results + problem.model_bytes // 2),
    )
    what = f"the gram solver, for {rows:,} samples of {width:,} features,"
    routes = []
    if transposed := transposed_source(problem):
        with suppress(MemoryLimitError):
            budget = choose_budget(RowScan(transposed), demand, machine, what)
            routes.append((decodings(RowScan(transposed), budget), budget, (0, 0)))
    if not routes or routes[0][0] > 1:
        try:
            routes.append(_gathering(problem, demand, what))
        except MemoryLimitError:
            if not routes:
                raise
    times, budget, sizes = min(routes, key=lambda route: route[0])
    seconds = 2 * times * source.seconds_per_pass + work * costs.FLOAT32_PRODUCT
    seconds += eigen_seconds(rows, count, machine.cores) + 7 * costs.SWEEP * rows * width
    seconds += width * count * (2 * rows + 12 * count) * costs.BLAS_PRODUCT  # the loadings
    surveys = problem.scan.steps.poisson
    return Estimate(
        "gram", budget, 2 * times + surveys, seconds, demand.peak(budget), sizes, 2 + surveys
    )


def _gathering(
    problem: Problem, demand: Demand, what: str
) -> tuple[float, Budget, tuple[int, int]]:
    """Bands of features as large as memory allows, each gathered by a read of all the rows."""
    rows, width, source, machine = problem.rows, problem.width, problem.source, problem.machine
    block = min(width, max(dense.SLAB_ROWS, 2**19 // rows))
    whole = source.stored_values * source.dtype.itemsize if isinstance(source, LazySource) else 0
    scratch = demand.scratch + int(demand.per_value) * block * rows + whole
    demand = replace(demand, scratch=scratch, per_value=0, rows=1, single_lane=True)
    budget = choose_budget(problem.scan, demand, machine, what)
    lanes = machine.total_threads if machine.client and not whole else 1
    ceiling = machine.worker_memory if machine.client else machine.memory
    sharers = machine.worker_threads if machine.client else 1
    each = rows * (8 if problem.scan.steps.changes_values else source.dtype.itemsize)
    band, least = min(width, (ceiling - budget.memory) // sharers // each), max(block, width // 64)
    if band < min(width, least):
        raise too_little_memory(what, budget.memory + sharers * each * least, ceiling)
    bands = ceil_div(width, band)
    band, lanes = ceil_div(width, bands), min(lanes, bands)
    limits, memory = Limits(block, band), budget.memory + sharers * each * band
    gathering = replace(budget, lanes=lanes, spans=lanes, limits=limits, memory=memory)
    return bands * decodings(problem.scan, budget), gathering, budget.limits
