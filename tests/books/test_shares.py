"""Bills by value, as summary.json, the terminal, a statement and the report tell them."""

import json
import re

import pytest
from pytest import approx

from fmfl_flower.ledger.accounts import Account
from fmfl_flower.ledger.acts import reinstate
from fmfl_flower.ledger.chain import BrokenBooks
from fmfl_flower.ledger.reading import read_accounts
from fmfl_flower.ledger.records import Bill, Enrolment, Event, Line
from fmfl_flower.ledger.summary import summarise
from fmfl_flower.ledger.verify import verify
from fmfl_flower.mechanism.settlement import Credit, Pool
from fmfl_flower.mechanism.verified import Verified
from fmfl_flower.report import write_report
from fmfl_flower.report.history import History
from fmfl_flower.report.share import ShareExplanation
from fmfl_flower.report.statement import read_statements
from tests.books.drafts import opening
from tests.books.outcomes import classifier, close_with, unsettled
from tests.books.scenarios import BY_VALUE, eventful_run
from tests.books.test_gain import on_screen, words_of
from tests.books.toy import federate

HONEST = dict.fromkeys(("alder", "birch", "cedar"), "honest")


def explained(value, *, terms=None, **facts):
    """Explain the share of a member beside three others, which have a credit of 1 each."""
    credit = Credit(value=value, **{"basis": "labels", "claimed_data": 0.25} | facts)
    account = Account("", Enrolment(), line=Line(silo="a", event=Event.SERVED, credit=credit))
    pool = Pool(credit=3 + value, contributors=3 + (value > 0), prices=0)
    amounts = dict.fromkeys(("charge", "discount", "refund", "net", "amount"), 0)
    share = {"credit": value, "share": value / pool.credit, "share_error": 0.004}
    bill = Bill(silo="a", progress=1, pool=pool, **amounts, **share)
    answers = ShareExplanation(bill, account, opening(terms=terms or {})).answers()
    return " ".join(f"{question} {answer}" for question, answer in answers.items())


@pytest.mark.parametrize(
    ("value", "facts", "said", "unsaid"),
    [
        (1, {}, "about average.*25.0%, give or take 0.4 points.*did not hold it back", "wrong"),
        (
            3,
            {"worth": 3, "claimed_data": 0.6, "classes_led": 2},
            "high.*3.00 times.*60.0% of the rows, which is more than.*For 2 classes",
            "wrong",
        ),
        (0.5, {"worth": 0.5, "claimed_data": 0.05}, "low.*less than the average member", "wrong"),
        (
            0.5,
            {"worth": 0.5, "measured_data": 0.05},
            "low.*only as much as 5.0% would.*wrong labels.*cannot tell which",
            "attendance counted",
        ),
        # With full attendance its credit would be 0.5, of 3.5 in all.
        (
            0.25,
            {"worth": 0.5, "attendance": 0.5, "measured_data": 0.05},
            "attendance counted as 50%.*every round would have given you about 14.3%",
            "wrong",
        ),
        (0.5, {"delivery": 0.5}, "50% of full work.*all the steps asked.*about 25.0%", "cost"),
        (1, {"claimed_data": 0.2}, "20.0% of the rows\\.", "less than"),
        (0.5, {}, "Yours is above the usual one.*by 0.50", "full work"),
        (0, {"attendance": 0}, "zero.*none of the rounds.*about 25.0%", "More rows"),
        (0, {"worth": 0}, "zero.*No update of yours.*Train on your own data", "More rows"),
        (2, {"worth": 2, "basis": "size"}, "no validation data.*four times as many", "labels"),
        (1, {"delivery": 0.5, "terms": {"gamma_quality": 0}}, "about average", "full work"),
        (1, {"worth": 2, "terms": {"contribution": False}}, "all members alike", "raise"),
    ],
)
def test_a_share_is_explained_by_its_causes_and_by_no_others(value, facts, said, unsaid):
    told = explained(value, **facts)
    assert re.search(said, told)
    assert unsaid not in told


def test_the_summary_gives_net_bills_and_shares_with_their_errors(run, per_round):
    summary, accounts = json.loads((run / "summary.json").read_text()), read_accounts(run)
    silos = {silo["name"]: silo for silo in summary["silos"]}
    assert sum(silo["share"] for silo in silos.values()) == approx(1)
    assert 0 < silos["alder"]["share_error"] < silos["alder"]["share"] / 5
    assert (silos["free"]["share"], silos["free"]["share_error"]) == (0, None)
    assert silos["birch"]["paid"] == approx(accounts.silos["birch"].bill.net / 100 - 1.25)
    assert (summary["shortfall"], summary["deficit"], summary["revenue"]) == (0, 1.25, 18.75)
    assert summary["refunds"] == sum(bill.refund for bill in accounts.settlement.lines) / 100
    assert {silo.share for silo in summarise(per_round / "run").silos} == {None}

    silos["alder"]["share"] = 0.9
    (run / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(BrokenBooks, match=r"'alder'\.share"):
        verify(run)


def test_the_report_leads_with_the_members_and_shows_the_settlement(run):
    close_with(run, classifier())
    page, bill = words_of(write_report(run)), read_accounts(run).silos["alder"].bill
    charge, discount, refund, net = (
        f"{amount / 100:.2f}" for amount in (bill.charge, bill.discount, bill.refund, bill.net)
    )
    top, _, rest = page.partition("Who did better than alone?")
    assert "Member Rows Accuracy alone Gain Share ± error Net bill, credits" in top
    assert re.search(rf"alder 200 70\.0% \+20\.0 points {bill.share:.1%} ± \d\.\d {net} ", top)
    assert "so it moves no money" in top
    assert f"alder {bill.progress:.1%} {charge} −{discount} −{refund} 0.00 {net} " in rest
    assert "18.75 The operator's cost 20.00 The shortfall, which the operator bears 1.25" in rest
    assert "granted 1.25 in credits, at its own expense" in rest


def test_a_shortfall_is_shown_everywhere_in_the_currencys_own_decimals(tmp_path, fmfl):
    terms = Verified(list_price=3000, operator_cost=50000, currency="JPY")
    run = federate(tmp_path / "run", silos=HONEST, rounds=4, mechanism=terms)
    accounts, summary = read_accounts(run), summarise(run)
    short, net = accounts.settlement.shortfall, accounts.silos["alder"].paid
    assert (summary.shortfall, summary.cost, summary.silos[0].paid) == (short, 50000, net)
    assert f"No, {short:,} short" in words_of(write_report(run))
    assert f"which is {short:,} short of the operator's cost of 50,000." in on_screen(run)
    assert re.search(rf"alder +active +3\d\.\d% +\d\.\d +{net:,} ", on_screen(run))
    told = " ".join(fmfl("statement", run, "alder").split())
    assert f"No member pays for a shortfall. So your net bill is {net:,} JPY." in told


def test_charges_are_not_called_bills_before_the_settlement(run, tmp_path):
    going = unsettled(run, tmp_path / "going")
    page = words_of(write_report(going))
    assert "Not settled yet" in page and "Net bill" not in page + on_screen(going)
    assert "not settled yet" in read_statements(going, "elm")[0].answers["What do you pay?"]
    for early, late in zip(summarise(going).silos, summarise(run).silos, strict=True):
        assert (early.share, early.share_error) == approx((late.share, late.share_error))


def test_a_run_that_only_observes_shows_the_bills_that_it_would_have_sent(tmp_path):
    billed, watched = (
        federate(tmp_path / str(observe), silos=HONEST, rounds=4, observe=observe)
        for observe in (False, True)
    )
    bills = {name: account.paid for name, account in read_accounts(billed).silos.items()}
    assert History(watched).would_pay == approx(bills, abs=10)
    assert "Would pay" in words_of(write_report(watched))
    assert "only observed" in read_statements(watched, "alder")[0].answers["What do you pay?"]


@pytest.mark.parametrize("seed", range(6))
def test_whatever_befell_a_run_its_statements_add_up_and_need_only_an_extract(tmp_path, fmfl, seed):
    run = eventful_run(tmp_path / "run", BY_VALUE, seed)
    for name, account in read_accounts(run).silos.items():
        if account.status == "suspended":
            reinstate(run, name, reason="it was a mistake")
    accounts, history = read_accounts(run), History(run)
    for statement, silo in zip(read_statements(run), history.by_name, strict=True):
        bill = accounts.silos[statement.silo].bill
        sums = [
            sum(getattr(row, k) for row in statement.rows) for k in ("price", "discount", "refund")
        ]
        assert sums == ([bill.charge, -bill.discount, -bill.refund] if bill else [0, 0, 0])
        assert statement.paid == silo.posted.total() == silo.account.paid
        assert statement.held == silo.account.held
        fmfl("extract", run, silo.name, "--out", tmp_path / "own.json")
        assert read_statements(tmp_path / "own.json")[0].csv() == statement.csv()
        assert not re.search(rf"(?!{silo.name})silo-\d", statement.csv())
    assert history.revenues[-1] == accounts.revenue
