import csv
import shutil
from collections import defaultdict
from decimal import Decimal
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmfl_flower.errors import FmflError
from fmfl_flower.invoicing.bills import converted
from fmfl_flower.invoicing.documents import rounded, taxed
from fmfl_flower.ledger.acts import credit
from fmfl_flower.ledger.chain import BrokenBooks
from fmfl_flower.ledger.summary import summarise
from fmfl_flower.ledger.verify import verify
from fmfl_flower.mechanism.registry import BUILT_IN
from tests.books.drafts import editing, forge
from tests.books.outcomes import unsettled
from tests.books.test_gain import words_of
from tests.books.toy import SILOS, federate

SETTINGS = """
tax_percent = 19
payment_days = 14
[operator]
name = "Hub Ltd"
payment = "IBAN XX00 1234"
[members.alder]
name = "Alder & Co"
address = '''
1 Mill Lane
Northtown'''
[members.elm]
tax_percent = 0
note = "Reverse charge."
"""
AMOUNTS = st.dictionaries(st.sampled_from("abcde"), st.integers(-(10**15), 10**15), min_size=1)
Verified = BUILT_IN["verified"]


@pytest.fixture(autouse=True)
def billing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("billing.toml").write_text(SETTINGS)
    return Path("billing.toml")


def lines_of(run):
    (table,) = run.glob("invoices/invoices-*.csv")
    with table.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def totals(run, column, by="silo"):
    sums = defaultdict(Decimal)
    for line in lines_of(run):
        sums[line[by]] += Decimal(line[column])
    return sums


def bills(run):
    return {silo.name: Decimal(str(silo.paid)) for silo in summarise(run).silos}


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.*") if path.suffix != ".lock"}


def pages_for(run, silo):
    return [words_of(page) for page in sorted(run.glob(f"invoices/*-{silo}.html"))]


def test_each_member_gets_one_numbered_document_that_matches_the_books(run, fmfl):
    screen, head = fmfl("invoice", run, "--date", "2030-02-20"), verify(run).head
    assert "Issued 7 documents" in screen
    assert totals(run, "net") == bills(run)
    series = f"INV-{head.run[:8].upper()}"
    assert list(totals(run, "net", by="number")) == [f"{series}-00{n}" for n in range(1, 8)]
    assert {(line["due_date"], line["ledger_hash"]) for line in lines_of(run)} == {
        ("2030-03-06", head.hash)
    }
    net, tax = bills(run)["alder"], totals(run, "tax")["alder"]
    assert abs(tax - net * Decimal("0.19")) <= Decimal("0.005") < tax
    (page,) = pages_for(run, "alder")
    assert "From Hub Ltd To Alder & Co 1 Mill Lane Northtown" in page
    assert f"Net amount {net:.2f} Tax at 19% {tax} Total in credits {net + tax}" in page
    assert f"by 6 March 2030, quoting {series}-001. IBAN XX00 1234" in page
    assert head.hash in page
    assert not any(f" {other} " in page for other in SILOS.keys() - {"alder"})
    assert totals(run, "tax")["elm"] == 0
    assert "Reverse charge." in pages_for(run, "elm")[0]


def test_what_was_issued_never_changes(run, fmfl, billing):
    fmfl("invoice", run, "--date", "2030-01-01")
    first = files_in(run / "invoices")
    billing.write_text(SETTINGS.replace("19", "21").replace("Hub", "Spoke"))
    screen = fmfl("invoice", run, "--date", "2030-06-01")
    assert "Nothing new to bill" in screen and "have changed" in screen
    fmfl("invoice", run, "--out", "again")
    assert files_in(run / "invoices") == files_in(Path("again")) == first


def test_a_later_credit_is_a_credit_note_at_the_rate_of_the_invoice(run, fmfl, billing):
    fmfl("invoice", run)
    first = lines_of(run)
    credit(run, "alder", amount="0.50", reason="a slow server")
    billing.write_text('number_prefix = "NEW"' + SETTINGS.replace("19", "21"))
    fmfl("invoice", run)
    *kept, added = lines_of(run)
    assert kept == first
    assert added["number"] == first[0]["number"][:-1] + "8"
    assert [added[key] for key in ("type", "net", "tax", "corrects")] == [
        *("credit note", "-0.50", "-0.10", first[0]["number"])
    ]
    assert "We owe you 0.60 credits" in pages_for(run, "alder")[1]


def test_a_longer_run_is_billed_for_the_difference_only(tmp_path, fmfl):
    run = federate(tmp_path / "run", rounds=4)
    fmfl("invoice", run)
    first, before = lines_of(run), bills(run)
    federate(run, rounds=8, resume=True)
    fmfl("invoice", run)
    assert lines_of(run)[: len(first)] == first
    assert totals(run, "net") == bills(run) != before


def test_a_wrong_invoice_is_cancelled_to_the_cent_and_issued_again(run, fmfl, billing):
    fmfl("invoice", run)
    billing.write_text(SETTINGS.replace('name = "Alder & Co"', 'name = "Alder SA"\ntax_percent=0'))
    with pytest.raises(FmflError, match="no silo 'aldre'"):
        fmfl("invoice", run, "--reissue", "aldre")
    fmfl("invoice", run, "--reissue", "alder")
    wrong, cancellation, right = pages_for(run, "alder")
    assert "Alder & Co" in wrong and "Alder & Co" in cancellation and "Alder SA" in right
    assert f"This cancels {lines_of(run)[0]['number']} in full" in cancellation
    assert totals(run, "gross")["alder"] == bills(run)["alder"]
    screen = fmfl("invoice", run)
    assert "Nothing new" in screen and "have changed" not in screen


def test_without_settings_there_are_drafts_and_a_file_to_fill_in(run, fmfl, billing):
    billing.unlink()
    for _ in range(2):
        assert "Nothing was issued" in fmfl("invoice", run)
    assert "This is a draft" in pages_for(run, "elm")[0]
    assert not (run / "invoices.json").exists()
    billing.write_text(billing.read_text().replace('name = ""', 'name = "Hub"', 1))
    assert "Issued 7" in fmfl("invoice", run)
    assert lines_of(run)[0]["number"].endswith("-001")
    assert not list(run.glob("invoices/draft-*"))


def test_an_unfinished_run_gets_only_drafts(run, tmp_path, fmfl):
    going = unsettled(run, tmp_path / "going")
    with pytest.raises(FmflError, match=r"not final.*fmfl settle"):
        fmfl("invoice", going)
    assert "Wrote 7 drafts" in fmfl("invoice", going, "--draft")
    assert "your discount and refund will be taken off" in pages_for(going, "elm")[0]


def test_books_that_do_not_verify_are_not_billed(run, tmp_path, fmfl):
    def cheaper(line):
        return {"postings": tuple(p.model_copy(update={"amount": 1}) for p in line.postings)}

    crooked = forge(run, tmp_path / "crooked", editing("alder", 2, cheaper))
    with pytest.raises(BrokenBooks, match=r"Nobody is billed.*round 2"):
        fmfl("invoice", crooked)
    with pytest.raises(BrokenBooks, match="not by 0000"):
        fmfl("invoice", run, "--key", "0" * 64)
    assert not [*crooked.glob("invoices*"), *run.glob("invoices*")]


def test_a_ledger_that_was_put_back_is_noticed(run, original, fmfl):
    credit(run, "alder", amount=1, reason="a slow server")
    fmfl("invoice", run)
    shutil.copytree(original / "run", run, dirs_exist_ok=True)
    with pytest.raises(FmflError, match="older copy"):
        fmfl("invoice", run)


def test_a_lost_register_does_not_give_a_number_to_a_second_document(run, fmfl):
    fmfl("invoice", run, "--date", "2030-01-01")
    first = files_in(run / "invoices")
    with pytest.raises(FmflError, match="cannot be dated 2029-12-31"):
        fmfl("invoice", run, "--date", "2029-12-31", "--reissue", "elm")
    (run / "invoices.json").unlink()
    with pytest.raises(FmflError, match=r"put back the invoices\.json"):
        fmfl("invoice", run, "--date", "2030-01-02")
    assert files_in(run / "invoices") == first


@pytest.mark.parametrize(
    "name",
    [
        "invoices.json",
        "invoices/INV-{0}-007-thrifty.html",
        "invoices/invoices-{0}.csv",
        "invoices/draft-invoices-{0}.csv",
    ],
)
def test_a_users_file_is_left_and_nothing_is_issued(run, fmfl, name):
    theirs = run / name.format(summarise(run).run[:8].upper())
    theirs.parent.mkdir(exist_ok=True)
    theirs.write_text("my only copy")
    before = files_in(run) | files_in(run / "invoices")
    with pytest.raises(FmflError, match=theirs.name):
        fmfl("invoice", run, *["--draft"] * ("draft" in name))
    assert files_in(run) | files_in(run / "invoices") == before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("tax_percent = 19", "tax_rate = 0.19", "tax_rate is not.*tax_percent"),
        ("tax_percent = 19", "tax_percent = 190", "tax_percent.*100"),
        ("tax_percent = 19", "tax_percent = 0.19", "tax_percent.*For 19%, write 19"),
        ("payment_days = 14", 'number_prefix = "../x"', "number_prefix"),
        ("members.elm", "members.Elm", "entry for 'Elm'.*none for 'elm'"),
    ],
)
def test_faulty_settings_are_named(run, fmfl, billing, old, new, message):
    billing.write_text(SETTINGS.replace(old, new))
    with pytest.raises(FmflError, match=message):
        fmfl("invoice", run)


def test_awkward_names_stay_text_and_inside_the_folder(tmp_path, fmfl, billing):
    names = ["=1+1", "../x", "<script>", "Aa", "aA", 'a\x1b[2J"']
    run = federate(tmp_path / "run", silos=dict.fromkeys(names, "honest"), rounds=3)
    billing.unlink()
    screen = fmfl("invoice", run, "--out", "drafts")  # and writes the names into the settings
    billing.write_text(billing.read_text().replace('name = ""', 'name = "@Hub"', 1))
    screen += fmfl("invoice", run)
    pages = list(run.glob("invoices/*.html"))
    assert len({page.name.lower() for page in pages}) == len(names)
    assert "\x1b" not in screen and not any("<script" in page.read_text() for page in pages)
    assert set(totals(run, "net", by="customer")) == {"'=1+1", *names[1:]}
    assert lines_of(run)[0]["seller"] == "'@Hub"


@pytest.mark.parametrize(("currency", "decimals"), [("JPY", 0), ("KWD", 3)])
def test_a_price_per_round_is_billed_in_the_currencys_own_decimals(
    tmp_path, fmfl, currency, decimals
):
    run = federate(tmp_path / "run", mechanism=Verified(p_max=20, currency=currency), rounds=6)
    fmfl("invoice", run)
    assert {"price", "catch-up"} <= {line["item"] for line in lines_of(run)}
    for line in lines_of(run):
        assert {Decimal(line[k]).as_tuple().exponent for k in ("net", "tax")} == {-decimals}
    for silo, net in totals(run, "net").items():
        assert abs(net - bills(run)[silo]) <= Decimal(10) ** -decimals / 2


@pytest.mark.parametrize(("currency", "decimals"), [("JPY", 0), ("EUR", 2), ("KWD", 3)])
def test_a_bill_by_value_is_listed_exactly_as_it_was_settled(tmp_path, fmfl, currency, decimals):
    terms = Verified(list_price=5000, operator_cost=1000, currency=currency)
    run = federate(tmp_path / "run", mechanism=terms, rounds=6)
    fmfl("invoice", run)
    bill = verify(run).accounts.silos["alder"].bill
    lines = [line for line in lines_of(run) if line["silo"] == "alder"]
    assert {line["item"]: Decimal(line["net"]).scaleb(decimals) for line in lines} == {
        "progress": bill.charge,
        "discount": -bill.discount,
        "refund": -bill.refund,
    }
    assert {Decimal(line["tax"]).as_tuple().exponent for line in lines} == {-decimals}
    assert f"your share of {bill.share:.1%}" in lines[1]["description"]
    assert sum(totals(run, "net").values()) == 1000


def test_a_member_that_is_paid_gets_a_credit_note_and_an_observed_run_nothing(tmp_path, fmfl):
    run = federate(tmp_path / "run", mechanism=BUILT_IN["auction"](), rounds=4)
    fmfl("invoice", run)
    paid = {silo for silo, bill in bills(run).items() if bill < 0}
    assert (
        {line["silo"] for line in lines_of(run) if line["type"] == "credit note"} == paid != set()
    )
    with pytest.raises(FmflError, match="only observed"):
        fmfl("invoice", federate(tmp_path / "watched", observe=True, rounds=2))


def test_halves_round_away_from_zero():
    assert [rounded(Decimal(n) / 10) for n in (-25, -24, 5, 24, 25)] == [-3, -2, 1, 2, 3]


@given(AMOUNTS, st.decimals(0, 100, places=4))
def test_the_lines_taxes_add_up_to_the_tax_on_the_total(amounts, percent):
    items = taxed(amounts, dict.fromkeys(amounts, ""), percent)
    assert abs(sum(i.tax for i in items) - sum(amounts.values()) * percent / 100) <= 0.5
    assert all(abs(item.tax - item.net * percent / 100) <= 1 for item in items)


@given(AMOUNTS, st.integers(-4, 3))
def test_converted_lines_add_up_to_the_rounded_total(amounts, digits):
    exact = Decimal(sum(amounts.values())).scaleb(digits)
    assert abs(sum(converted(amounts, digits=digits).values()) - exact) <= 0.5
