import os

import pytest
from hypothesis import HealthCheck, settings

from fmfl_flower.privacy import NO_CALLS_HOME

# Flower reads its switches on import, so they are set before any test module loads.
os.environ.update(NO_CALLS_HOME)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def fmfl_home(tmp_path_factory):
    """Keep the operator's key out of the real home folder."""
    home = tmp_path_factory.mktemp("fmfl-home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FMFL_HOME", str(home))
        yield home


@pytest.fixture
def flower(tmp_path):
    """A private SuperLink that works in `tmp_path`: `flower.run(app, *options).succeeded`."""
    from fmfl_flower.simulation.sandbox import sandbox

    with sandbox(tmp_path) as private:
        yield private
