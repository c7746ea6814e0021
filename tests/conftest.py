"""Settings for every test, and the synthetic models that the engine's tests share."""

import pytest
from hypothesis import HealthCheck, settings

from tests.decoders.zoo import Zoo

# Seeded, and without deadlines: an example may be the one that compiles a kernel.
settings.register_profile(
    "dotspec", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("dotspec")


@pytest.fixture(scope="session", autouse=True)
def empty_store(tmp_path_factory):
    """A head that the developer has trained must not draft in a test."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DOTSPEC_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("zoo"))
