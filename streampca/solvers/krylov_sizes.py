"""The Krylov solver's block and basis sizes, and what they cost."""

from dataclasses import replace

from ..errors import MemoryLimitError
from ..kernels.processor import vector_bytes
from ..passes.budgets import NUMBA_BYTES, Demand, decodings, with_cache
from ..passes.tasks import Budget
from ..sizes import round_up
from . import job as costs
from .job import Estimate, Problem

EXPECTED_STEPS = 5


def needs_survey(problem: Problem) -> bool:
    """The operator must be the same in every step, so its scale and features must be known."""
    options = problem.options
    return not options.clip and bool(options.scale or options.missing == "drop_features")


def _demand(problem: Problem, block: int, capacity: int) -> Demand:
    width, source = problem.width, problem.source
    one = 8 * width * block
    held = 8 * width * capacity + 24 * capacity**2 + costs.VECTOR_BYTES * width
    flops = EXPECTED_STEPS * 4 * problem.values * block * (4 if source.sparse else 1)
    roomy = problem.values > 10**8 and problem.machine.memory >= 2 * NUMBA_BYTES
    tiled = roomy and bool(vector_bytes())  # BLAS returns each product anew
    return Demand(
        seconds=flops * costs.BLAS_PRODUCT,
        state=one + 32 * width,
        scratch=(one // 2 if tiled else 2 * one) + 64 * width,
        per_value=12,
        tiled=True,
        per_row=24 * block,
        shared=held + 2 * one,
        solve=held + max(4 * one, one + problem.model_bytes + 8 * width * problem.count),
    )


def _seconds(problem: Problem, block: int, capacity: int, budget: Budget) -> float:
    source, width = problem.source, problem.width
    products = 4 * problem.values * block * costs.FLOAT32_PRODUCT * (8 if source.sparse else 1.4)
    orthogonalising = width * block * (24 * block * costs.BLAS_PRODUCT + 30 * costs.SWEEP)
    step = products + 0.6 * costs.SWEEP * problem.values + orthogonalising
    # A basis that must be restarted after every step converges about half as fast.
    steps = EXPECTED_STEPS * (2 if capacity < min(width, 3 * block) else 1)
    cached = min(1, budget.cache_bytes / (1 + source.stored_values * source.dtype.itemsize))
    reads = (steps - (steps - 1) * cached) * decodings(problem.scan, budget)
    return steps * step + reads * source.seconds_per_pass


def _estimate(problem: Problem, block: int, capacity: int) -> Estimate:
    machine, demand = problem.machine, _demand(problem, block, capacity)
    budget = problem.budget(demand, "krylov")
    if problem.source.parts and not machine.client:  # each span's result is a whole block
        budget = replace(budget, spans=budget.lanes)
    memory = demand.peak(budget)
    spare = replace(machine, memory=machine.memory - (memory - budget.memory))
    budget, decodes = with_cache(budget, problem.scan, spare), decodings(problem.scan, budget)
    steps = EXPECTED_STEPS + needs_survey(problem)
    seconds, memory = _seconds(problem, block, capacity, budget), memory + budget.cache_bytes
    return Estimate("krylov", budget, steps * decodes, seconds, memory, (block, capacity), steps)


def estimate(problem: Problem) -> Estimate:
    """The roomiest block and basis that fit without slowing the passes."""
    count, width = problem.count, problem.width
    ample = min(width, round_up(count + min(max(2 * count, 12), 36), 16))
    lean = min(width, round_up(count + 4, 16))
    found: list[Estimate] = []
    for block, blocks in ((ample, 8), (ample, 4), (ample, 3), (lean, 3), (lean, 2)):
        try:
            found.append(_estimate(problem, block, min(width, block * blocks)))
        except MemoryLimitError:
            if blocks == 2 and not found:
                raise

    def slowness(each: Estimate) -> tuple[float, ...]:
        budget, cramped = each.budget, each.sizes[1] < min(width, 4 * ample)
        threads = budget.lanes * budget.threads
        return each.passes, -threads, cramped, -budget.lanes, -budget.limits.block_rows

    return min(found, key=slowness)
