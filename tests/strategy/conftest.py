import logging

import pytest

from tests.strategy.harness import FACES


@pytest.fixture(params=FACES)
def face(request):
    return request.param


@pytest.fixture(autouse=True, scope="module")
def quiet_flower():
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    yield
    logger.setLevel(level)
