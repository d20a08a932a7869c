"""The two tasks of every pass: folding a span, and merging two results."""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np

from ..errors import NotFoundError, ReadError, WriteError
from ..io.arrays import Tally
from ..io.parts import Limits
from ..io.source import Span
from ..kernels import blocks
from ..kernels.blocks import Block
from ..kernels.workspace import Workspace
from .machine import blas_threads
from .scans import FeatureScan, RowScan


class Fold(Protocol):
    def update(self, block: Block, space: Workspace) -> None: ...
    def finish(self, space: Workspace) -> None: ...
    def merge(self, other: Self) -> None: ...


@dataclass(frozen=True)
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


def _held_bytes(value: Any) -> int:
    if isinstance(value, np.ndarray):
        return value.nbytes
    if dataclasses.is_dataclass(value):
        value = list(vars(value).values())
    value = list(value.values()) if isinstance(value, dict) else value
    return sum(map(_held_bytes, value)) if isinstance(value, list | tuple) else 8


@dataclass(eq=False)
class Result:
    fold: Any
    tally: Tally
    rows: int = 0

    def __sizeof__(self) -> int:
        """Dask's scheduler decides from this which of two results to move."""
        return _held_bytes(self.fold)


@dataclass(eq=False)
class Cache:
    """Each span's first prepared blocks, kept between local passes, and the row that follows them."""

    room: int
    kept: dict[Any, tuple[list[Block], int]] = field(default_factory=dict)

    def through(
        self, scan: RowScan, span: Span, read: Callable[[Span], Iterator[Block]]
    ) -> Iterator[Block]:
        if self.kept and next(iter(self.kept))[0] is not scan:
            self.kept.clear()
        if (scan, span) in self.kept:
            held, resume = self.kept[scan, span]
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
        self.kept[scan, span] = held, resume


@dataclass(eq=False, repr=False)
class Work:
    """Everything that a pass's tasks share. `on_block` and `cache` exist only on local threads."""

    scan: RowScan | FeatureScan
    make: Callable[[], Fold]
    budget: Budget
    on_block: Callable[[int], None] | None = None
    cache: Cache | None = None


def fold_span(work: Work, span: Span, *inputs: Any) -> Result:
    result = Result(work.make(), Tally())
    space = Workspace(work.budget.threads, work.budget.compiled)

    def read(span: Span) -> Iterator[Block]:
        return work.scan.blocks(span, work.budget.limits, space, result.tally, inputs)

    cached = work.cache and isinstance(work.scan, RowScan)
    stream: Any = work.cache.through(work.scan, span, read) if cached else read(span)  # type: ignore[union-attr, arg-type]
    try:
        for block in stream:
            result.fold.update(block, space)
            result.rows += len(block)
            if work.on_block:
                work.on_block(len(block))
    finally:
        stream.close()  # now, and not when a traceback lets go of it: it holds files open
    result.fold.finish(space)
    return result


def merge(first: Result, second: Result) -> Result:
    first.fold.merge(second.fold)
    first.tally.add(second.tally)
    first.rows += second.rows
    return first


def fold_span_on_worker(work: Work, span: Span, *inputs: Any) -> Result:
    from distributed import get_worker

    try:
        with blas_threads(1):
            return fold_span(work, span, *inputs)
    except (NotFoundError, ReadError, WriteError) as error:
        raise type(error)(f"{error} (on the worker {get_worker().address})") from None


def merge_on_worker(first: Result, second: Result) -> Result:
    """On a copy: a task that changed its input would count it twice when it is run again."""
    with blas_threads(1):
        return merge(copy.deepcopy(first), second)


def count_rows(result: Result) -> int:
    return result.rows
