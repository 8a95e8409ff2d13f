"""A silo's defence against an operator who holds the signing key."""

import shutil

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.book import Ledger
from fmfl_flower.ledger.chain import BrokenBooks
from fmfl_flower.ledger.extract import check_extract, make_extract, read_extract
from fmfl_flower.ledger.keys import operator_key, public_hex
from fmfl_flower.ledger.reading import read_accounts
from fmfl_flower.ledger.receipts import ReceiptBox, acceptance_holds, sign_acceptance
from fmfl_flower.ledger.records import Answer, Event, Line, Offer, Opening, Posting, Round
from fmfl_flower.ledger.verify import verify
from tests.books.drafts import START, commit, editing, forge, opening
from tests.books.toy import SILOS, federate


@pytest.fixture
def box_of(original, tmp_path):
    def box(silo):
        own = original / "boxes" / str(list(SILOS).index(silo))
        return ReceiptBox(shutil.copytree(own, tmp_path / f"box-{silo}", dirs_exist_ok=True))

    return box


def keep_receipts(box, wanted):
    kept = [receipt for receipt in box.receipts() if wanted(receipt)]
    (box.folder / "receipts.jsonl").unlink()
    for receipt in kept:
        box.keep_receipt(receipt)
    return box


@pytest.mark.parametrize("silo", SILOS)
def test_an_honest_extract_agrees_and_shows_no_other_silo(run, box_of, silo):
    extract = make_extract(run, silo)
    found = check_extract(extract, box_of(silo))
    accounts = read_accounts(run).silos
    assert (found.account.paid, found.unconfirmed) == (accounts[silo].paid, 0)
    assert found.receipts >= 9
    text = extract.model_dump_json()
    for other in SILOS.keys() - {silo}:
        assert f'"{other}' not in text
        assert (accounts[other].key or other) not in text


def test_missed_receipts_and_a_write_cut_short_do_no_harm(run, box_of):
    box = box_of("birch")
    later = next(receipt for receipt in box.receipts() if receipt.round == 9)
    keep_receipts(box, lambda receipt: receipt.round == 2)
    with (box.folder / "receipts.jsonl").open("a") as file:
        file.write('\n{"format":1,"run":"')
    box.keep_receipt(later)
    found = check_extract(make_extract(run, "birch"), box)
    assert (found.receipts, found.unconfirmed) == (2, 4)


@pytest.mark.parametrize("wanted", [lambda r: True, lambda r: r.round == 12])
@pytest.mark.parametrize("victim", ["elm", "alder"])
def test_rewritten_history_is_exposed_even_if_the_line_was_another_silos(
    run, box_of, tmp_path, victim, wanted
):
    forged = forge(run, tmp_path / "forged", editing(victim, 4, lambda _: {"reason": "rewritten"}))
    with pytest.raises(BrokenBooks, match="holds a receipt for another history"):
        check_extract(make_extract(forged, "elm"), keep_receipts(box_of("elm"), wanted))


def test_history_cut_short_and_signed_again_is_exposed(run, box_of, tmp_path):
    def cut(entry):
        late = isinstance(entry, Round) and entry.round > 9
        return None if late or entry.kind in ("closing", "settlement") else entry

    with pytest.raises(BrokenBooks, match="Entry 11 is missing from the extract"):
        check_extract(make_extract(forge(run, tmp_path / "cut", cut), "elm"), box_of("elm"))


def test_a_dropped_credit_is_exposed(run, box_of, tmp_path):
    forged = forge(run, tmp_path / "forged", lambda e: None if e.kind == "credit" else e)
    with pytest.raises(BrokenBooks, match="another history"):
        check_extract(make_extract(forged, "birch"), box_of("birch"))


def test_rewritten_terms_are_exposed(run, box_of, tmp_path):
    def change(entry):
        if not isinstance(entry, Opening):
            return entry
        return entry.model_copy(update={"terms": entry.terms | {"currency": "EUR"}})

    with pytest.raises(BrokenBooks, match="another history"):
        check_extract(make_extract(forge(run, tmp_path / "forged", change), "elm"), box_of("elm"))


def test_books_begun_again_under_a_new_run_or_key_are_exposed(run, box_of, tmp_path, monkeypatch):
    renamed = forge(run, tmp_path / "renamed", lambda entry: entry, run="new")
    with pytest.raises(BrokenBooks, match="no receipt or acceptance from the run"):
        check_extract(make_extract(renamed, "elm"), box_of("elm"))
    monkeypatch.setenv("FMFL_HOME", str(tmp_path / "home"))
    with pytest.raises(FmflError, match="was signed by the key"):
        make_extract(run, "elm")
    rekeyed = forge(run, tmp_path / "rekeyed", lambda entry: entry, key=operator_key())
    with pytest.raises(BrokenBooks, match="not signed by the same key"):
        check_extract(make_extract(rekeyed, "elm"), box_of("elm"))


def sale(folder, box, *, accepted, recorded, charged):
    """Book one sale with a receipt each round. The silo accepted the prices in `accepted`."""
    with Ledger(folder) as ledger:
        ledger.begin(opening(mechanism="custom"), START)
        for price in accepted:
            box.keep_acceptance(run=ledger.run_id, silo="a", offer=Offer(round=2, price=price))
        offered = {"offer": Offer(round=2, price=recorded), "answer": Answer(accept=True)}
        commit(ledger, 1, [Line(silo="a", event=Event.FIRST_CONTACT, **offered)])
        box.keep_receipt(ledger.receipt("a"))
        posting = Posting(kind="price", round=2, amount=charged)
        commit(ledger, 2, [Line(silo="a", event=Event.SERVED, postings=[posting])])
        box.keep_receipt(ledger.receipt("a"))
    return make_extract(folder, "a")


@pytest.mark.parametrize(
    ("accepted", "recorded", "charged", "complaint"),
    [
        ([], 300, 300, "an offer that it never accepted"),
        ([200], 300, 300, "an offer that it never accepted"),
        ([200], 200, 300, "posting of 3.00"),
    ],
)
def test_an_invented_charge_is_exposed_though_the_receipts_show_it(
    tmp_path, accepted, recorded, charged, complaint
):
    box = ReceiptBox(tmp_path / "box")
    extract = sale(tmp_path / "run", box, accepted=accepted, recorded=recorded, charged=charged)
    with pytest.raises(BrokenBooks, match=f"Entry 2 .*{complaint}"):
        check_extract(extract, box)


@pytest.mark.parametrize("price", [200, 210])
def test_a_round_offered_again_after_a_kill_is_no_fraud(tmp_path, price):
    box = ReceiptBox(tmp_path / "box")
    extract = sale(tmp_path / "run", box, accepted=[200, 210], recorded=price, charged=price)
    assert check_extract(extract, box).account.paid == price


def test_every_silo_agrees_with_a_real_run_that_died_in_mid_round(tmp_path, monkeypatch):
    def die_in_round_6(ledger, entry, **checkpoint):
        if entry.round == 6:
            raise KeyboardInterrupt
        real_commit(ledger, entry, **checkpoint)

    real_commit, run, boxes = Ledger.commit, tmp_path / "run", tmp_path / "boxes"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Ledger, "commit", die_in_round_6)
        federate(run, boxes=boxes)
    federate(run, boxes=boxes, resume=True)
    accounts = verify(run).accounts
    for place, silo in enumerate(SILOS):
        found = check_extract(make_extract(run, silo), ReceiptBox(boxes / str(place)))
        assert (found.account.paid, found.account.round) == (accounts.silos[silo].paid, 8)


def test_an_acceptance_is_good_for_one_run_silo_round_and_price():
    key, offer = Ed25519PrivateKey.generate(), Offer(round=2, price=200)
    facts = {"run": "r", "silo": "a", "offer": offer}
    signature = sign_acceptance(key, **facts)
    assert acceptance_holds(public_hex(key), signature, **facts)
    changes = [{"run": "s"}, {"silo": "b"}] + [
        {"offer": offer.model_copy(update={name: 3})}
        for name in ("round", "price", "on_delivery", "catch_up", "effort")
    ]
    assert not any(acceptance_holds(public_hex(key), signature, **facts | c) for c in changes)
    for bad_key, bad_signature in [
        ("zz", signature),
        (public_hex(key), ""),
        ("00" * 32, "00" * 64),
    ]:
        assert not acceptance_holds(bad_key, bad_signature, **facts)


def test_the_commands_take_an_extract_from_operator_to_silo(run, box_of, tmp_path, fmfl):
    path = tmp_path / "birch.json"
    fmfl("extract", run, "birch", "--out", path)
    assert "agrees with your 13 receipts" in fmfl(
        "check", path, "--receipts", box_of("birch").folder
    )
    assert fmfl("statement", path) == fmfl("statement", run, "birch")
    with pytest.raises(BrokenBooks, match="is for 'birch', not for 'elm'"):
        fmfl("check", path, "--receipts", box_of("elm").folder)
    with pytest.raises(BrokenBooks, match="not by abab"):
        fmfl("check", path, "--receipts", box_of("birch").folder, "--key", "ab" * 32)
    with pytest.raises(FmflError, match="64 hexadecimal digits"):
        fmfl("check", path, "--receipts", box_of("birch").folder, "--key", "operator.pub")
    path.write_text(path.read_text().replace("-125", "-925"))
    with pytest.raises(BrokenBooks, match="extract was edited"):
        read_extract(path)
    with pytest.raises(FmflError, match="is not an extract"):
        read_extract(run / "ledger.sqlite")
