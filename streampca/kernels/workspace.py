"""The reused buffers and helper threads of one task."""

import math
import mmap
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import numpy as np
from numpy.typing import DTypeLike

from .processor import vector_bytes

Array = np.ndarray
CACHE_LINE = 64
MAPPED_BYTES = 2**22


def _on_a_cache_line(raw: Array) -> Array:
    start = -raw.__array_interface__["data"][0] % CACHE_LINE
    return raw[start : start + len(raw) - CACHE_LINE]


def aligned(shape: Sequence[int], dtype: DTypeLike = np.float64) -> Array:
    """Zeros that start on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, _on_a_cache_line(np.zeros(size + CACHE_LINE, np.uint8)))


def _returnable(size: int) -> Array:
    """Bytes that go back to the system when they are dropped.

    malloc would keep them in the thread's arena, where the next pass's threads may not look.
    """
    if size < MAPPED_BYTES:
        return _on_a_cache_line(np.empty(size + CACHE_LINE, np.uint8))
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with suppress(AttributeError, OSError):  # where there are no huge pages
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """Threads are started as they are needed, and kept. A forked process has none of them."""
    return ThreadPoolExecutor(2**16, "streampca-helper")


class Workspace:
    """Buffers that outlive a block, so that a pass touches no fresh pages, and `threads` helpers.

    `compiled` says that the job is large enough to repay loading numba. It follows from the
    job's size alone, so the same call always takes the same route and gives the same bits.
    `seed` differs between the tasks of a pass, for those that draw random numbers.
    """

    def __init__(self, threads: int = 1, compiled: bool = False, seed: int = 0) -> None:
        self.threads, self.seed = threads, seed
        self.compiled = compiled
        self._buffers: dict[str, Array] = {}
        self._helpers: list[Workspace] = []
        self._inner: Workspace | None = None

    def __reduce__(self) -> tuple[type, tuple[int, bool]]:
        return Workspace, (self.threads, self.compiled)

    @property
    def tiled(self) -> bool:
        """Whether dense products use our own tiles instead of BLAS."""
        return self.compiled and bool(vector_bytes())

    @property
    def inner(self) -> Workspace:
        """Separate buffers, for work on values that lie in these."""
        inner = self._inner = self._inner or Workspace()
        inner.threads, inner.compiled, inner.seed = self.threads, self.compiled, self.seed
        return inner

    def buffer(self, name: str, shape: Sequence[int], dtype: DTypeLike = np.float64) -> Array:
        """An array with arbitrary contents, valid until `name` is asked for again."""
        try:
            return np.ndarray(shape, dtype, self._buffers[name])
        except KeyError, TypeError:  # there is none yet, or it is too small
            self._buffers.pop(name, None)
        self._buffers[name] = _returnable(math.prod(shape) * np.dtype(dtype).itemsize)
        return np.ndarray(shape, dtype, self._buffers[name])

    def share[T](self, work: Callable[[Workspace, int, int], T], most: int) -> list[T]:
        """Call `work(workspace, member, members)` on each of at most `most` threads."""
        members = max(1, min(self.threads, most))
        if members == 1:
            return [work(self, 0, 1)]
        while len(self._helpers) < members:
            self._helpers.append(Workspace())
        for helper in self._helpers:
            helper.compiled = self.compiled
        busy, over = [threading.Lock() for _ in range(members)], False

        def help_as(member: int) -> T:
            with busy[member]:
                if over:
                    raise CancelledError
                return work(self._helpers[member], member, members)

        try:
            others = [_pool(os.getpid()).submit(help_as, each) for each in range(1, members)]
            return [work(self._helpers[0], 0, members), *(other.result() for other in others)]
        finally:
            over = True  # wherever Ctrl-C came, no helper may write to a buffer after this call
            for lock in busy:
                lock.acquire()
                lock.release()


def quiet() -> np.errstate:
    """Silence NumPy's overflow warnings where the result is checked afterwards."""
    return np.errstate(over="ignore", invalid="ignore", under="ignore")
