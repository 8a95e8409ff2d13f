"""Bills by value, through the real strategy. Amounts are in cents."""

import logging

import pytest
from flwr.serverapp.strategy import FedAvg
from hypothesis import given, settings
from hypothesis import strategies as st

from fmfl_flower import Validation, participation_mod
from fmfl_flower.errors import FmflError
from fmfl_flower.federation.member import Purse
from fmfl_flower.federation.notices import Cargo
from fmfl_flower.ledger.acts import reinstate, settle
from fmfl_flower.ledger.extract import check_extract, make_extract
from fmfl_flower.ledger.receipts import ReceiptBox
from fmfl_flower.ledger.records import Enrolment, Status
from fmfl_flower.ledger.verify import verify
from fmfl_flower.mechanism.verified import Verified
from fmfl_flower.simulation.behaviours import Behaviour, mod_for
from fmfl_flower.strategy.mod import notice_in
from tests.strategy.harness import FACES, Run, examples, inner, logits, same_model, silent_in

LIST_PRICE = 1000_00
SILOS = 5
# What the luck of the batches moves a bill by, once any round goes differently.
NOISE = LIST_PRICE // 100


def run_of(mods=None, rounds=12, *, face="message", strategy=None, cost=1000, terms=(), **options):
    mechanism = Verified(list_price=1000, operator_cost=cost, currency="EUR", **dict(terms))
    return Run(face, SILOS, mods).wrapped(rounds, strategy, mechanism=mechanism, **options)


def declining(when):
    behaviour = Behaviour("", declines=lambda silo: when(silo.round + 1))
    return [mod_for(behaviour, rounds=0, seed=0), participation_mod]


def models_sent(run, silo):
    """Yield the round of each model that the silo was sent, by its own record of the messages."""
    number = 0
    for _, notice, _ in run.received[silo]:
        number = notice.round if notice else number
        if notice is None or notice.cargo is Cargo.FINAL:  # an evaluation comes without a notice
            yield number
        elif notice.cargo is Cargo.CURRENT:
            yield number - 1


@pytest.fixture(scope="module")
def honest():
    return run_of()


plans = st.fixed_dictionaries(
    {
        "behaviour": st.sampled_from(["honest"] * 3 + ["lazy", "hoarder", "alternator", "late"]),
        "outages": st.sets(st.integers(1, 8), max_size=3),
        "limits": st.sampled_from(
            [{}, {"budget": 1000}, {"budget": 999}, {"price_limit": 1}, {"value": 2000}]
        ),
    }
)


@given(
    st.sampled_from(FACES), st.lists(plans, min_size=SILOS, max_size=SILOS), st.integers(0, 5000)
)
@settings(max_examples=12)
def test_the_rules_of_money_hold_whatever_the_silos_do(tmp_path_factory, face, plans, cost):
    root = tmp_path_factory.mktemp("run")
    mods = {
        silo: [
            silent_in(plan["outages"]),
            plan["behaviour"],
            participation_mod(**plan["limits"], link_cost=90, folder=root / str(silo)),
        ]
        for silo, plan in enumerate(plans)
    }
    run = run_of(mods, 8, face=face, cost=cost, out=root / "run")
    books = verify(root / "run").accounts
    assert sum(a.paid for a in books.silos.values()) + books.settlement.shortfall == 100 * cost
    for silo, plan in enumerate(plans):
        bill = run.bill(silo)
        best = max((books.progress[number] for number in models_sent(run, silo)), default=0)
        assert bill.net <= bill.charge <= round(LIST_PRICE * best) <= LIST_PRICE
        if plan["limits"] in ({"budget": 999}, {"price_limit": 1}):
            assert run.saw_progress(silo) == 0 and bill.net <= 0
        if any((box := ReceiptBox(root / str(silo))).receipts()):
            extract = make_extract(root / "run", f"silo-{silo}")
            assert check_extract(extract, box).account.paid == bill.net


def test_the_quote_comes_before_any_training_and_holds(face, caplog):
    def note(message, context, call_next):
        quoted.append(caplog.text.count("pays at most 1000.00 EUR"))
        return call_next(message, context)

    quoted = []
    with caplog.at_level(logging.INFO, logger="flwr"):
        run = run_of({0: [participation_mod, note]}, 3, face=face)
    assert set(quoted) == {1}
    assert "an average one among 5 pays at most 200.00 EUR" in run.lines(0)[0].offer.reason
    assert sum(run.bill(silo).net for silo in range(SILOS)) == SILOS * 200_00


@pytest.mark.parametrize("validation", [{}, {"validation": None}])
def test_a_model_that_does_not_move_is_free(validation):
    class Frozen(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            self.sent = arrays
            return super().configure_train(server_round, arrays, config, grid)

        def aggregate_train(self, server_round, replies):
            return self.sent, None

    run = run_of(rounds=4, strategy=Frozen(), **validation)
    assert {run.bill(silo).net for silo in range(SILOS)} == {0}
    assert run.strategy.federation.ledger.summary().deficit == 1000


def test_only_a_new_best_model_is_charged_for():
    class Relapsing(FedAvg):
        def aggregate_train(self, server_round, replies):
            if server_round == 1:
                self.first = super().aggregate_train(server_round, replies)
            return (
                self.first if server_round % 2 else super().aggregate_train(server_round, replies)
            )

    run = run_of(rounds=8, strategy=Relapsing())
    assert run.bill(0).charge == round(LIST_PRICE * max(entry.progress for entry in run.rounds))
    assert all(posting.amount > 0 for line in run.lines(0) for posting in line.postings)
    assert not any(line.postings for line in run.lines(0)[3::2])


@given(first=st.integers(2, 12), length=st.integers(1, 3), declines=st.booleans())
@settings(max_examples=8)
def test_an_outage_or_a_declined_offer_costs_nothing_extra(honest, first, length, declines):
    missed = set(range(first, min(13, first + length)))
    mods = declining(missed.__contains__) if declines else [silent_in(missed), participation_mod]
    run = run_of({0: mods})
    assert run.lines(0)[-1].credit.attendance == 1
    assert run.bill(0).net <= honest.bill(0).net + NOISE


def test_an_audit_costs_nothing():
    run = run_of(rounds=8, terms={"prescreening": False})
    audits = [x for n in range(SILOS) for x in run.lines(n) if "audit.ratio" in x.figures]
    assert audits and all(x.credit.attendance == x.credit.delivery == 1 for x in audits)
    assert len({run.bill(silo).charge for silo in range(SILOS)}) == 1


def test_a_wrongful_suspension_that_is_lifted_costs_nothing_extra(honest, tmp_path):
    def operate(entry):
        if entry.round == 2:
            run.strategy.federation.set_standing("silo-0", suspended=True, reason="a mistake")
        if entry.round == 3:
            assert entry.lines[0].status is Status.SUSPENDED
            reinstate(tmp_path, "silo-0", reason="it was our mistake")

    run = Run("message", SILOS)
    run.wrapped(12, mechanism=Verified(list_price=1000), out=tmp_path, on_round=operate)
    assert run.bill(0).net == pytest.approx(honest.bill(0).net, abs=NOISE)


def test_a_reinstatement_after_the_close_settles_again(tmp_path):
    run_of({0: "turns_lazy"}, 20, out=tmp_path)
    before = verify(tmp_path).accounts.silos["silo-0"]
    assert before.status is Status.SUSPENDED and before.paid == before.bill.charge > 0
    reinstate(tmp_path, "silo-0", reason="its hardware had failed")
    after = verify(tmp_path).accounts
    assert after.silos["silo-0"].paid < before.paid and after.revenue == LIST_PRICE


def test_a_member_can_come_back_on_a_budget_of_exactly_its_quote(face, tmp_path):
    mod = participation_mod(budget=1000, folder=tmp_path)
    run = run_of({0: [silent_in(set(range(4, 9))), mod]}, face=face)
    assert same_model(run.last_model(0), run.model)
    assert Purse.load(tmp_path).committed == run.bill(0).net < LIST_PRICE


def test_a_budget_spans_runs(tmp_path):
    mods = {0: participation_mod(budget=1100, folder=tmp_path)}
    first, second = (run_of(mods, 4) for _ in range(2))
    assert first.bill(0).net > 100_00 and second.saw_progress(0) == 0 == second.bill(0).net
    assert "budget does not cover the list price" in second.lines(0)[-1].reason


@pytest.mark.parametrize(("limit", "joins"), [(250, True), (249.99, False)])
def test_a_price_limit_bounds_the_list_price_over_the_planned_rounds(limit, joins):
    assert bool(run_of({0: participation_mod(price_limit=limit)}, 4).saw_progress(0)) is joins


def test_silos_that_stop_training_for_its_cost_still_get_the_final_model(face, tmp_path):
    rule = {"value": 3000, "link_cost": 80}
    mods = {n: participation_mod(**rule, folder=tmp_path / str(n)) for n in range(SILOS)}
    run = run_of(mods, 80, face=face, out=tmp_path / "run")
    closing = verify(tmp_path / "run").accounts.closing
    assert "no silo gains any more" in closing.stopped_because and len(run.rounds) > 3
    assert len(closing.delivered_to) == SILOS and same_model(run.last_model(0), run.model)
    found = check_extract(make_extract(tmp_path / "run", "silo-0"), ReceiptBox(tmp_path / "0"))
    assert found.account.bill.progress >= closing.progress > 0


def test_twenty_and_sixty_rounds_give_the_same_bills():
    short, long = run_of(rounds=20), run_of(rounds=60)
    for silo in range(SILOS):
        assert short.bill(silo).net == pytest.approx(long.bill(silo).net, abs=LIST_PRICE / 10)


@given(last=st.integers(1, 8))
@settings(max_examples=5)
def test_leaving_early_is_no_bargain(honest, last):
    run = run_of({0: declining(lambda number: number > last + 1)})
    assert run.bill(0).progress <= honest.bill(0).progress + 0.01
    assert run.bill(0).net > honest.bill(0).net


@pytest.mark.parametrize("first", [12, 13])
def test_joining_for_the_last_round_or_the_final_model_is_no_bargain(honest, first):
    run = run_of({0: declining(lambda number: number < first)})
    assert same_model(run.last_model(0), run.model)
    assert run.bill(0).net > honest.bill(0).net + LIST_PRICE / 4


def test_a_final_model_that_is_never_answered_is_held_and_not_owed(face, tmp_path):
    def silent_at_the_end(message, context, call_next):
        if notice_in(message).cargo is Cargo.FINAL:
            raise TimeoutError
        return call_next(message, context)

    mods = {0: [silent_at_the_end, *declining(lambda number: number < 5)]}
    run = run_of(mods, 4, face=face, strategy=inner(face, fraction_evaluate=0), out=tmp_path)
    account = verify(tmp_path).accounts.silos["silo-0"]
    assert (account.paid, account.held) == (0, round(LIST_PRICE * run.rounds[-1].progress))


def test_a_longer_run_settles_again_and_charges_nothing_twice(honest, tmp_path):
    run_of(rounds=5, out=tmp_path)
    resumed = run_of(out=tmp_path, resume=True)
    books = verify(tmp_path).accounts
    for silo in range(SILOS):
        assert books.silos[f"silo-{silo}"].paid == resumed.bill(silo).net == honest.bill(silo).net


def test_a_resume_on_other_validation_data_is_refused(tmp_path):
    run_of(rounds=2, out=tmp_path)
    x, y = examples(5, 90)
    for other in (None, Validation(lambda model: logits(model, x), y)):
        with pytest.raises(FmflError, match="not the one that this run began with"):
            run_of(out=tmp_path, resume=True, validation=other)
    assert verify(tmp_path).accounts.rounds == 2


def test_a_run_that_was_killed_can_be_settled_and_still_resumed(honest, tmp_path):
    def die(entry):
        if entry.round == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_of(out=tmp_path, on_round=die)
    settle(tmp_path)
    assert verify(tmp_path).accounts.revenue == LIST_PRICE
    with pytest.raises(FmflError, match="settled already"):
        settle(tmp_path)
    assert run_of(out=tmp_path, resume=True).bill(0).net == honest.bill(0).net
    verify(tmp_path)


def test_a_higher_agreed_cost_lowers_a_share(honest):
    run = run_of(enrolments={"silo-0": Enrolment(agreed_cost=2)})
    assert run.bill(0).share < 0.6 * honest.bill(0).share
