"""What there is to run on: this process's cores and memory, or a cluster's."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import psutil
from threadpoolctl import LibController, ThreadpoolController

from ..options import RunOptions

if TYPE_CHECKING:
    from distributed import Client

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
WORKER_WAIT_SECONDS = 60


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's groups and all above them, in versions 1 and 2. Each one's limit holds.

    Dask's own look-ups would import all of Dask.
    """
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.is_file() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            mount = CGROUPS / controller if controllers else CGROUPS
            yield from (mount / group for group in (own, *own.parents))


def _numbers(group: Path, *names: str) -> list[float]:
    """The numbers in some limit files, with infinity for "max" and -1."""
    files = (group / name for name in names if os.access(group / name, os.R_OK))
    words = " ".join(file.read_text() for file in files).split()
    return [float(word) if word.isdigit() else float("inf") for word in words]


@cache
def total_memory() -> int:
    names = "memory.max", "memory.limit_in_bytes"
    limits = (limit for group in _cgroups("memory") for limit in _numbers(group, *names))
    return int(min([psutil.virtual_memory().total, *limits]))


@cache
def usable_cores() -> int:
    affinity = getattr(psutil.Process(), "cpu_affinity", None)
    cores = len(affinity()) if affinity else psutil.cpu_count() or 1
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    quotas = filter(None, (_numbers(group, *names) for group in _cgroups("cpu")))
    return max(1, round(min([cores, *(quota / period for quota, period in quotas)])))


@dataclass
class Machine:
    """`memory` and `cores` are this process's; the rest is the cluster's, if there is one."""

    memory: int
    cores: int
    client: Client | None = None
    worker_memory: int = 0
    worker_threads: int = 0  # of the worker with the least memory for each
    total_threads: int = 0

    @classmethod
    def of(cls, run: RunOptions, portable: bool) -> Machine:
        """Data that only this process can reach stays on local threads."""
        memory, cores = run.memory or total_memory() // 4, run.n_jobs or usable_cores()
        client = (_active_client() if run.client is None else run.client) if portable else None
        if not client:
            return cls(memory, cores)
        limits = _worker_limits(client) or _awaited_limits(client) or [(total_memory(), 1)]
        limit, threads = min(limits, key=lambda pair: pair[0] / pair[1])
        # Past 60% of its limit a worker starts to spill.
        ceiling = min(run.memory, int(0.6 * limit)) if run.memory else limit // 4
        return cls(memory, cores, client, ceiling, threads, sum(count for _, count in limits))


def _worker_limits(client: Client) -> list[tuple[int, int]]:
    """Each worker's memory and threads."""
    workers = client.scheduler_info(n_workers=-1)["workers"].values()
    return [(each["memory_limit"] or total_memory(), each["nthreads"]) for each in workers]


def _awaited_limits(client: Client) -> list[tuple[int, int]]:
    """An adaptive cluster starts a worker only once it has a task."""
    task = client.submit(int, pure=False)
    try:
        with suppress(TimeoutError):
            task.result(WORKER_WAIT_SECONDS)
        return _worker_limits(client)
    finally:
        task.cancel()


def _active_client() -> Client | None:
    if "distributed" not in sys.modules:
        return None
    import distributed

    with suppress(ValueError):
        distributed.get_worker()
        return None  # inside a task, waiting on the cluster could deadlock it
    with suppress(ValueError):
        return distributed.default_client()
    return None


class _BlasThreads:
    """The limit is process-wide, so overlapping passes share it and the last restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._wishes: list[int] = []
        self._original: list[tuple[LibController, int]] = []
        self._libraries: list[LibController] = []
        self._had_scipy: bool | None = None

    def _apply(self) -> None:
        for library, original in self._original:
            library.set_num_threads(min([original, *self._wishes]))
            # From threadpoolctl 3.8, OpenBLAS obeys only the first thread to ask until it lets go.
            if hasattr(library, "clear_controlling_thread"):
                library.clear_controlling_thread()

    def join(self) -> None:
        """For a new thread of a pass, since some libraries keep a limit for each thread."""
        with self._lock:
            self._apply()

    @contextmanager
    def __call__(self, threads: int) -> Iterator[None]:
        with self._lock:
            if not self._wishes:
                has_scipy = "scipy.linalg" in sys.modules  # which brings a BLAS of its own
                if has_scipy != self._had_scipy:
                    self._had_scipy = has_scipy
                    self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
                self._original = [(library, library.num_threads) for library in self._libraries]
            self._wishes.append(threads)
            self._apply()
        try:
            yield
        finally:
            with self._lock:
                self._wishes.remove(threads)
                self._apply()


blas_threads = _BlasThreads()
