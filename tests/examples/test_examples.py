"""Each example, under the real `flwr run`."""

import runpy
from pathlib import Path

import pytest

from fmfl_flower.ledger.reading import read_entries
from fmfl_flower.ledger.records import Closing, Event, Round
from fmfl_flower.ledger.summary import summarise
from fmfl_flower.ledger.verify import verify

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(flower, tmp_path):
    def run_example(name, *, nodes):
        # One worker serves all nodes, so the libraries load once.
        resources = f"num-supernodes={nodes} client-resources-num-cpus=1 init-args-num-cpus=1"
        outcome = flower.run(EXAMPLES / name, "--federation-config", resources)
        assert outcome.succeeded, outcome.log
        [folder] = (tmp_path / "runs").iterdir()
        return folder

    return run_example


def rounds_of(folder):
    return [entry for entry in read_entries(folder) if isinstance(entry, Round)]


def test_three_lines_suspend_a_free_rider_among_unchanged_clients(run):
    folder = run("message-api", nodes=4)

    summary = summarise(folder)
    assert verify(folder).prices_recomputed
    assert summary.accuracy > 0.85
    assert sorted(silo.status for silo in summary.silos) == ["active"] * 3 + ["suspended"]
    assert all(silo.share > 0.25 for silo in summary.silos if silo.status == "active")
    assert summary.revenue == summary.cost > 0


def test_legacy_app_fine_tunes_with_lora_and_closes_its_books(run):
    folder = run("legacy-lora", nodes=2)

    first, *_, last = rounds_of(folder)
    *_, closing, _ = read_entries(folder)
    assert verify(folder).prices_recomputed
    assert last.metrics["accuracy"] > max(0.5, first.metrics["accuracy"])
    assert all(not line.answer.standing_order for line in first.lines)
    assert isinstance(closing, Closing)
    assert len(closing.delivered_to) == 2


def test_own_mechanism_discounts_the_helpful_and_bars_the_saboteur(run):
    folder = run("own-mechanism", nodes=3)

    mechanism = runpy.run_path(EXAMPLES / "own-mechanism/mechanism.py")["ThreeStrikes"]
    first, *_, last = rounds_of(folder)
    assert verify(folder, mechanism=mechanism).prices_recomputed
    assert last.metrics["loss"] < first.metrics["loss"] / 5
    outcomes = sorted((line.event, [p.amount for p in line.postings]) for line in last.lines)
    assert outcomes == [(Event.BARRED, []), (Event.SERVED, [400]), (Event.SERVED, [400])]
