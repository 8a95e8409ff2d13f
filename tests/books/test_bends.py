"""An operator bends one rule, makes every sum agree with the bend, and signs the result."""

from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmfl_flower.ledger.chain import BrokenBooks
from fmfl_flower.ledger.extract import check_extract, make_extract
from fmfl_flower.ledger.reading import read_entries
from fmfl_flower.ledger.receipts import ReceiptBox
from fmfl_flower.ledger.records import Closing, Event, Line, Posting, Round, Status
from fmfl_flower.ledger.verify import verify
from fmfl_flower.mechanism.registry import BUILT_IN
from tests.books.drafts import forge, revenue_of
from tests.books.scenarios import BY_VALUE, eventful_run, mechanism_for


@pytest.fixture(scope="module")
def honest(tmp_path_factory):
    """Acceptances are unsigned, so that a rule must catch each bend, and no signature does."""
    return cache(lambda name, seed: eventful_run(tmp_path_factory.mktemp("honest"), name, seed))


def changed(record, **fields):
    return record.model_copy(update=fields)


def figure(name, bend):
    """Bend one figure of an offer, and price the offer by the mechanism's own rule."""

    def apply(line, mechanism, size):
        if not line.offer or name not in line.offer.figures:
            return None
        figures = line.offer.figures | {name: bend(line.offer.figures[name], size)}
        amounts = {"price": mechanism.price(figures), "on_delivery": mechanism.on_delivery(figures)}
        return changed(line, offer=changed(line.offer, figures=figures, **amounts))

    return apply


def offer(field):
    def apply(line, mechanism, size):
        if line.offer:
            bent = changed(line.offer, **{field: getattr(line.offer, field) + size})
            return changed(line, offer=bent)
        return None

    return apply


def where(condition, bend):
    """Bend a line that meets the condition. `bend(line, fee, size)` returns its new fields."""
    return lambda line, mechanism, size: (
        changed(line, **bend(line, mechanism.catch_up(), size)) if condition(line) else None
    )


def raised(value, size):
    return value + size / 50


def holds_a_charge(line):
    return any(posting.held for posting in line.postings)


def a_fee(line, fee, size):
    return {"missed_fee": line.missed_fee + (fee or size)}


# Each bend, with the mechanisms under which it breaks a rule. The silo alone can see these.
VERIFIED, PRICED = ("verified", "stackelberg"), ("verified", "stackelberg", "paper")
AUCTIONS = ("auction", "auction-complete", "price-first", "randomized-auction")
GATED = tuple(name for name, kind in BUILT_IN.items() if kind.gated)
OWN_BENDS = {
    "a floor above the ceiling": (VERIFIED, figure("p_min", lambda v, size: 20 + size)),
    "a higher floor": (["verified"], figure("p_min", raised)),
    "a higher ceiling": (VERIFIED, figure("p_max", lambda v, size: 20 + size)),
    "a share past the cap": (VERIFIED, figure("share", lambda v, size: 2 + size)),
    "an invented contribution": (["paper"], figure("contribution", raised)),
    "no contribution": (VERIFIED, figure("contribution", lambda v, size: 0.0)),
    "a wider spread": (["paper"], figure("spread", lambda v, size: 9 + size)),
    "more output": (AUCTIONS, figure("output", raised)),
    "paid as another type": (AUCTIONS[2:], figure("paid_as", raised)),
    "a dearer price": (GATED, offer("price")),
    "less on delivery": (GATED, offer("on_delivery")),
    "a larger catch-up fee": (GATED, offer("catch_up")),
    "more missed rounds": (VERIFIED, offer("missed")),
    "more effort": (GATED, offer("effort")),
    "a fee when not sampled": (GATED, where(lambda line: line.event is Event.IDLE, a_fee)),
    "a fee when served": (GATED, where(lambda line: line.event is Event.SERVED, a_fee)),
    "a fee twice": (VERIFIED, where(lambda line: line.event is Event.DECLINED, a_fee)),
    "a fee for a passed audit": (
        VERIFIED,
        where(lambda line: line.event is Event.AUDITED and not line.missed_fee, a_fee),
    ),
    "a fee waived": (
        VERIFIED,
        where(lambda line: line.event is Event.DECLINED, lambda *_: {"missed_fee": 0}),
    ),
    "said to have declined": (
        GATED,
        where(
            lambda line: line.event is Event.IDLE,
            lambda line, fee, size: {"event": Event.DECLINED, "missed_fee": fee},
        ),
    ),
    "barred in good standing": (
        VERIFIED,
        where(
            lambda line: line.event is Event.IDLE and line.size,
            lambda line, fee, size: {"event": Event.BARRED, "missed_fee": fee},
        ),
    ),
    "a held charge collected": (
        PRICED,
        where(
            holds_a_charge,
            lambda line, *_: {"postings": tuple(changed(p, held=False) for p in line.postings)},
        ),
    ),
    "a further charge": (
        tuple(BUILT_IN),
        where(
            lambda line: True,
            lambda line, fee, size: {
                "postings": (*line.postings, Posting(kind="price", round=2, amount=size))
            },
        ),
    ),
    "a delivery marked down": (
        (*AUCTIONS, "contract"),
        where(
            lambda line: line.delivered,
            lambda line, fee, size: {"delivered": line.delivered / (1 + size)},
        ),
    ),
    "a weight past its size": (
        tuple(BUILT_IN),
        where(lambda line: line.weight, lambda line, fee, size: {"weight": line.size + size}),
    ),
}
# These rest on other silos' lines or enrolments, so it takes the whole ledger to see them.
SHARED_BENDS = {
    "a lower contribution": (VERIFIED, figure("contribution", lambda v, size: v / (1 + size / 50))),
    "another share": (VERIFIED, figure("share", lambda v, size: (v + size / 50) % 2)),
    "a dearer server": (["paper"], figure("server_cost", raised)),
    "another cohort": (["paper"], figure("cohort", lambda v, size: v + size)),
    "another efficiency": (AUCTIONS, figure("efficiency", lambda v, size: v / (1 + size))),
    "another rival": (["auction"], figure("rival", raised)),
    "a smaller transfer": (["public-goods"], figure("receives", lambda v, size: v - size)),
    "a cheaper link": (["contract"], figure("link", lambda v, size: v / (1 + size))),
}


def rebooked(before, after, later):
    """Return a silo's lines from `after` on, with the postings that its bent line calls for."""
    offer, lines = after.offer, [after]
    if before.delivered != after.delivered:
        scale = after.delivered / before.delivered
        postings = [
            changed(p, amount=round(p.amount * scale)) if p.kind == "on delivery" else p
            for p in after.postings
        ]
        lines = [changed(after, postings=tuple(postings))]
    for line in later:
        postings = line.postings
        if offer != before.offer:
            due = {
                "price": offer.price,
                "catch-up": offer.catch_up,
                "on delivery": round(offer.on_delivery * line.delivered),
            }
            postings = tuple(
                changed(p, amount=due[p.kind]) if p.round == offer.round else p for p in postings
            )
        lines.append(changed(line, postings=postings))
    return lines


def histories(run):
    lines = {}
    for entry in read_entries(run):
        for line in entry.lines if isinstance(entry, Round) else ():
            lines.setdefault(line.silo, {})[entry.round] = line
    return lines


def with_lines(lines):
    """Return the change that puts one silo's `lines`, by round, into the books."""

    def change(entry):
        if not isinstance(entry, Round) or (own := lines.get(entry.round)) is None:
            return entry
        new = tuple(own if line.silo == own.silo else line for line in entry.lines)
        return changed(entry, lines=new, revenue=revenue_of(new))

    return change


def trusting_box(folder, extract):
    """Return the box of a silo that was really sent the bent offers, and accepted them."""
    box = ReceiptBox(folder)
    for item in extract.items:
        if isinstance(line := item.record, Line) and line.offer:
            box.keep_acceptance(run=extract.run, silo=extract.silo, offer=line.offer)
    return box


def chances(run, mechanism, bend, size):
    """Yield each silo and round in which the bend changes something, with the bent lines."""
    for silo, lines in histories(run).items():
        # A reinstated silo's contribution is reported as unconfirmed.
        if any(line.status is Status.SUSPENDED for line in lines.values()):
            continue
        for number, line in list(lines.items())[1:]:
            if (bent := bend(line, mechanism, size)) not in (None, line):
                rounds = [later for later in lines if later > number]
                new = rebooked(line, bent, [lines[later] for later in rounds])
                yield silo, number, dict(zip([number, *rounds], new, strict=True))


@pytest.mark.parametrize("rule", OWN_BENDS | SHARED_BENDS)
@given(data=st.data(), size=st.integers(1, 40))
@settings(max_examples=5)
def test_each_bend_is_caught_in_the_round_that_it_is_made(
    honest, tmp_path_factory, rule, data, size
):
    names, bend = (OWN_BENDS | SHARED_BENDS)[rule]
    name = data.draw(st.sampled_from(names))
    seeds = (0, 1) if name in VERIFIED else (0,)  # with like and with unlike agreed costs
    found = [
        (run, *chance)
        for run in (honest(name, seed) for seed in seeds)
        for chance in chances(run, mechanism_for(name), bend, size)
    ]
    run, silo, number, lines = data.draw(st.sampled_from(found))
    folder = tmp_path_factory.mktemp("bent")
    forged = forge(run, folder / "run", with_lines(lines))
    with pytest.raises(BrokenBooks, match=rf"\(round {number}\)"):
        verify(forged)
    if rule in OWN_BENDS and name in GATED:  # without offers, it has signed nothing
        extract = make_extract(forged, silo)
        with pytest.raises(BrokenBooks, match=rf"\(round {number}\)"):
            check_extract(extract, trusting_box(folder / "box", extract))


def third_round(bend):
    return lambda e: changed(e, **bend(e)) if isinstance(e, Round) and e.round == 3 else e


def closing(bend):
    return lambda entry: changed(entry, **bend(entry)) if isinstance(entry, Closing) else entry


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (third_round(lambda entry: {"cost": -1}), "its cost of -0.01"),
        (third_round(lambda entry: {"cost": 500}), "its cost of 5.00"),
        (
            third_round(lambda e: {"lines": e.lines[1:], "revenue": revenue_of(e.lines[1:])}),
            "'alder' has no line",
        ),
        (closing(lambda entry: {"delivered_to": entry.delivered_to[1:]}), "is not listed"),
        (closing(lambda entry: {"undelivered": ("free",)}), "'free' is listed"),
        (closing(lambda entry: {"undelivered": ("nobody",)}), "'nobody' is listed"),
        (lambda e: changed(e, silo="a friend") if e.kind == "credit" else e, "no member"),
        (
            lambda e: changed(e, kind="reinstatement", amount=0) if e.kind == "credit" else e,
            "reinstated without being suspended",
        ),
    ],
)
def test_a_bend_outside_the_silos_lines_is_caught(run, tmp_path, change, complaint):
    with pytest.raises(BrokenBooks, match=complaint):
        verify(forge(run, tmp_path / "forged", change))


def test_a_higher_cost_than_the_offers_share_out_is_caught(per_round, tmp_path):
    change = third_round(lambda entry: {"cost": entry.cost + 500})
    with pytest.raises(BrokenBooks, match="with a share of"):
        verify(forge(per_round / "run", tmp_path / "forged", change))


@given(
    name=st.sampled_from([*BUILT_IN, *VERIFIED * 2, *[BY_VALUE] * 4]), seed=st.integers(0, 2**16)
)
@settings(max_examples=15)
def test_honest_books_hold_whatever_befalls_the_run(tmp_path_factory, name, seed):
    folder = tmp_path_factory.mktemp("eventful")
    run = eventful_run(folder / "run", name, seed, boxes=folder)
    accounts = verify(run).accounts
    for silo, account in accounts.silos.items():
        if any((box := ReceiptBox(folder / silo)).receipts()):
            assert check_extract(make_extract(run, silo), box).account.paid == account.paid


def test_a_silo_sees_a_slightly_lower_contribution_unless_agreed_costs_differ(honest, tmp_path):
    _, bend = SHARED_BENDS["a lower contribution"]
    extracts = []
    for seed in (0, 1):
        run = honest("verified", seed)
        silo, _, lines = next(chances(run, mechanism_for("verified"), bend, 1))
        extracts.append(make_extract(forge(run, tmp_path / str(seed), with_lines(lines)), silo))
    like, unlike = extracts
    with pytest.raises(BrokenBooks, match=r"a contribution of .* by its own lines"):
        check_extract(like, trusting_box(tmp_path / "like", like))
    found = check_extract(unlike, trusting_box(tmp_path / "unlike", unlike))
    assert any("agreed costs" in doubt for doubt in found.on_trust)


def test_a_fee_for_an_absence_that_the_silo_can_gainsay_is_pointed_out(honest, tmp_path):
    run = honest("verified", 0)
    silo, number = next(
        (silo, number)
        for silo, lines in histories(run).items()
        for number, line in lines.items()
        if line.event is Event.ABSENT and line.offer
    )
    extract = make_extract(run, silo)
    found = check_extract(extract, trusting_box(tmp_path, extract))
    assert any(f"the fee for round {number}" in doubt for doubt in found.on_trust)


def test_the_commands_say_what_they_could_not_confirm(run, original, tmp_path, fmfl, monkeypatch):
    key = verify(run).head.operator_key
    fmfl("extract", run, "alder", "--out", tmp_path / "alder.json")
    checked = fmfl("check", tmp_path / "alder.json", "--receipts", original / "boxes/0")
    assert "it signed your receipts too" in checked and "the measurements" in checked
    own = fmfl("verify", run)
    assert "The books hold" in own and "this machine's own" in own
    assert "signed by their silos" not in own and "only the books say so" in own

    monkeypatch.setenv("FMFL_HOME", str(tmp_path / "auditor"))
    foreign = fmfl("verify", run)
    assert "signer is NOT confirmed" in foreign and "The books hold" not in foreign
    assert "The books hold" in fmfl("verify", run, "--key", key)
    assert not (tmp_path / "auditor").exists()
