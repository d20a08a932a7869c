import pytest
from hypothesis import HealthCheck, settings

from streampca.execution import budgets

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def as_large_job(monkeypatch):
    """Send small data the way that large data goes: compiled kernels, threads and float32."""
    monkeypatch.setattr(budgets, "COMPILED_WORK", 0)
    monkeypatch.setattr(budgets, "PARALLEL_WORK", 0)


@pytest.fixture(params=["small job", "large job"])
def both_routes(request):
    if request.param == "large job":
        request.getfixturevalue("as_large_job")
