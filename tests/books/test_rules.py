"""Books that are properly signed, and wrong."""

import pytest

from fmfl_flower.ledger.chain import BrokenBooks
from fmfl_flower.ledger.records import Answer, Event, Line, Offer, Opening, Posting, Reply, Round
from fmfl_flower.ledger.verify import verify
from fmfl_flower.mechanism.protocol import Mechanism
from fmfl_flower.mechanism.registry import BUILT_IN
from tests.books.drafts import editing, forge, write
from tests.books.toy import federate


class Tariff(Mechanism):
    def price(self, figures):
        return round(100 * figures["rate"])

    def on_delivery(self, figures):
        return -40

    def catch_up(self):
        return 70


def offer(number, **fields):
    return Offer(
        round=number, **{"price": 200, "on_delivery": -40, "figures": {"rate": 2}} | fields
    )


def line(event, reply=Reply.AGGREGATED, *postings, accept=True, **fields):
    posted = [Posting(kind=k, round=r, amount=a, held=bool(held)) for k, r, a, *held in postings]
    answer = Answer(accept=accept)
    return Line(silo="a", event=event, reply=reply, postings=posted, answer=answer, **fields)


def story():
    """Served in full; silent, so its charge is held; back, declining; then catching up."""
    return {
        1: line(Event.FIRST_CONTACT, offer=offer(2)),
        2: line(
            Event.SERVED,
            Reply.AGGREGATED,
            ("price", 2, 200),
            ("on delivery", 2, -30),
            delivered=0.75,
            offer=offer(3),
        ),
        3: line(Event.SERVED, Reply.MISSING, ("price", 3, 200, "held")),
        4: line(Event.AUDITED, Reply.MEASURED, ("price", 3, 200), offer=offer(5), accept=False),
        5: line(
            Event.DECLINED, Reply.NOT_ASKED, missed_fee=70, offer=offer(6, catch_up=70, missed=1)
        ),
        6: line(Event.SERVED, Reply.MALFORMED, ("price", 6, 200), ("catch-up", 6, 70)),
    }


def books(folder, lines, **fields):
    return write(folder, [[each] for each in lines.values()], mechanism="tariff", **fields)


def test_a_story_worked_out_by_hand_holds(tmp_path):
    found = verify(books(tmp_path, story()), mechanism=Tariff)
    assert found.accounts.silos["a"].paid == found.accounts.revenue == 200 - 30 + 200 + 200 + 70
    assert (found.prices_recomputed, found.offers) == (True, {"unsigned": 3, "not accepted": 1})


def postings(*posted):
    return {"postings": line(Event.SERVED, Reply.AGGREGATED, *posted).postings}


@pytest.mark.parametrize(
    ("number", "change", "complaint"),
    [
        (1, {"offer": offer(2, price=201)}, "offered a price of 2.01 .* figures give 2.00"),
        (1, {"offer": offer(2, on_delivery=0)}, "0.00 on delivery"),
        (1, {"offer": offer(2, figures={})}, "give no price"),
        (1, {"offer": offer(3)}, "offer for round 3"),
        (1, postings(("price", 1, 200)), "no accepted offer supports"),
        (1, {"missed_fee": 140}, "no missed round explains"),
        (2, postings(("price", 2, 201), ("on delivery", 2, -30)), "posting of 2.01"),
        (2, postings(*[("price", 2, 200)] * 2, ("on delivery", 2, -30)), "posting of 2.00"),
        (2, postings(("price", 2, 200)), r"lacks a posting of -0.30 \(on delivery"),
        (2, {"delivered": 1.5}, "delivered share of 1.5"),
        (2, {"missed_fee": 70}, "no missed round explains"),
        (3, postings(("price", 3, 200)), "no accepted offer supports"),
        (4, postings(("price", 3, 250)), "posting of 2.50"),
        (5, postings(("price", 3, 200)), r"2.00 \(price, round 3\), which no"),
        (5, {"event": Event.SERVED}, "without having accepted"),
        (5, {"missed_fee": 71}, "no missed round explains"),
        (5, {"offer": offer(6, catch_up=140, missed=2)}, "1.40, with arrears of 0.70"),
        (6, {"offer": offer(7, catch_up=70, missed=1)}, "0.70, with arrears of 0.00"),
        (6, {"delivered": 1.0}, "its reply being malformed"),
    ],
)
def test_each_broken_rule_names_its_entry_and_silo(tmp_path, number, change, complaint):
    lines = story()
    lines[number] = lines[number].model_copy(update=change)
    with pytest.raises(
        BrokenBooks, match=rf"^Entry {number} \(round {number}\): silo 'a' .*{complaint}"
    ):
        verify(books(tmp_path, lines), mechanism=Tariff)


def test_a_held_charge_falls_due_when_the_silo_is_heard_from(tmp_path):
    lines = story()
    lines[4] = lines[4].model_copy(update=postings())
    with pytest.raises(BrokenBooks, match=r"Entry 4 .* lacks a posting of 2.00 \(price, round 3"):
        verify(books(tmp_path, lines), mechanism=Tariff)


def test_an_observing_run_may_charge_nobody(tmp_path):
    with pytest.raises(BrokenBooks, match=r"Entry 2 .* no accepted offer supports"):
        verify(books(tmp_path, story(), observe=True), mechanism=Tariff)


def test_a_silo_has_one_line_a_round(tmp_path):
    with pytest.raises(BrokenBooks, match="two lines"):
        verify(write(tmp_path, [[Line(silo="a", event=Event.SERVED)] * 2]))


def test_in_a_wide_round_the_first_bad_line_is_the_one_named(tmp_path):
    lines = [Line(silo=str(n), event=Event.ABSENT, missed_fee=n in (70, 99)) for n in range(100)]
    with pytest.raises(BrokenBooks, match="silo '70'"):
        verify(write(tmp_path, [lines]))


def test_a_mechanism_that_a_ledger_names_is_never_imported(tmp_path, monkeypatch, fmfl):
    (tmp_path / "trap.py").write_text("raise SystemExit('imported')")
    monkeypatch.syspath_prepend(tmp_path)
    lines = story()
    lines[4] = lines[4].model_copy(update={"offer": offer(5, price=999)})
    write(tmp_path / "run", [[each] for each in lines.values()], mechanism="trap:Tariff")
    assert "Prices were NOT recomputed" in fmfl("verify", tmp_path / "run")
    with pytest.raises(BrokenBooks, match=r"9\.99"):
        verify(tmp_path / "run", mechanism=Tariff)


def in_round(number, **fields):
    def change(entry):
        chosen = isinstance(entry, Round) and entry.round == number
        return entry.model_copy(update=fields) if chosen else entry

    return change


def signed_as(signature):
    return lambda line: {"answer": line.answer.model_copy(update={"signature": signature})}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (in_round(3, revenue=1), r"Entry 3 \(round 3\): its revenue is 1 "),
        (in_round(3, round=2), "it follows round 2"),
        (editing("elm", 3, signed_as("00" * 64)), "Entry 3 .* 'elm' has an acceptance that lacks"),
        (editing("elm", 3, signed_as(None)), "'elm' has an acceptance that lacks"),
        (lambda entry: None if isinstance(entry, Opening) else entry, "does not state the terms"),
    ],
)
def test_a_real_run_rewritten_by_its_operator_fails(run, tmp_path, change, complaint):
    with pytest.raises(BrokenBooks, match=complaint):
        verify(forge(run, tmp_path / "forged", change))


def test_the_terms_cannot_change_in_mid_run(run, tmp_path):
    terms = verify(run).accounts.opening

    def change(entry):
        cheaper = terms.model_copy(update={"terms": terms.terms | {"xi": 123}})
        return cheaper if entry.kind == "credit" else entry

    with pytest.raises(BrokenBooks, match=r"Entry 6: the terms changed: terms\.xi"):
        verify(forge(run, tmp_path / "forged", change))


@pytest.mark.parametrize("observe", [False, True])
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_mechanism_keeps_the_money_rules(tmp_path, name, observe):
    mechanism = BUILT_IN[name]()
    found = verify(federate(tmp_path, mechanism=mechanism, observe=observe, rounds=6))
    assert found.prices_recomputed
    assert bool(found.offers) == mechanism.gated
    assert found.accounts.revenue == sum(silo.paid for silo in found.accounts.silos.values())
