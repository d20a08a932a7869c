"""One contender on one workload, in a process of its own. Prints a line of JSON."""

import json
import os
import sys
import time
import warnings
from pathlib import Path

import numpy as np

from . import data
from .contenders import CONTENDERS
from .workloads import WORKLOADS


def peak_memory():
    """Peak resident bytes. `getrusage` would include the parent's from before the exec."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def evict(path):
    os.sync()
    for file in data.files_in(path):
        with open(file, "rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure(workload, path, contender, repeats, hopeless):
    """The first call includes lazy imports and is reported apart. A peer whose first call takes
    over `hopeless` seconds is not repeated."""
    notes = {}
    calls = (workload.job.contenders if workload.job else CONTENDERS)[contender](
        workload, path, notes
    )

    def timed(call):
        if workload.variant == "cold":
            evict(path)
        start = time.perf_counter()
        result = call()
        return time.perf_counter() - start, result

    first, result = timed(calls[0])
    times = [first]
    if first < hopeless:
        (seconds, result), best = min(
            ((timed(call), call) for call in calls), key=lambda pair: pair[0][0]
        )
        more = repeats - 1 if seconds > 0.05 else 50
        times = [seconds, *(timed(best)[0] for _ in range(more))]
    peak = peak_memory()
    found = np.ravel(result() if callable(result) else result)
    error = np.abs(found / data.reference(workload, path)[: len(found)] - 1).max()
    return {
        "seconds": float(np.median(times)),
        "runs": len(times),
        "first": first,
        "error": float(error),
        "peak": peak,
        **notes,
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    name, path, contender, *rest = sys.argv[1:]
    if contender == "floor":
        from .floor import floor

        print(json.dumps(floor(WORKLOADS[name], Path(path), rest[0])))
    else:
        print(
            json.dumps(
                measure(WORKLOADS[name], Path(path), contender, int(rest[0]), float(rest[1]))
            )
        )
