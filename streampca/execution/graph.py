"""A pass as a Dask graph, and running it on threads or on a cluster."""

import threading
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from ..io.source import Span
from . import tasks
from .machine import blas_threads
from .tasks import Result, Work

Graph = dict[Any, Any]


def build_graph(
    work: Work, spans: Sequence[Span], on_workers: bool
) -> tuple[Graph, list[Any], Any]:
    """The graph, the keys of its spans, and the key of the result.

    The tree is fixed, so the sums are too. The name is new each time, or Dask would reuse an old
    result after the file had changed.
    """
    from dask.task_spec import DataNode, Task, TaskRef

    fold, merge = (
        (tasks.fold_span_on_worker, tasks.merge_on_worker)
        if on_workers
        else (tasks.fold_span, tasks.merge)
    )
    token = uuid.uuid4().hex
    shared = f"streampca-work-{token}"
    graph = work.scan.walked.graph()
    graph[shared] = DataNode(shared, work)
    level: list[Any] = [(f"streampca-fold-{token}", at) for at in range(len(spans))]
    for key, span in zip(level, spans, strict=True):
        graph[key] = Task(key, fold, TaskRef(shared), span, *map(TaskRef, work.scan.inputs(span)))
    leaves, depth = level, 0
    while len(level) > 1:
        depth += 1
        merged = [(f"streampca-merge-{token}", depth, at) for at in range(len(level) // 2)]
        for key, first, second in zip(merged, level[::2], level[1::2], strict=False):
            graph[key] = Task(key, merge, TaskRef(first), TaskRef(second))
        level = merged + level[2 * len(merged) :]
    return graph, leaves, level[0]


def run_on_threads(work: Work, spans: Sequence[Span], advance: Callable[[int], None]) -> Result:
    stopped = threading.Event()

    def on_block(rows: int) -> None:
        if stopped.is_set():
            raise CancelledError
        advance(rows)

    work = replace(work, on_block=on_block)
    if len(spans) == 1 and not work.scan.inputs(spans[0]):  # one task needs no scheduler
        with blas_threads(work.budget.threads) if work.budget.compiled else nullcontext():
            return tasks.fold_span(work, spans[0])
    from dask.threaded import get

    graph, _, root = build_graph(work, spans, on_workers=False)
    with blas_threads(work.budget.threads), ThreadPoolExecutor(work.budget.lanes) as pool:
        try:
            return get(graph, root, pool=pool)
        finally:
            stopped.set()  # after Ctrl-C or an error, the other tasks end at their next block


def run_on_cluster(
    client: Any, work: Work, spans: Sequence[Span], advance: Callable[[int], None]
) -> Result:
    from dask.task_spec import Task, TaskRef
    from distributed import as_completed

    graph, leaves, root = build_graph(work, spans, on_workers=True)
    # Futures for the spans themselves would keep every summary in memory.
    counts = [(f"{name}-rows", at) for name, at in leaves]
    graph.update(
        {
            key: Task(key, tasks.count_rows, TaskRef(leaf))
            for key, leaf in zip(counts, leaves, strict=True)
        }
    )
    futures = client.get(graph, [root, *counts], sync=False)
    try:
        for future, rows in as_completed(futures[1:], loop=client.loop, with_results=True):
            advance(rows)
            future.release()
        return futures[0].result()
    finally:
        client.cancel(futures)
