import shutil

import pytest
from typer.testing import CliRunner

from fmfl_flower.cli import app
from fmfl_flower.ledger.acts import credit
from fmfl_flower.mechanism.verified import Verified
from tests.books.toy import federate


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A real run under the default mechanism, and the silos' own folders beside it."""
    root = tmp_path_factory.mktemp("original")

    def goodwill(entry):
        if entry.round == 5:
            credit(root / "run", "birch", amount="1.25", reason="our server was slow")

    federate(root / "run", boxes=root / "boxes", rounds=12, on_round=goodwill)
    return root


@pytest.fixture(scope="session")
def per_round(tmp_path_factory):
    """The same silos at a price per round."""
    root = tmp_path_factory.mktemp("per-round")
    federate(root / "run", boxes=root / "boxes", rounds=12, mechanism=Verified(p_max=20))
    return root


@pytest.fixture
def run(original, tmp_path):
    return shutil.copytree(original / "run", tmp_path / "run")


@pytest.fixture
def fmfl():
    """Run a command and return what it printed. Its errors are raised."""

    def invoke(*arguments):
        words = [str(argument) for argument in arguments]
        result = CliRunner().invoke(app, words, catch_exceptions=False, env={"COLUMNS": "200"})
        assert result.exit_code == 0, result.output
        return result.output

    return invoke
