"""What users stored with c5fba27 opens whole. README.md says what the archive holds."""

import csv
import io
import json
import tarfile
from pathlib import Path

import pytest
from pytest import approx
from typer.testing import CliRunner

from fmfl_flower.cli import app
from fmfl_flower.deploy.folder import RUN_SETTINGS, Federation
from fmfl_flower.deploy.runs import choose_run, enrol, standings_before
from fmfl_flower.deploy.silo_settings import SiloSettings
from fmfl_flower.federation.member import Purse
from fmfl_flower.ledger.reading import read_entries
from fmfl_flower.ledger.records import Round
from fmfl_flower.ledger.verify import verify
from fmfl_flower.mechanism.registry import BUILT_IN
from fmfl_flower.reputation import ReputationSettings, lasting_reputation
from fmfl_flower.reputation.records import History
from fmfl_flower.settings import load_settings
from tests.books.toy import SILOS, federate


@pytest.fixture
def stored(tmp_path, monkeypatch):
    root = tmp_path / "stored"
    with tarfile.open(Path(__file__).with_name("c5fba27.tar.xz")) as archive:
        archive.extractall(root, filter="data")
    monkeypatch.setenv("FMFL_HOME", str(root / "home"))
    return root


def fmfl(*arguments):
    result = CliRunner().invoke(app, [str(each) for each in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def table(text):
    return list(csv.DictReader(io.StringIO(text.removeprefix("\ufeff"))))


def rounds_of(run):
    return [entry for entry in read_entries(run) if isinstance(entry, Round)]


def recorded_terms(run):
    """Return the mechanism as the ledger has it, whatever the defaults have become."""
    opening = next(read_entries(run))
    return BUILT_IN[opening.mechanism](**opening.terms)


def test_every_ledger_verifies_to_the_balance_that_it_had(stored):
    runs = [ledger.parent for ledger in stored.rglob("ledger.sqlite")]
    assert len(runs) == 15
    for run in runs:
        found, summary = verify(run), json.loads((run / "summary.json").read_bytes())
        assert found.prices_recomputed
        assert {name: account.paid / 100 for name, account in found.accounts.silos.items()} == {
            silo["name"]: silo["paid"] for silo in summary["silos"]
        }
    assert "The books hold" in fmfl("verify", stored / "finished")


def test_reports_and_statements_take_the_place_of_the_old_ones_with_the_same_figures(stored):
    fmfl("report", stored / "finished")
    assert "56.28" in (stored / "finished/report.html").read_text(encoding="utf-8")
    fmfl("compare", stored / "plug-in", stored / "stopped", "--out", stored / "comparison.html")
    before = {file: table(file.read_text("utf-8")) for file in (stored / "statements").iterdir()}
    fmfl("statement", stored / "plug-in", "--csv", stored / "statements")
    assert len(before) == len(SILOS)
    for file, rows in before.items():
        for old, new in zip(rows, table(file.read_text("utf-8")), strict=True):
            del old["why"]
            assert old.items() <= new.items()


def test_an_old_run_is_invoiced_for_what_its_summary_says(stored, monkeypatch):
    monkeypatch.chdir(stored)
    Path("billing.toml").write_text('[operator]\nname = "Hub"')
    fmfl("invoice", "plug-in")
    (lines,) = (table(file.read_text("utf-8")) for file in stored.glob("plug-in/invoices/*.csv"))
    for silo in json.loads((stored / "plug-in/summary.json").read_bytes())["silos"]:
        billed = sum(float(line["net"]) for line in lines if line["silo"] == silo["name"])
        assert billed == approx(silo["paid"])


def test_old_and_new_extracts_agree_with_the_old_receipts(stored):
    old = stored / "gone.json"
    assert "agrees with your" in fmfl("check", old, "--receipts", stored / "silos/5")
    assert fmfl("statement", old) == fmfl("statement", stored / "plug-in", "gone")
    for place, silo in enumerate(SILOS):
        fmfl("extract", stored / "plug-in", silo, "--out", old)
        assert "agrees with your" in fmfl("check", old, "--receipts", stored / f"silos/{place}")


def test_a_plug_in_run_goes_on_with_its_silos_purses(stored):
    run, silos = stored / "plug-in", stored / "silos"
    before = verify(run).accounts.silos
    assert Purse.load(silos / "0").committed == before["alder"].paid > 0
    federate(run, boxes=silos, rounds=10, resume=True, mechanism=recorded_terms(run))
    after = verify(run).accounts.silos
    assert Purse.load(silos / "0").committed == after["alder"].paid > before["alder"].paid
    assert after["thrifty"].paid == before["thrifty"].paid <= 800
    assert after["free"].status == "suspended"
    for place, silo in enumerate(SILOS):
        fmfl("extract", run, silo, "--out", stored / "new.json")
        fmfl("check", stored / "new.json", "--receipts", silos / str(place))


@pytest.mark.parametrize("name", ["stackelberg", "paper", "auction", "repeated-game", "contract"])
def test_a_mechanism_takes_up_the_state_that_it_saved(stored, name):
    run = stored / "mechanisms" / name
    federate(run, rounds=7, resume=True, mechanism=recorded_terms(run))
    assert verify(run).accounts.rounds == 7


def test_the_adapter_predicts_as_it_did_and_so_does_its_export(stored):
    from transformers import pipeline

    expected = table((stored / "predictions.csv").read_text())
    found = table(fmfl("predict", stored / "finished", stored / "digits"))
    fmfl("export", stored / "finished", "--out", stored / "merged")
    merged = pipeline("image-classification", model=str(stored / "merged"), device="cpu")
    for old, new in zip(expected, found, strict=True):
        scores = {each["label"]: each["score"] for each in merged(str(stored / old["input"]))}
        assert new["label"] == old["label"]
        # Processors with and without bfloat16 round differently.
        assert float(new["probability"]) == approx(float(old["probability"]), abs=0.03)
        assert scores[old["label"]] == approx(float(old["probability"]), abs=0.03)


def test_a_run_stopped_midway_goes_on_under_its_own_terms_and_for_more_rounds(stored):
    run = stored / "stopped"
    opening, before = next(read_entries(run)), rounds_of(run)
    fmfl("run", "--resume", "--out", run)
    resumed, unbroken = rounds_of(run), rounds_of(stored / "finished")
    assert resumed[:2] == before
    assert resumed[-1].metrics["loss"] == approx(unbroken[-1].metrics["loss"], rel=0.1)
    assert [entry.revenue for entry in resumed] == approx([e.revenue for e in unbroken], rel=0.1)

    fmfl("run", "--resume", "--out", run, "--set", "rounds=5")
    accounts = verify(run).accounts
    assert (accounts.rounds, accounts.opening.terms) == (5, opening.terms)
    assert len(table(fmfl("predict", run, stored / "digits"))) == 6


def test_a_federation_keeps_its_members_settings_and_standings(stored):
    folder = stored / "federation"
    fmfl("deploy", "add", "oak", "--dir", folder)
    assert fmfl("deploy", "list", "--dir", folder) == "alder\nfree\noak\nelm (revoked)\n"
    old, new = (folder / "bundles" / name for name in ("alder", "oak"))
    for name in ("link/ca.crt", "settings/operator.pub", "settings/task.json"):
        assert (old / name).read_bytes() == (new / name).read_bytes()
    assert load_settings(folder / RUN_SETTINGS).model.name in (
        SiloSettings.read(old / "settings").models
    )
    run = choose_run(folder / "runs", resume=False)
    enrolments = enrol(Federation(folder).roster, standings_before(run))
    assert run.name == "run-2" and enrolments["alder"].size == 200
    assert [name for name, each in enrolments.items() if each.suspended_because] == ["free"]
    key = (old / "settings/operator.pub").read_text()
    assert verify(folder / "runs/run-1", operator_key=key).accounts.rounds == 8


def test_a_reputation_store_is_read_and_added_to(stored):
    store = stored / "reputation.json"
    earlier = [record["scores"] for record in json.loads(store.read_bytes())["records"]]
    auction = BUILT_IN["auction"]()
    with lasting_reputation(ReputationSettings(store=store), auction):
        assert auction.reputations.keys() == earlier[0].keys() | earlier[1].keys()
        federate(None, mechanism=auction, rounds=3)
    *kept, added = History.read(store).tasks
    assert kept == earlier and added
