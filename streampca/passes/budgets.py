"""How many tasks to run at once, and how much each may read, under a memory ceiling."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from ..errors import MemoryLimitError
from ..kernels.dense import exact_float
from ..kernels.workspace import Workspace
from ..sizes import MB, ceil_div, format_size
from ..sources.lazy import LazySource
from ..sources.scans import RowScan
from ..storage.parts import Limits
from .machine import Machine
from .tasks import Budget

OVERHEAD = 8 * MB  # threads, Dask's bookkeeping and the allocator's slack
LANE_OVERHEAD = 2 * MB
BLOCK_BYTES = 2**22
MOST_BLOCK_ROWS = 2**17
REMOTE_BAND_BYTES = 2**25
SPARSE_BLOCK_ENTRIES = 700_000
SPARSE_ENTRY_BYTES = 20  # in the copies that centring and the products make
# The work, in seconds of one core, from which loading numba, or Dask and threads, is worth it.
COMPILED_WORK = 0.4
PARALLEL_WORK = 0.015
NUMBA_BYTES = 100 * MB  # an import, but one that would dwarf a tight ceiling
LARGE_STATE = 16 * MB
CACHE_COST = 1.2  # for each byte kept, since malloc cannot return what was freed between them
MERGE_SECONDS = 2e-8  # of work for each byte of state, below which another lane does not pay


@dataclass
class Demand:
    """What a fold needs besides its reading."""

    seconds: float  # of arithmetic, roughly, on one core and without the compiled kernels
    state: int = 0  # bytes of one task's result
    scratch: int = 0  # further bytes for each running task
    per_value: float = 12  # bytes for each value of a block
    per_row: int = 0
    shared: int = 0  # bytes held once in a process, throughout
    solve: int = 0  # the peak after the pass, in the client
    rows: int = 256  # in a block, for its products to be efficient
    single_lane: bool = False
    tiled: bool = False  # whether `per_value` is spared where our tiles do the products
    packed: bool = False  # whether blocks are packed calls, which take `per_value` alone

    def peak(self, budget: Budget) -> int:
        """The most memory at any time: during the pass, or in the solve after it."""
        return max(budget.memory, OVERHEAD + self.solve)


def too_little_memory(what: str, needed: float, ceiling: int, remedy: str = "") -> MemoryLimitError:
    # Rounded up, so that the size shown is enough.
    error = MemoryLimitError(
        f"{what} needs {format_size(1.006 * needed)}, and the memory ceiling is "
        f"{format_size(ceiling)}. Raise `memory`{remedy}"
    )
    error.needed = int(needed)
    return error


def _largest(low: int, high: int, fits: Callable[[int], bool]) -> int:
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if fits(middle) else (low, middle - 1)
    return low


class _Sizing:
    def __init__(self, scan: RowScan, demand: Demand, machine: Machine) -> None:
        self.scan, self.demand, self.machine = scan, demand, machine
        self.source = source = scan.source
        self.lazy = isinstance(source, LazySource)
        self.rows = max(1, source.stored_rows or 10**6)
        counted = source.sparse and not self.lazy
        self.row_values = max(1, source.stored_values // self.rows) if counted else source.shape[1]
        self.seconds = demand.seconds + source.seconds_per_pass
        self.large = self.seconds > COMPILED_WORK
        self.ceiling = machine.worker_memory if machine.client else machine.memory
        # Sparse products have no substitute in BLAS.
        self.compiled = self.large and (source.sparse or self.ceiling >= 2 * NUMBA_BYTES)
        # A cluster's workers may have other processors than this one.
        self.tiled = Workspace(compiled=self.compiled and not machine.client).tiled

    def block_rows(self) -> int:
        if self.source.sparse:
            rows = SPARSE_BLOCK_ENTRIES // self.row_values
        else:
            rows = BLOCK_BYTES // (self.row_values * (2 if self.tiled else 8))
        rows = min(rows, 2 * BLOCK_BYTES // max(1, self.demand.per_row), MOST_BLOCK_ROWS)
        return max(1, min(self.rows, max(rows, self.demand.rows)))

    def band_rows(self, block_rows: int) -> int:
        step = self.source.band_rows
        wanted = block_rows
        if self.source.remote:
            row_bytes = self.row_values * self.source.dtype.itemsize
            wanted = max(wanted, REMOTE_BAND_BYTES // row_bytes)
        return min(self.rows, max(step, wanted // step * step))

    def spans(self, lanes: int) -> int:
        if self.lazy:  # a task holds all of its chunks at once, so only small ones are grouped
            chunk_values = self.source.band_rows * self.row_values
            together = min(16, 4 * MB // chunk_values) if self.source.stored_rows else 1
            return max(1, self.source.extent[1] // max(1, together))
        if self.machine.client:
            return 4 * lanes
        # Several spans a lane even out their speeds, but each costs a start and a merge.
        affordable = int(self.seconds / lanes / (0.5 + 10 * MERGE_SECONDS * self.demand.state))
        several = lanes > 1 and self.demand.state < LARGE_STATE
        return lanes * (max(1, min(4, affordable)) if several else 1)

    def _block_bytes(self, rows: int) -> float:
        source, demand = self.source, self.demand
        if source.sparse:
            per_value: float = SPARSE_ENTRY_BYTES
        elif demand.packed:
            per_value = demand.per_value
        else:
            floats = source.dtype.kind == "f"
            gaps = (2 + max(4, source.dtype.itemsize)) * floats  # masks and a copy
            per_value = demand.per_value + gaps
            if demand.tiled and self.tiled:
                # Tiles read native floats in place, and other blocks through up to two copies.
                native = source.dtype in (np.float32, np.float64)
                per_value = gaps + (0 if native else 2 * exact_float(source.dtype).itemsize)
            per_value += source.dtype.itemsize * (source.chosen is not None)
            per_value += 16 * ("y" in self.scan.sides)
        per_value += self.scan.steps.bytes_per_value
        return rows * (self.row_values * per_value + demand.per_row + 48)

    def _lane_bytes(self, threads: int, limits: Limits) -> float:
        rows = limits.block_rows
        reading = self.source.read_bytes(limits, threads)
        for side in self.scan.sources[1:]:
            reading += side.read_bytes(Limits(rows, max(rows, side.band_rows)), 1)
            reading += 8 * rows * side.shape[1]
        helpers = LANE_OVERHEAD * (1 + threads // 2)
        return reading + self._block_bytes(rows) + self.demand.scratch + helpers

    def budget(self, lanes: int, threads: int, limits: Limits) -> Budget:
        demand, source, client = self.demand, self.source, self.machine.client
        spans = self.spans(lanes)
        running = self.machine.worker_threads if client else lanes
        # Results that wait for their partner in the merge tree.
        waiting = 2 if client else max(0, min(spans - lanes, math.ceil(math.log2(spans))))
        memory = OVERHEAD + demand.shared + (running + waiting) * demand.state
        memory += running * int(self._lane_bytes(threads, limits))
        memory += sum(array.index_bytes for array in source.arrays)
        memory += 2 * getattr(source.chosen, "nbytes", 0)
        compiled, large = self.compiled, self.large
        return Budget(lanes, threads, spans, limits, compiled, memory, demand.state, large=large)

    def teams(self) -> Iterator[tuple[int, int]]:
        """Ways to use the cores, as (lanes, threads), from the fastest to the leanest."""
        machine, source = self.machine, self.source
        if machine.client:
            yield machine.total_threads, 1
            return
        cores = machine.cores if self.seconds > PARALLEL_WORK or source.remote else 1
        bands = source.extent[1] if self.lazy else ceil_div(self.rows, source.band_rows)
        # Twice the tasks keep the cores busy while requests are on their way.
        most = 1 if self.demand.single_lane else min(cores * (1 + source.remote), max(1, bands))
        most = max(1, min(most, int(self.seconds / (MERGE_SECONDS * self.demand.state + 1e-9))))
        if bands < 4 * most and bands % most:  # a few large bands would leave cores idle
            most = max(lanes for lanes in range(1, most + 1) if bands % lanes == 0)
        while most >= 1:
            yield most, max(1, cores // most)
            most //= 2


def _one_block(scan: RowScan, demand: Demand, machine: Machine) -> Budget | None:
    """A little data in memory leaves nothing to choose, and choosing would be most of its cost."""
    source = scan.source
    small = source.stored_values <= BLOCK_BYTES // 8 and demand.seconds < PARALLEL_WORK
    if not (source.in_memory and small) or source.sparse:
        return None
    rows = max(1, source.stored_rows)
    memory = OVERHEAD + LANE_OVERHEAD + demand.shared + demand.state + demand.scratch
    memory += int(source.stored_values * (demand.per_value + scan.steps.bytes_per_value + 32))
    memory += rows * (demand.per_row + 48 + sum(32 * side.shape[1] for side in scan.sides.values()))
    budget = Budget(1, 1, 1, Limits(rows, rows), False, memory, demand.state)
    return budget if demand.peak(budget) <= machine.memory else None


def choose_budget(scan: RowScan, demand: Demand, machine: Machine, what: str) -> Budget:
    """The fastest way to make a pass that fits. Splitting bands is the last resort, since it
    decodes each chunk more than once."""
    if direct := _one_block(scan, demand, machine):
        return direct
    sizing = _Sizing(scan, demand, machine)
    ceiling = sizing.ceiling
    if OVERHEAD + demand.solve > machine.memory:
        raise too_little_memory(what, OVERHEAD + demand.solve, machine.memory)
    best = sizing.block_rows()
    teams = list(sizing.teams())
    lanes, threads = teams[-1]
    tries = [(team, max(1, best // shrink)) for team in teams for shrink in (1, 2, 4)]
    smaller = [max(1, best // 4**power) for power in range(1, 8)]
    tries += [((lanes, count), rows) for rows in smaller for count in (threads, 1)]
    for team, rows in tries:
        budget = sizing.budget(*team, Limits(rows, sizing.band_rows(rows)))
        if budget.memory <= ceiling:
            return budget
        if team == (lanes, threads) and rows <= 32 < scan.source.band_rows:
            break

    def split(band: int, threads: int) -> Budget:
        block_rows = max(1, min(best // 4, ceil_div(band, 8)))
        return sizing.budget(lanes, threads, Limits(block_rows, band))

    step = sizing.band_rows(1)
    least = ceil_div(step, 64)  # more decoding than this is no way to read a file
    fitting = [count for count in (threads, 1) if split(least, count).memory <= ceiling]
    if fitting:
        band = _largest(least, step, lambda band: split(band, fitting[0]).memory <= ceiling)
        return split(band, fitting[0])
    where = " on each worker" if machine.client else ""
    large_chunks = scan.source.read_bytes(Limits(1, least), 1) > ceiling / 4
    remedy = ", or store the data in smaller chunks" if large_chunks else ""
    needed = min(budget.memory, split(least, 1).memory)
    raise too_little_memory(what + where, needed, ceiling, remedy)


def decodings(scan: RowScan, budget: Budget) -> float:
    """How many times a pass decodes each chunk."""
    if isinstance(scan.source, LazySource):
        return 1
    times = ceil_div(scan.source.band_rows, budget.limits.band_rows)
    return times + (times > 1 and scan.source.sparse)  # which first counts each band's entries


def with_cache(budget: Budget, scan: RowScan, machine: Machine) -> Budget:
    """Spend spare memory on keeping blocks between passes, if they are costly to make again."""
    source = scan.source
    if machine.client or isinstance(source, LazySource) or decodings(scan, budget) > 1:
        return budget
    dense_bytes = 8 if scan.steps.bytes_per_value else source.dtype.itemsize
    size = source.stored_values * (12 if source.sparse else dense_bytes)
    compressed = source.seconds_per_pass > 4e-10 * size
    sparse_file = source.sparse and source.portable
    costly = compressed or sparse_file or source.remote or scan.steps.preprocess
    spare = machine.memory - budget.memory - NUMBA_BYTES * budget.compiled
    room = min(int(1.2 * size), int(spare / CACHE_COST))
    if not costly or room < size / 20:
        return budget
    return replace(budget, cache_bytes=room, memory=budget.memory + int(CACHE_COST * room))
