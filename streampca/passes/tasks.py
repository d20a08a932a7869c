"""The two tasks of every pass: folding a span, and merging two results."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np

from ..errors import NotFoundError, ReadError, WriteError
from ..kernels import blocks
from ..kernels.blocks import Block, Blocks
from ..kernels.workspace import Workspace
from ..sources.scans import FeatureScan, RowScan
from ..sources.source import Span
from ..storage.arrays import ReadCounts
from ..storage.checksums import Checksums
from ..storage.parts import Limits
from .machine import blas_threads

if TYPE_CHECKING:
    from distributed import Worker


class Fold(Protocol):
    def update(self, block: Block, space: Workspace) -> None: ...
    def finish(self, space: Workspace) -> None: ...
    def merge(self, other: Self) -> None: ...


@dataclass
class Budget:
    """`lanes` tasks run at once, with `threads` threads each, over `spans` spans in all."""

    lanes: int
    threads: int
    spans: int
    limits: Limits
    compiled: bool
    memory: int = 0  # that a pass takes in one process
    state_bytes: int = 0  # of one task's result
    cache_bytes: int = 0
    large: bool = False  # whether the job is worth float32 and a warm start, compiled or not


def _held_bytes(value: object) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    if dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    value = list(value.values()) if isinstance(value, dict) else value
    return sum(map(_held_bytes, value)) if isinstance(value, list | tuple) else 8


@dataclass(eq=False)
class Result:
    fold: Any
    tally: ReadCounts
    rows: int = 0

    def __sizeof__(self) -> int:
        """Dask's scheduler decides from this which of two results to move."""
        return _held_bytes(self.fold)


@dataclass(eq=False)
class Cache:
    """Keeps `room` bytes of each span's first blocks between local passes, and where they end."""

    scan: RowScan
    room: int
    kept: dict[Span, tuple[list[Block], int]] = field(default_factory=dict)

    def through(self, span: Span, read: Callable[[Span], Blocks]) -> Blocks:
        if span in self.kept:
            held, resume = self.kept[span]
            yield from held
            yield from read((resume, span[1])) if resume < span[1] else ()
            return
        held, room, resume = [], self.room, span[1]
        for block in read(span):
            room -= blocks.nbytes(block.data)
            if room >= 0:
                held.append(replace(block, data=block.data.copy()))
            elif resume == span[1]:
                resume = block.offset + int(block.rows[0])
            yield block
        self.kept[span] = held, resume


@dataclass(eq=False, repr=False)
class Work:
    """Everything that a pass's tasks share. `on_block` and `cache` stay in their process."""

    scan: RowScan | FeatureScan
    make: Callable[[], Fold]
    budget: Budget
    on_block: Callable[[int], None] | None = None
    cache: Cache | None = None
    compared: bool = False  # with other passes, by the checksums of what it reads


def fold_span(work: Work, span: Span, *inputs: object) -> Result:
    result = Result(work.make(), ReadCounts(checksums=Checksums() if work.compared else None))
    space = Workspace(work.budget.threads, work.budget.compiled, seed=span[0])

    def read(span: Span) -> Blocks:
        return work.scan.blocks(span, work.budget.limits, space, result.tally, inputs)

    with closing(work.cache.through(span, read) if work.cache else read(span)) as stream:
        for block in stream:
            result.fold.update(block, space)
            result.rows += len(block)
            if work.on_block:
                work.on_block(len(block))
    result.fold.finish(space)
    return result


def merge(first: Result, second: Result) -> Result:
    first.fold.merge(second.fold)
    first.tally.add(second.tally)
    first.rows += second.rows
    return first


@contextmanager
def _on_worker() -> Iterator[Worker]:
    """A worker runs a task on each of its threads, so each gets one BLAS thread."""
    from distributed import get_worker

    worker = get_worker()
    try:
        with blas_threads(1):
            yield worker
    except (NotFoundError, ReadError, WriteError) as error:
        raise type(error)(f"{error} (on the worker {worker.address})") from None


def fold_span_on_worker(work: Work, span: Span, *inputs: object) -> Result:
    from distributed import Reschedule

    with _on_worker() as worker:
        task = worker.state.tasks[worker.get_current_task()]

        def stop_if_cancelled(rows: int) -> None:
            if task.state == "cancelled":  # Dask would let a long span run to its end
                raise Reschedule

        return fold_span(replace(work, on_block=stop_if_cancelled), span, *inputs)


def merge_on_worker(first: Result, second: Result) -> Result:
    """On a copy: a task that changed its input would count it twice when it is run again."""
    with _on_worker():
        return merge(copy.deepcopy(first), second)


def count_rows(result: Result) -> int:
    return result.rows
