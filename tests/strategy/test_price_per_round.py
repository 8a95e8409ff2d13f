"""Who gets the model at a price per round, and what they pay for it."""

from itertools import pairwise

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from fmfl_flower import participation_mod
from fmfl_flower.federation.notices import Cargo
from fmfl_flower.ledger.acts import reinstate
from fmfl_flower.ledger.receipts import ReceiptBox
from fmfl_flower.ledger.records import Enrolment, Event, Status
from fmfl_flower.ledger.verify import verify
from fmfl_flower.mechanism.verified import Verified
from tests.strategy.harness import FACES, Run, claim, same_model, silent_in, tampering

CEILING = 2200


def test_each_round_is_charged_once_at_the_price_offered_the_round_before(face):
    lines = Run(face).per_round(4).lines(0)
    assert lines[0].event is Event.FIRST_CONTACT and not lines[0].postings
    for before, line in pairwise(lines):
        assert before.answer.standing_order
        assert [(p.round, p.amount) for p in line.postings] == [
            (before.offer.round, before.offer.price)
        ]


def test_a_silent_nodes_charge_is_held_until_it_is_back_and_then_it_catches_up(face):
    run = Run(face, 6, {0: silent_in({3, 4, 5})}).per_round(7)
    _, second, third, fourth, fifth, sixth, seventh = run.lines(0)
    assert [(p.amount, p.held) for p in third.postings] == [(second.offer.price, True)]
    assert not fourth.postings and not fifth.postings
    assert [(p.round, p.held) for p in sixth.postings] == [(3, False)]
    assert ("catch-up", 2 * CEILING) in [(p.kind, p.amount) for p in seventh.postings]
    assert seventh.status is Status.ACTIVE


def test_a_late_joiner_starts_from_the_checkpoint_and_owes_the_rounds_it_missed(face):
    run = Run(face)
    late = run.grid.contexts.pop(7)

    def join(entry):
        run.rounds.append(entry)
        if entry.round == 4:
            run.grid.contexts[7] = late
            run.connect()

    run.per_round(6, on_round=join)
    first, second = run.lines(5)
    assert first.event is Event.FIRST_CONTACT and first.weight is None
    assert same_model(next(m for kind, _, m in run.received[5] if kind == "train"), run.start)
    assert (first.offer.missed, first.offer.catch_up) == (3, 3 * CEILING)
    assert sum(p.amount for p in second.postings) == first.offer.price + 3 * CEILING


def test_a_silo_whose_limit_is_below_the_price_never_sees_the_model(face):
    run = Run(face, 6, {0: participation_mod(price_limit=0.5)}).per_round(6)
    assert run.saw_progress(0) == 0 and run.paid(0) == 0
    assert run.saw_progress(1) > 5
    assert run.lines(0)[-1].status is Status.LEFT
    assert "above its limit" in run.lines(0)[-1].reason


def test_a_nodes_own_config_overrides_the_apps_limit(face):
    run = Run(face, 4, {0: participation_mod, 1: participation_mod(budget=1000)})
    run.grid.contexts[2].node_config["fmfl-price-limit"] = 0.5
    run.grid.contexts[3].node_config["fmfl-budget"] = 0
    run.per_round(3)
    assert run.paid(0) == run.paid(1) == 0 < run.paid(2)


def test_a_suspended_silo_sees_no_more_progress_and_no_final_model(face):
    run = Run(face, 6, {2: ["lazy", participation_mod], 4: "lazy"}).per_round(12)
    assert run.lines(2)[3].status is run.lines(4)[3].status is Status.SUSPENDED
    # Rounds 2 to 4 brought them the model, and round 1 an evaluation at most.
    assert max(run.saw_progress(2), run.saw_progress(4)) <= 4 < 11 <= run.saw_progress(0)


def test_paid_up_silos_end_with_the_final_model_even_if_audited_last(face, tmp_path):
    run = Run(face, 6, {0: participation_mod(folder=tmp_path)})
    run.per_round(2, mechanism=Verified(p_max=20, prescreening=False))
    assert "audit.ratio" in run.lines(1)[-1].figures
    assert same_model(run.received[1][-1][2], run.model)
    [kept] = tmp_path.glob("models/*/final.safetensors")
    assert np.array_equal(safetensors.numpy.load_file(kept)["0"], run.model[0])
    assert list(ReceiptBox(tmp_path).receipts())[-1].paid == run.paid(0) > 0


def test_waiting_for_the_last_round_is_the_dear_way_to_buy(face):
    run = Run(face, 6, {0: ["last_minute", participation_mod]}).per_round(5)
    assert Cargo.FINAL in [notice.cargo for _, notice, _ in run.received[0] if notice]
    assert run.paid(0) > 2 * max(run.paid(silo) for silo in range(1, 6))


def test_the_run_ends_when_no_silo_gains_any_more(face, tmp_path):
    mods = dict.fromkeys(range(4), participation_mod(value=400, link_cost=2))
    run = Run(face, 4, mods).per_round(80, out=tmp_path)
    assert 5 < len(run.rounds) < 80
    assert "no silo gains any more" in (tmp_path / "summary.json").read_text()


def test_without_standing_orders_no_answer_is_a_decline(face):
    run = Run(face, 4, dict.fromkeys(range(3), participation_mod)).per_round(
        4, standing_orders=False
    )
    assert run.saw_progress(3) == 0 == run.paid(3)
    assert run.paid(0) > 0


def test_an_enrolled_silo_accepts_only_with_its_own_key(face, tmp_path):
    run = Run(face, 4, {0: participation_mod(folder=tmp_path)})
    run.per_round(3, enrolments={"silo-0": Enrolment(key="00" * 32)})
    assert run.saw_progress(0) == 0
    assert "does not bear its signature" in run.lines(0)[-1].reason


def test_a_budget_spans_runs(face, tmp_path):
    mods = {0: participation_mod(budget=25, folder=tmp_path)}
    first, second = (Run(face, 4, mods).per_round(4) for _ in range(2))
    assert 0 < second.paid(0) < first.paid(0)
    assert first.paid(0) + second.paid(0) <= 2500


def test_a_reinstated_silo_is_served_again(face, tmp_path):
    run = Run(face, 6, {2: "lazy"})

    def operate(entry):
        run.rounds.append(entry)
        if entry.round == 4:
            reinstate(tmp_path, "silo-2", reason="its hardware is slower, as agreed")

    run.per_round(12, out=tmp_path, on_round=operate)
    assert run.lines(2)[3].status is Status.SUSPENDED
    assert run.lines(2)[-1].status is Status.ACTIVE and run.paid(2) > 0


def test_a_cost_past_the_cap_is_carried_as_a_deficit(face):
    cheap, dear = (Run(face).per_round(5, mechanism=Verified(xi=xi)) for xi in (1, 10_000))
    assert sum(entry.revenue - entry.cost for entry in cheap.rounds) > 0
    assert dear.lines(0)[-1].offer.figures["share"] == 2
    shortfall = sum(entry.cost - entry.revenue for entry in dear.rounds)
    assert dear.strategy.federation.ledger.summary().deficit == shortfall / 100 > 0


@given(count=st.integers(61, 2**62), accuracy=st.floats(0, 1e6))
@settings(max_examples=15)
def test_no_free_claim_lowers_a_price_or_raises_a_standing(count, accuracy):
    def boast(content, arrays, metrics):
        claim(count)(content, arrays, metrics)
        metrics.update({"accuracy": accuracy, "loss-gain": accuracy})

    # Compared on round 1's updates: later, the silos would be training different models.
    for behaviour in ("honest", "lazy"):
        truthful = Run("message", 6, {0: behaviour}).per_round(2).lines(0)
        boastful = Run("message", 6, {0: [tampering(boast), behaviour]}).per_round(2).lines(0)
        assert (
            boastful[1].offer.figures["contribution"] <= truthful[1].offer.figures["contribution"]
        )
        assert boastful[0].figures["confidence"] <= truthful[0].figures["confidence"]


silo_plans = st.fixed_dictionaries(
    {
        "behaviour": st.sampled_from(["honest", "honest", "lazy", "hoarder", "alternator"]),
        "outages": st.sets(st.integers(1, 10), max_size=4),
        "price_limit": st.none() | st.floats(0, 25),
        "budget": st.none() | st.floats(0, 120),
    }
)


@given(face=st.sampled_from(FACES), plans=st.lists(silo_plans, min_size=3, max_size=5))
@settings(max_examples=20)
def test_the_rules_of_money_hold_whatever_the_silos_do(face, plans, tmp_path_factory):
    mods = {
        silo: [
            silent_in(plan["outages"]),
            plan["behaviour"],
            participation_mod(price_limit=plan["price_limit"], budget=plan["budget"]),
        ]
        for silo, plan in enumerate(plans)
    }
    out = tmp_path_factory.mktemp("run")
    run = Run(face, len(plans), mods).per_round(10, out=out)
    verify(out)
    for silo, plan in enumerate(plans):
        lines = run.lines(silo)
        accepted = {x.offer.round: x.offer for x in lines if x.answer and x.answer.accept}
        served = {number for number, x in enumerate(lines, 1) if x.event is Event.SERVED}
        sent = {n.round for _, n, _ in run.received[silo] if n and n.cargo is Cargo.CURRENT}
        assert sent == served <= accepted.keys()
        assert all(lines[number - 2].status is not Status.SUSPENDED for number in served)
        due = [
            (p.round, p.amount)
            for x in lines
            for p in x.postings
            if p.kind == "price" and not p.held
        ]
        assert len(due) == len(dict(due))
        assert all(amount == accepted[number].price for number, amount in due)
        assert all(100 <= x.offer.price <= CEILING for x in lines if x.offer)
        if plan["price_limit"] is not None:
            assert all(amount <= round(100 * plan["price_limit"]) for _, amount in due)
        if plan["budget"] is not None:
            assert run.paid(silo) <= round(100 * plan["budget"])
    for entry in run.rounds:
        offers = [line.offer for line in entry.lines if line.offer]
        offers.sort(key=lambda offer: offer.figures["contribution"])
        assert [offer.price for offer in offers] == sorted((o.price for o in offers), reverse=True)


@pytest.mark.parametrize("stage", ["confidence", "pricing", "contribution", "prescreening"])
def test_each_stage_can_be_switched_off(stage):
    run = Run("message", 6, {2: "lazy", 1: "replay"}).per_round(
        8, mechanism=Verified(p_max=20, **{stage: False})
    )
    lines = [line for entry in run.rounds for line in entry.lines]
    seen = {
        "confidence": any(line.status is Status.SUSPENDED for line in lines),
        "pricing": any(line.postings for line in lines),
        "contribution": len({line.contribution for line in lines if line.status == "active"}) > 1,
        "prescreening": any("raised.repeat" in line.figures for line in lines),
    }
    assert {name for name, active in seen.items() if not active} == {stage}
