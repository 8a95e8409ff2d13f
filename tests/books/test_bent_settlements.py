"""An operator bends a run that is billed by value, makes the sums agree, and signs the result."""

import pytest

from fmfl_flower.ledger.chain import BrokenBooks
from fmfl_flower.ledger.extract import check_extract, make_extract
from fmfl_flower.ledger.records import Event, Opening, Posting, Reply
from fmfl_flower.ledger.verify import verify
from tests.books.drafts import editing, forge
from tests.books.test_bends import changed, closing, third_round, trusting_box

SILO = "alder"


def settlement(bend):
    return lambda entry: bend(entry) if entry.kind == "settlement" else entry


def bill(bend):
    """Bend the silo's bill, with its net amount in step."""

    def apply(old):
        new = changed(old, **bend(old))
        more = new.charge - new.discount - new.refund - old.net
        return changed(new, net=new.net + more, amount=new.amount + more)

    return settlement(
        lambda e: changed(e, lines=tuple(apply(b) if b.silo == SILO else b for b in e.lines))
    )


def credit(**fields):
    return editing(SILO, 12, lambda line: {"credit": changed(line.credit, **fields)})


def dearer_tariff(entry):
    if not isinstance(entry, Opening):
        return entry
    return changed(entry, tariff=changed(entry.tariff, operator_cost=9000))


# Each with the complaint of `verify`. The silo's own extract is enough to see these.
OWN_BENDS = {
    "a higher charge": (bill(lambda b: {"charge": b.charge + 1}), "a charge of"),
    "a lower discount": (bill(lambda b: {"discount": b.discount - 1}), "a discount of"),
    "a lower refund": (bill(lambda b: {"refund": b.refund - 2}), "a refund of"),
    "a lower share": (bill(lambda b: {"share": b.share / 2}), "a share of"),
    "less credit than its line": (bill(lambda b: {"credit": b.credit / 2}), "a credit of"),
    "a net bill out of step": (bill(lambda b: {"net": b.net + 1}), "a net bill of"),
    "charged twice": (bill(lambda b: {"amount": b.net}), "an amount of"),
    "a credit that its facts do not give": (credit(value=0.1), "a credit of"),
    "an absence that never was": (credit(attendance=0.5), "an attendance of"),
    "a charge for no progress": (
        editing(SILO, 1, lambda _: {"postings": (Posting(kind="progress", round=1, amount=9),)}),
        "a charge of",
    ),
    "a fee for a missed round": (editing(SILO, 4, lambda _: {"missed_fee": 5}), "missed round"),
    "a dearer offer": (
        editing(SILO, 4, lambda line: {"offer": changed(line.offer, price=9000)}),
        "an offer at a list price",
    ),
    "a cost that the terms do not give": (dearer_tariff, "does not follow from its terms"),
}
# These take the other silos' lines, or the rounds' own records.
SHARED_BENDS = {
    "a better final model": (closing(lambda _: {"progress": 1.0}), "final model a progress"),
    "another model's progress": (third_round(lambda _: {"progress": 1.0}), "that it was sent has"),
    "a bill for more progress": (bill(lambda b: {"progress": 1.0}), "a charge of"),
    "a shortfall that never was": (settlement(lambda e: changed(e, shortfall=1)), "shortfall"),
    "a bill left out": (settlement(lambda e: changed(e, lines=e.lines[1:])), SILO),
    "a bill twice": (settlement(lambda e: changed(e, lines=e.lines * 2)), SILO),
    "no settlement": (settlement(lambda _: None), "lack the settlement"),
    "a settlement of open books": (lambda e: None if e.kind == "closing" else e, "no closing"),
    "a smaller surplus": (
        settlement(lambda e: changed(e, pool=changed(e.pool, prices=e.pool.prices - 100))),
        "pool.prices",
    ),
}


@pytest.mark.parametrize("rule", OWN_BENDS | SHARED_BENDS)
def test_each_bend_is_caught(original, tmp_path, rule):
    change, complaint = (OWN_BENDS | SHARED_BENDS)[rule]
    forged = forge(original / "run", tmp_path / "run", change)
    with pytest.raises(BrokenBooks, match=complaint):
        verify(forged)
    if rule in OWN_BENDS:
        extract = make_extract(forged, SILO)
        with pytest.raises(BrokenBooks, match=complaint):
            check_extract(extract, trusting_box(tmp_path / "box", extract))


def test_a_silo_is_not_billed_for_a_final_model_that_it_declined(original, tmp_path):
    change = closing(lambda entry: {"delivered_to": (*entry.delivered_to, "thrifty")})
    with pytest.raises(BrokenBooks, match="'thrifty' is listed for a final model"):
        verify(forge(original / "run", tmp_path / "run", change))


def test_a_silo_is_not_served_on_an_offer_that_it_declined_in_the_same_round(original, tmp_path):
    change = editing("thrifty", 4, lambda _: {"event": Event.SERVED, "reply": Reply.MISSING})
    with pytest.raises(BrokenBooks, match="served without having accepted"):
        verify(forge(original / "run", tmp_path / "run", change))


def test_the_commands_say_that_they_recomputed_the_settlement(run, original, tmp_path, fmfl):
    assert "Recomputed the settlement" in fmfl("verify", run)
    fmfl("extract", run, SILO, "--out", tmp_path / "own.json")
    checked = fmfl("check", tmp_path / "own.json", "--receipts", original / "boxes/0")
    assert "Your bill follows from your own lines" in checked
