"""The Krylov solver's block and basis sizes, and what they cost."""

from contextlib import suppress
from dataclasses import replace

from ..errors import MemoryLimitError
from ..kernels.calls import EXPANDED_BYTES, PACKED_ROWS, PACKED_SCRATCH
from ..kernels.processor import vector_bytes
from ..passes.budgets import NUMBA_BYTES, Demand, choose_budget, decodings, with_cache
from ..passes.layouts import has_packed_calls, is_feature_major
from ..passes.tasks import Budget
from ..sizes import round_up
from ..sources.scans import RowScan
from . import job as costs
from .gram_folds import stays_packed
from .gram_sizes import REMOVAL_BYTES, transposed_source
from .job import Estimate, Problem

EXPECTED_STEPS = 5
ACROSS_STORAGE = costs.SWEEP  # for each value that a pass by rows reads of feature-major data
SHORT_RUNS = 6  # times that, where it is read from a flat file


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


def _orthogonalising(size: int, block: int) -> float:
    return size * block * (24 * block * costs.BLAS_PRODUCT + 30 * costs.SWEEP)


def _seconds(problem: Problem, block: int, capacity: int, budget: Budget) -> float:
    source, width = problem.source, problem.width
    products = 4 * problem.values * block * costs.FLOAT32_PRODUCT * (8 if source.sparse else 1.4)
    step = products + 0.6 * costs.SWEEP * problem.values + _orthogonalising(width, block)
    # Each block of rows walks several times over all the vectors and their products.
    step += problem.rows / budget.limits.block_rows * width * block * 4 * costs.SWEEP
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
    beyond_pass = demand.peak(budget) - budget.memory
    spare = replace(machine, memory=machine.memory - beyond_pass)
    budget, decodes = with_cache(budget, problem.scan, spare), decodings(problem.scan, budget)
    steps = EXPECTED_STEPS + needs_survey(problem)
    seconds, memory = _seconds(problem, block, capacity, budget), budget.memory + beyond_pass
    return Estimate("krylov", budget, steps * decodes, seconds, memory, (block, capacity), steps)


def _estimate_on_samples_side(problem: Problem, block: int, capacity: int) -> Estimate:
    rows, width, count, options = problem.rows, problem.width, problem.count, problem.options
    transposed, machine = transposed_source(problem), problem.machine
    assert transposed
    packed = has_packed_calls(problem.source) and stays_packed(options, bool(problem.scan.sides))
    one, loadings = 8 * rows * block, 8 * width * round_up(count, 16)
    held = 8 * rows * capacity + 24 * capacity**2 + 2 * costs.VECTOR_BYTES * width
    held += 3 * problem.effects_bytes
    labels = sum(array.index_bytes for array in problem.source.arrays)
    products = 4 * problem.values * block
    copies = 8 * (
        bool(options.preprocess) + bool(options.clip) + (problem.source.chosen is not None)
    )
    copies += REMOVAL_BYTES * bool(problem.scan.design)
    copies += EXPANDED_BYTES * has_packed_calls(problem.source)
    demand = Demand(
        seconds=EXPECTED_STEPS * (products * costs.BLAS_PRODUCT + 5 * costs.SWEEP * problem.values),
        state=one,
        scratch=PACKED_SCRATCH if packed else one,
        per_value=1 if packed else 12 + copies + 24 * (options.missing == "mean"),
        per_row=24 * block + 400,
        shared=held + max(2 * one, loadings),
        solve=labels + held + max(4 * one, 4 * loadings + problem.model_bytes // 2),
        rows=PACKED_ROWS if packed else 256,
        packed=packed,
    )
    what = f"the krylov solver, for {count} components of {rows:,} samples,"
    budget = choose_budget(RowScan(transposed), demand, machine, what)
    if not machine.client:
        budget = replace(budget, spans=budget.lanes)
    # The last pass, for the loadings, has one narrower product.
    steps, decodes = EXPECTED_STEPS + 1, decodings(RowScan(transposed), budget)
    step = 1.4 * products * costs.FLOAT32_PRODUCT + _orthogonalising(rows, block)
    reading = decodes * problem.source.seconds_per_pass
    reading += (0.1 if packed else 2.5) * costs.SWEEP * problem.values
    seconds = (steps - 0.7) * step + steps * reading
    sizes = block, capacity, True
    return Estimate("krylov", budget, steps * decodes, seconds, demand.peak(budget), sizes, steps)


def on_samples_side(estimate: Estimate) -> bool:
    return estimate.solver == "krylov" and len(estimate.sizes) > 2


def estimate(problem: Problem) -> Estimate:
    """On the side that is faster, which can be the samples' only along the storage."""
    source = problem.source
    if not (is_feature_major(source) and transposed_source(problem)):
        return estimate_for_side(problem, False)
    found = []
    with suppress(MemoryLimitError):
        by_rows = estimate_for_side(problem, False)
        flat = source.band_rows == 1 and not source.in_memory
        gathering = by_rows.steps * problem.values * ACROSS_STORAGE * (SHORT_RUNS if flat else 1)
        found.append(by_rows._replace(seconds=by_rows.seconds + gathering))
    with suppress(*[MemoryLimitError] * len(found)):
        found.append(estimate_for_side(problem, True))
    return min(found, key=lambda each: each.seconds)


def estimate_for_side(problem: Problem, samples_side: bool) -> Estimate:
    """The roomiest block and basis that fit without slowing the passes."""
    count, width = problem.count, problem.rows if samples_side else problem.width
    sized = _estimate_on_samples_side if samples_side else _estimate
    # Packed calls cost next to nothing to read, so more passes with fewer vectors are faster.
    packed = samples_side and has_packed_calls(problem.source)
    ample = min(width, round_up(count + (12 if packed else min(max(2 * count, 12), 36)), 16))
    lean = min(width, round_up(count + 4, 16))
    found: list[Estimate] = []
    choices = [(ample, 16)] * packed + [(ample, 8), (ample, 4), (ample, 3), (lean, 3), (lean, 2)]
    for block, blocks in choices:
        try:
            found.append(sized(problem, block, min(width, block * blocks)))
        except MemoryLimitError:
            if blocks == 2 and not found:
                raise

    def slowness(each: Estimate) -> tuple[float, ...]:
        budget, cramped = each.budget, each.sizes[1] < min(width, 4 * ample)
        threads = budget.lanes * budget.threads
        return each.passes, -threads, cramped, -budget.lanes, -budget.limits.block_rows

    return min(found, key=slowness)
