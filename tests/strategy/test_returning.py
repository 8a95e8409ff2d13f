"""Nodes that come back under another id, resumed runs, and the end of a run."""

from dataclasses import replace

import pytest
from flwr.app import ArrayRecord

from fmfl_flower import IncentiveStrategy, participation_mod
from fmfl_flower.errors import FmflError
from fmfl_flower.federation.member import Purse
from fmfl_flower.federation.notices import Cargo
from fmfl_flower.ledger.extract import check_extract, make_extract
from fmfl_flower.ledger.receipts import ReceiptBox
from fmfl_flower.ledger.records import Enrolment, Status
from fmfl_flower.ledger.verify import verify
from fmfl_flower.mechanism.verified import Verified
from fmfl_flower.mechanism.verified.terms import VerifiedTerms
from fmfl_flower.strategy.mod import notice_in
from tests.strategy.harness import Run, inner

OLD, NEW = 2, 99
CEILING = 2200


def by_id(grid):
    return {}


def restart(run, *, after, away=0):
    """Return an `on_round` under which silo 0's node leaves, and comes back with a new id."""
    node = run.grid.contexts[OLD]

    def on_round(entry):
        if entry.round == after:
            del run.grid.contexts[OLD]
        if entry.round == after + away:
            run.grid.contexts[NEW] = replace(node, node_id=NEW)
        run.connect()

    return on_round


@pytest.mark.parametrize("away", [0, 2])
def test_a_node_under_a_new_id_owes_only_the_rounds_that_it_was_away(face, tmp_path, away):
    run = Run(face)
    run.per_round(5 + away, out=tmp_path, names=by_id, on_round=restart(run, after=4, away=away))
    first = verify(tmp_path).accounts.silos[str(NEW)].line
    assert first.missed_fee == first.offer.catch_up == away * CEILING
    assert first.accepted and "does not pay again" in first.reason


def test_an_unnamed_newcomer_that_replaces_nobody_owes_the_rounds_before_it(face, tmp_path):
    run = Run(face)
    node = run.grid.contexts.pop(OLD)

    def join(entry):
        run.grid.contexts |= {OLD: node} if entry.round == 4 else {}
        run.connect()

    run.per_round(5, out=tmp_path, names=by_id, on_round=join)
    assert verify(tmp_path).accounts.silos[str(OLD)].line.missed_fee == 3 * CEILING


def test_a_signing_node_is_known_by_its_key_and_its_budget_counts_both_names(face, tmp_path):
    out, folder = tmp_path / "run", tmp_path / "silo"
    run = Run(face, 6, {0: participation_mod(folder=folder)})
    names = {node: f"host-{node}" for node in (*run.grid.contexts, NEW)}
    run.per_round(8, out=out, names=lambda _: names, on_round=restart(run, after=4))
    paid = 0
    for name in (names[OLD], names[NEW]):
        account = check_extract(make_extract(out, name), ReceiptBox(folder)).account
        paid += account.paid
    assert 0 < verify(out).accounts.silos[names[NEW]].paid < CEILING
    # The offer that it accepted last under its old name is on no receipt, so it counts too.
    assert paid < Purse.load(folder).committed < paid + CEILING


@pytest.mark.parametrize("signs", [False, True])
def test_under_a_list_price_a_node_under_a_new_id_pays_once(face, tmp_path, signs):
    out, folder = tmp_path / "run", tmp_path / "silo"
    run = Run(face, 6, {0: participation_mod(folder=folder, budget=20)} if signs else {})
    run.wrapped(9, out=out, names=by_id, on_round=restart(run, after=4, away=1))
    silos = verify(out).accounts.silos
    assert silos[str(OLD)].paid == 0
    assert silos[str(NEW)].paid == pytest.approx(Run(face).wrapped(9).bill(0).net, abs=20)
    assert not signs or Purse.load(folder).committed == silos[str(NEW)].paid


def test_a_suspension_follows_the_key(face, tmp_path):
    run = Run(face, 6, {0: [participation_mod(folder=tmp_path / "silo"), "no_update"]})
    run.wrapped(6, out=tmp_path / "run", names=by_id, on_round=restart(run, after=4))
    silos = verify(tmp_path / "run").accounts.silos
    assert silos[str(NEW)].status is silos[str(OLD)].status is Status.SUSPENDED
    assert "suspended in round 3" in silos[str(NEW)].reason


def test_a_resume_among_strangers_is_refused_and_books_nothing(face, tmp_path):
    Run(face).wrapped(3, out=tmp_path)
    before = verify(tmp_path).head
    with pytest.raises(FmflError, match=r"such as 'silo-0'.* Each would pay again"):
        Run(face).wrapped(5, out=tmp_path, resume=True, names=by_id)
    assert verify(tmp_path).head == before


def test_recorded_enrolments_hold_in_a_resumed_run_that_is_not_given_them(face, tmp_path):
    enrolments = {f"silo-{n}": Enrolment(agreed_cost=1 + n) for n in range(6)}
    Run(face).wrapped(3, out=tmp_path / "parts", enrolments=enrolments)
    resumed = Run(face).wrapped(5, out=tmp_path / "parts", resume=True)
    whole = Run(face).wrapped(5, enrolments=enrolments)
    assert resumed.lines(0)[-1].offer == whole.lines(0)[-1].offer
    verify(tmp_path / "parts")


def test_a_term_that_a_later_release_adds_refuses_a_resume_only_if_it_is_changed(tmp_path):
    class LaterTerms(VerifiedTerms):
        surcharge: float = 0

    class Earlier(Verified):
        pass

    class Later(Verified):
        terms: LaterTerms

    Run("message").wrapped(2, out=tmp_path, mechanism=Earlier())
    with pytest.raises(FmflError, match=r"terms\.surcharge"):
        Run("message").wrapped(3, out=tmp_path, resume=True, mechanism=Later(surcharge=1))
    Run("message").wrapped(3, out=tmp_path, resume=True, mechanism=Later())
    assert verify(tmp_path, mechanism=Later).accounts.rounds == 3


@pytest.mark.parametrize("evaluated", [0, 1])
def test_the_books_list_a_delivery_only_if_it_was_made(face, tmp_path, evaluated):
    run = Run(face, 3, {0: participation_mod})
    run.wrapped(3, inner(face, fraction_evaluate=evaluated), out=tmp_path)
    closing = verify(tmp_path).accounts.closing
    got = [f"silo-{n}" for n in range(3) if (run.last_model(n)[0] == run.model[0]).all()]
    assert list(closing.delivered_to) == got == ["silo-0", "silo-1", "silo-2"][: 1 + 2 * evaluated]
    assert len(closing.undelivered) == 3 - len(got)


def test_a_delivery_that_fails_is_not_listed_until_a_resume_makes_it(face, tmp_path):
    def down_at_the_end(message, context, call_next):
        if (notice := notice_in(message)) and notice.cargo is Cargo.FINAL:
            raise TimeoutError
        return call_next(message, context)

    for mods, undelivered in ([down_at_the_end], ("silo-0",)), ([], ()):
        run = Run(face, 3, {0: [*mods, participation_mod], 1: participation_mod})
        run.wrapped(3, inner(face, fraction_evaluate=0), out=tmp_path, resume=not mods)
        assert verify(tmp_path).accounts.closing.undelivered == (*undelivered, "silo-2")


def test_messages_outlive_a_timeout_of_more_than_twelve_hours():
    lives, two_days = [], 48 * 3600

    def note(message, context, call_next):
        lives.append(message.metadata.ttl)
        return call_next(message, context)

    run = Run("message", 3, {0: [note, participation_mod]})
    IncentiveStrategy(inner("message")).start(run.grid, ArrayRecord(run.start), 2, two_days)
    assert len(lives) == 6 and min(lives) >= two_days
