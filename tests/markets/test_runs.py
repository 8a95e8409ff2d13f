"""Every mechanism through the real strategy, with our own clients and with plain ones."""

import pytest
from pytest import approx

from benchmarks.screening.bed import Bed, Scenario
from fmfl_flower.ledger.records import Enrolment, Event, Reply
from fmfl_flower.ledger.verify import verify
from fmfl_flower.mechanism.registry import BUILT_IN
from fmfl_flower.study.measures import MEASURES

OURS = [name for name in BUILT_IN if name != "verified"]


def measure(name, books):
    return MEASURES[name].of(books)


@pytest.mark.parametrize("preset", [*OURS, "reputation"])
def test_each_preset_learns_and_keeps_sound_books(preset, simulate, tmp_path):
    books = simulate(preset, out=tmp_path / "run")
    verify(tmp_path / "run")
    assert books.opening.mechanism == {"reputation": "auction"}.get(preset, preset)
    assert measure("accuracy", books) > 50
    assert any(line.postings for line in books.rounds[3].lines) == (preset != "fedavg")


@pytest.mark.parametrize("name", OURS)
def test_each_serves_plain_clients_without_validation_and_resumes(name, tmp_path):
    def run(rounds, out):
        bed = Bed(Scenario(silos=5, rounds=rounds, validation=False, dirichlet=10))
        return bed.run(BUILT_IN[name](), out=out, resume=True)

    run(4, tmp_path)
    bed = run(8, tmp_path)
    verify(tmp_path)
    assert [entry.round for entry in bed.rounds] == [5, 6, 7, 8]
    assert any(line.reply is Reply.AGGREGATED for entry in bed.rounds for line in entry.lines)
    assert bed.accuracy > 0.5


@pytest.mark.parametrize("name", OURS)
def test_each_works_where_only_an_answer_accepts_an_offer(name, tmp_path):
    """As in deployment: no standing orders, and nothing enrolled but what the silos bid."""
    bed = Bed(Scenario(silos=5, rounds=4))
    silo = {"declared": {"efficiency": 0.5}, "price_limit": 200}
    bed.run(BUILT_IN[name](), participation=silo, out=tmp_path, standing_orders=False)
    verify(tmp_path)
    assert any(line.reply is Reply.AGGREGATED for line in bed.rounds[-1].lines)
    offers = [line.offer for line in bed.rounds[-1].lines if line.offer]
    bids = {offer.figures.get("efficiency") for offer in offers}
    assert (bids == {0.5}) == bool(BUILT_IN[name].asks)


@pytest.mark.parametrize("preset", ["auction", "auction-complete"])
def test_honest_winners_gain_and_the_contract_sets_their_effort(preset, simulate):
    books = simulate(preset, "rounds=20", "mechanism.winners=6")
    contracts = list(books.contracts(lambda behaviour: True))
    assert len(contracts) == 6 * 18
    assert measure("winner_utility", books) > 0
    assert measure("honest_unpaid", books) <= 5
    assert len({offer.effort for offer, _ in contracts}) >= 6
    for offer, line in contracts:
        assert offer.effort == approx(offer.figures["output"] / 15)
        assert 0.4 < line.figures["measured_share"] < 2.5


@pytest.mark.parametrize("cheat", ["no_update", "lazy", "replay"])
def test_a_winner_that_does_not_work_goes_mostly_unpaid(cheat, simulate):
    everyone_wins = ["mechanism.winners=8", "participation.efficiency=0.9"]
    options = ["train.optimiser=adamw", "mechanism.qualify=false", *everyone_wins]
    books = simulate("auction", f"cheaters.{cheat}=0.25", *options)
    assert measure("cheaters_unpaid", books) > 75
    assert measure("honest_unpaid", books) <= 5


def test_poisoners_do_not_qualify_and_get_neither_money_nor_the_model(simulate):
    books = simulate("reputation", "mechanism.winners=10")
    lines = books.lines(lambda behaviour: behaviour != "honest")
    assert {line.event for line in lines} == {Event.FIRST_CONTACT, Event.BARRED, Event.AUDITED}
    assert all(line.status == "suspended" and "not qualified" in line.reason for line in lines)
    assert not any(line.postings or line.weight for line in lines)
    assert (measure("honest_left", books), measure("cheaters_lowest", books)) == (7, 3)


def test_a_suspension_from_an_earlier_run_ends_only_by_qualifying():
    suspended = Enrolment(suspended_because="it cheated before")
    bed = Bed(Scenario(silos=5, mix={"sign_flip": 1}, rounds=3))
    bed.run(BUILT_IN["auction"](), enrolments=dict.fromkeys(bed.names[:2], suspended))
    assert [line.status for line in bed.rounds[-1].lines[:2]] == ["suspended", "active"]


@pytest.mark.parametrize("valuation", ["linear", "sampled", "exact"])
def test_banzhaf_values_alone_put_three_poisoners_lowest(valuation, simulate):
    books = simulate("reputation", f"mechanism.valuation={valuation}", "mechanism.qualify=false")
    assert measure("cheaters_lowest", books) == 3
    later = books.lines(lambda behaviour: behaviour != "honest", slice(2, None))
    assert not any(line.event is Event.SERVED for line in later)


def test_public_goods_leaves_the_server_nothing_and_ends_by_itself(simulate):
    books = simulate("public-goods", "cheaters.lazy=0", "mechanism.most_rounds=5")
    assert [entry.revenue for entry in books.rounds] == [0] * 5
