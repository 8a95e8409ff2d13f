"""The store, and its chain: a real EVM behind a real RPC address."""

import json

import pytest
from pydantic import ValidationError
from pytest import approx

from benchmarks.screening.bed import Bed, Scenario
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.records import Event
from fmfl_flower.mechanism.auction import Auction
from fmfl_flower.mechanism.auction.reputation import after_tasks
from fmfl_flower.reputation import ReputationSettings, lasting_reputation
from fmfl_flower.reputation.chain import Chain
from fmfl_flower.reputation.records import History, TaskRecord
from fmfl_flower.reputation.store import ReputationStore
from fmfl_flower.study.testchain import local_chain

TASKS = [{"klinik-süd": 0.5, "b": -0.75}, {"klinik-süd": 0.25, "b": -0.5}]


def test_recent_tasks_weigh_more():
    tasks = [{"a": 1, "b": 0, "gone": 0.3}, {"a": 0, "b": 1, "new": -0.2}]
    expected = {"a": 0.4, "b": 0.6, "gone": 0.3, "new": -0.2}
    assert after_tasks(tasks, recency=0.6) == approx(expected)


def test_a_later_run_starts_from_the_reputations_of_the_first(simulate, tmp_path):
    store = tmp_path / "deep" / "reputation.json"
    options = (f"reputation.store={store}", "rounds=4")
    simulate("reputation", *options)
    [scores] = History.read(store).tasks
    second = simulate("reputation", *options).rounds[1]
    winners = {line.silo for line in second.lines if line.event is Event.SERVED}
    assert winners == set(sorted(scores, key=scores.get)[-4:])
    assert len(History.read(store).tasks) == 2


def test_a_resumed_run_is_one_task_and_a_failed_one_is_none(tmp_path):
    settings = ReputationSettings(store=tmp_path / "reputation.json")
    for rounds in (2, 4):
        with lasting_reputation(settings, auction := Auction()):
            Bed(Scenario(silos=4, rounds=rounds)).run(auction, out=tmp_path / "run", resume=True)
    with pytest.raises(KeyboardInterrupt), lasting_reputation(settings, Auction()):
        raise KeyboardInterrupt
    assert History.read(settings.store).tasks == [approx(auction.state.standings.scores, abs=1e-4)]


@pytest.mark.parametrize("text", ["{", '{"version": 2}', '{"records": [{"task": "t"}]}'])
def test_an_unreadable_store_is_named_and_left_alone(text, tmp_path):
    (file := tmp_path / "reputation.json").write_text(text)
    with pytest.raises(FmflError, match=r"reputation\.json is not a reputation store"):
        ReputationStore(file).add(TaskRecord(task="t", scores={}))
    assert file.read_text() == text


def test_incomplete_settings_are_refused(simulate, tmp_path):
    with pytest.raises(ValidationError, match="key_file"):
        ReputationSettings(store="r.json", rpc="http://127.0.0.1")
    with pytest.raises(FmflError, match="for the auctions"):
        simulate("paper", f"reputation.store={tmp_path / 'r.json'}")


@pytest.fixture
def node():
    with local_chain() as chain:
        yield chain


@pytest.fixture
def settings(node, tmp_path):
    return node.settings(tmp_path / "reputation.json")


def filled(settings):
    store = ReputationStore.of(settings)
    for number, scores in enumerate(TASKS):
        store.add(TaskRecord(task=str(number), scores=scores))
    return store


def published(settings):
    return [record.scores for record in Chain.at(settings.rpc, settings.key_file).records()]


TAMPERINGS = {
    "raise a score": lambda records: records[0]["scores"].update(b=1),
    "drop a silo": lambda records: records[1]["scores"].pop("b"),
    "drop the last record": lambda records: records.pop(),
    "reorder": lambda records: records.reverse(),
    "invent a task": lambda records: records.append(records[0] | {"task": "x", "scores": {"b": 1}}),
}


def tamper(store, how):
    content = json.loads(store.path.read_text())
    TAMPERINGS[how](content["records"])
    store.path.write_text(json.dumps(content))


def test_the_chain_undoes_all_tampering_and_a_lost_file(settings, caplog):
    store = filled(settings)
    assert not caplog.text
    for how in TAMPERINGS:
        tamper(store, how)
        assert History.read(store.path).tasks != TASKS
        assert store.checked().tasks == History.read(store.path).tasks == TASKS
    assert len(History.read(store.path).set_aside) == 3
    store.path.unlink()
    assert store.checked().tasks == published(settings) == TASKS


def test_an_unreachable_chain_delays_publishing_and_loses_nothing(node, settings, caplog):
    node.down = True
    store = filled(settings)
    tamper(store, "invent a task")
    assert store.checked().tasks == TASKS
    assert "chain is unavailable" in caplog.text
    assert settings.rpc not in caplog.text
    node.down = False
    assert published(settings) == []
    assert store.checked().tasks == published(settings) == TASKS
    assert store.checked().tasks == published(settings) == TASKS  # and only once


def test_an_account_without_funds_waits_too(settings, caplog):
    settings.key_file.write_text("\ufeff" + "11" * 32 + "\r\n")
    assert filled(settings).checked().tasks == TASKS
    assert "it refused" in caplog.text


@pytest.mark.parametrize("key", ["", "0x1234", "not a key", "ff" * 32])
def test_a_bad_key_is_named(key, tmp_path):
    (file := tmp_path / "chain.key").write_text(key)
    with pytest.raises(FmflError, match=r"chain\.key must hold a private key"):
        Chain.at("http://127.0.0.1", file)
