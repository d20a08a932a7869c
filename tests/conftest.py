import signal

import pytest
from hypothesis import HealthCheck, settings

from streampca.passes import budgets
from streampca.summaries import trial

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def as_large_job(monkeypatch):
    """Send small data the way that large data goes: compiled kernels, threads and float32."""
    monkeypatch.setattr(budgets, "COMPILED_WORK", 0)
    monkeypatch.setattr(budgets, "PARALLEL_WORK", 0)
    monkeypatch.setattr(trial, "AUDITED_WIDTH", 16)


@pytest.fixture(params=["small job", "large job"])
def both_routes(request):
    if request.param == "large job":
        request.getfixturevalue("as_large_job")
