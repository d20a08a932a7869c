"""A pass as a Dask graph, and running it on threads or on a cluster."""

import threading
import uuid
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING

from ..sources.source import Span
from . import tasks
from .machine import blas_threads
from .tasks import Result, Work

if TYPE_CHECKING:
    from distributed import Client

MOST_REPORTS = 1024  # of progress from a cluster, in one graph


def build_graph(work: Work, spans: Sequence[Span], on_workers: bool) -> tuple[dict, Hashable, list]:
    """The graph, the key of its result, and on workers the keys that count finished rows.

    The tree is fixed, so the sums are too. The name is new each time, or Dask would reuse an old
    result after the file had changed.
    """
    from dask.optimization import cull
    from dask.task_spec import DataNode, Task, TaskRef

    fold = tasks.fold_span_on_worker if on_workers else tasks.fold_span
    merge = tasks.merge_on_worker if on_workers else tasks.merge
    token, kinds = uuid.uuid4().hex, ("work", "fold", "merge", "rows")
    shared, folds, merges, counts = (f"streampca-{kind}-{token}" for kind in kinds)
    inputs = [work.scan.inputs(span) for span in spans]
    graph, _ = cull(work.scan.walked.graph(), inputs)
    graph[shared], common = DataNode(shared, work), TaskRef(shared)

    def add(key: Hashable, function: Callable, *arguments: object) -> TaskRef:
        graph[key] = Task(key, function, *arguments)
        return TaskRef(key)

    arguments = [(common, span, *map(TaskRef, inputs[at])) for at, span in enumerate(spans)]
    level = [add((folds, at), fold, *each) for at, each in enumerate(arguments)]
    reports: list[Hashable] = []
    while True:
        # Futures for the summaries themselves would keep every one of them in memory.
        if on_workers and not reports and len(level) <= MOST_REPORTS:
            reports = [add((counts, at), tasks.count_rows, ref).key for at, ref in enumerate(level)]
        if len(level) == 1:
            return graph, level[0].key, reports
        pairs = zip(level[::2], level[1::2], strict=False)
        merged = [add((merges, len(graph)), merge, *pair) for pair in pairs]
        level = merged + level[2 * len(merged) :]


def run_on_threads(work: Work, spans: Sequence[Span], advance: Callable[[int], None]) -> Result:
    if len(spans) == 1 and not work.scan.inputs(spans[0]):  # one task needs no scheduler
        work.on_block = advance
        with blas_threads(work.budget.threads) if work.budget.large else nullcontext():
            return tasks.fold_span(work, spans[0])
    stopped = threading.Event()

    def on_block(rows: int) -> None:
        if stopped.is_set():
            raise CancelledError
        advance(rows)

    work = replace(work, on_block=on_block)
    from dask.threaded import get

    graph, root, _ = build_graph(work, spans, on_workers=False)
    pool = ThreadPoolExecutor(work.budget.lanes, initializer=blas_threads.join)
    with blas_threads(work.budget.threads), pool, ThreadPoolExecutor(1) as scheduler:
        try:
            # Once Polars has set its signal handler, Ctrl-C ends only a wait that has a limit.
            return scheduler.submit(get, graph, root, pool=pool).result(threading.TIMEOUT_MAX)
        finally:
            stopped.set()  # after Ctrl-C or an error, the other tasks end at their next block


def run_on_cluster(
    client: Client, work: Work, spans: Sequence[Span], advance: Callable[[int], None]
) -> Result:
    from distributed import as_completed

    graph, root, reports = build_graph(work, spans, on_workers=True)
    result, *counts = futures = client.get(graph, [root, *reports], sync=False)
    try:
        for count, rows in as_completed(counts, loop=client.loop, with_results=True):
            if count.cancelled():  # the result's future says why
                break
            advance(rows)
            count.release()
        return result.result()
    finally:
        client.cancel(futures)
