import pytest

from benchmarks.miniature import TINY, random_vit
from fmfl_flower.settings import load_settings


@pytest.fixture(scope="session")
def small_job(tmp_path_factory):
    """Overrides under which a whole run takes about a second."""
    model = random_vit(tmp_path_factory.mktemp("tiny"), TINY)
    work = ["rounds=3", "silos=3", "train.steps=3", "compare.alone=false"]
    return [f"model.name={model}", *work, "train.device=cpu"]


@pytest.fixture(scope="session")
def small(small_job):
    return lambda *overrides: load_settings(None, [*small_job, "cheaters={}", *overrides])


@pytest.fixture(scope="session")
def small_options(small_job):
    return [f"--set={setting}" for setting in small_job]
