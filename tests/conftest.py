import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60,
    suppress_health_check=list(HealthCheck),
)  # fmt: skip
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _no_progress(monkeypatch):
    """What a test finds on standard error must not depend on the machine's speed."""
    monkeypatch.setattr("ascendsim.api.progress.monotonic", lambda: 0.0)
