"""What a call finds around it: a container's limits, a read-only installation, a watcher."""

import numba
import numpy as np
import pytest
from storage_checks import sample

import streampca
from streampca.kernels.compiled import compiling
from streampca.passes import machine

VERSION_2 = {
    "own": "0::/job/step\n",
    "job/memory.max": "1000000\n",
    "job/step/memory.max": "max\n",
    "job/cpu.max": "50000 50000\n",
    "job/step/cpu.max": "max 100000\n",
}
VERSION_1 = {
    "own": "4:memory:/job/step\n2:cpu,cpuacct:/job\n0::/\n",
    "memory/memory.limit_in_bytes": "9223372036854771712\n",
    "memory/job/step/memory.limit_in_bytes": "1000000\n",
    "cpu/cpu.cfs_quota_us": "-1\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "cpu/job/cpu.cfs_quota_us": "200000\n",
    "cpu/job/cpu.cfs_period_us": "200000\n",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_the_tightest_of_nested_cgroups_holds(tmp_path, monkeypatch, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    assert machine.total_memory.__wrapped__() == 1_000_000
    assert machine.usable_cores.__wrapped__() == 1


def test_kernels_compile_where_no_cache_can_be_written(monkeypatch):
    def refuse(locator):
        raise PermissionError

    def double(x):
        return 2 * x

    monkeypatch.setattr(numba.core.caching._CacheLocator, "ensure_cache_path", refuse)
    with pytest.raises(RuntimeError, match="no locator"):
        numba.njit(cache=True)(double)
    assert compiling.kernel(double)(4) == 8


@pytest.mark.parametrize("options", [{"scale": True, "clip": 2}, {"missing": "mean"}], ids=str)
@pytest.mark.parametrize("solver", ["covariance", "gram", "krylov"])
def test_the_fraction_done_never_falls(options, solver):
    data, reports = sample(120, 100), []
    data[100, 3] = np.nan if "missing" in options else 0
    parts = np.split(data, 4)
    streampca.fit(parts, 3, solver=solver, progress=lambda *r: reports.append(r), **options)
    fractions = [done / total for done, total in reports]
    assert fractions == sorted(fractions) and fractions[0] < fractions[-1] == 1
