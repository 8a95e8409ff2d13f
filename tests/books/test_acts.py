from concurrent.futures import ThreadPoolExecutor

import pytest

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.acts import credit, next_enrolments, reinstate
from fmfl_flower.ledger.book import Ledger
from fmfl_flower.ledger.keys import load_or_create_key, public_hex
from fmfl_flower.ledger.reading import read_entries
from fmfl_flower.ledger.records import Enrolment, Event, Line, Round, Status
from fmfl_flower.ledger.summary import summarise
from fmfl_flower.ledger.verify import verify
from tests.books.drafts import START, commit, opening, write
from tests.books.toy import federate


def test_a_credit_lowers_what_the_silo_paid_and_the_revenue(run, fmfl):
    before = verify(run).accounts
    fmfl("credit", run, "elm", "2.5", "--reason", "double billing in May")
    after = verify(run).accounts
    assert before.silos["elm"].paid - after.silos["elm"].paid == 250
    assert before.revenue - after.revenue == 250
    assert summarise(run).stopped_because


@pytest.mark.parametrize(
    "amount", ["0", "-3", "0.001", "1.000", "12,50", "€5", "nan", "inf", "1e999999999", ""]
)
def test_a_doubtful_amount_is_refused(tmp_path, amount):
    with pytest.raises(FmflError, match="at most 2 decimals"):
        credit(write(tmp_path, [None]), "a", amount=amount, reason="why not")
    assert verify(tmp_path).head.length == 2


def test_an_act_needs_a_known_silo_a_reason_and_the_operators_key(run, tmp_path, monkeypatch):
    with pytest.raises(FmflError, match=r"no silo 'brich'\. The nearest names are: 'birch'"):
        credit(run, "brich", amount=1, reason="typo")
    with pytest.raises(FmflError, match="Give a reason"):
        reinstate(run, "free", reason=" ")
    with pytest.raises(FmflError, match="not suspended"):
        reinstate(run, "elm", reason="to be safe")
    monkeypatch.setenv("FMFL_HOME", str(tmp_path / "stranger"))
    with pytest.raises(FmflError, match="was signed by the key"):
        credit(run, "elm", amount=1, reason="a gift")


def test_a_running_federation_acts_on_a_reinstatement(tmp_path):
    pardoned = []

    def pardon(entry):
        lines = {line.silo: line for line in entry.lines}
        if lines["free"].status is Status.SUSPENDED and not pardoned:
            reinstate(tmp_path, "free", reason="it has fixed its client")
            pardoned.append(entry.round)

    federate(tmp_path, rounds=12, on_round=pardon)
    after = [e for e in read_entries(tmp_path) if isinstance(e, Round) and e.round > pardoned[0]]
    assert next(line for line in after[0].lines if line.silo == "free").status is Status.ACTIVE
    verify(tmp_path)


def test_credits_and_checks_side_by_side_with_a_run_lose_nothing(tmp_path):
    def operator():
        for _ in range(8):
            credit(tmp_path, "a", amount="0.01", reason="goodwill", pay_out=True)
            verify(tmp_path)

    with Ledger(tmp_path) as ledger, ThreadPoolExecutor() as threads:
        ledger.begin(opening(), START)
        commit(ledger, 1)
        operators = [threads.submit(operator) for _ in range(2)]
        for number in range(2, 41):
            commit(ledger, number)
        for each in operators:
            each.result()
        assert len(ledger.adjustments(6)) == 10
        assert ledger.receipt("a").paid == -16
    assert verify(tmp_path).head.length == 1 + 40 + 16


def test_the_next_run_inherits_standings_and_keys(run, original, fmfl):
    enrolments = next_enrolments(run)
    assert {name for name, each in enrolments.items() if each.suspended_because} == {"free"}
    key = load_or_create_key(original / "boxes" / "0" / "silo.key")
    assert enrolments["alder"].key == public_hex(key)
    fmfl("reinstate", run, "free", "--reason", "the board decided so")
    assert next_enrolments(run)["free"].suspended_because is None


def test_an_enrolled_size_is_carried_and_a_claimed_one_is_not(tmp_path):
    lines = [Line(silo=name, event=Event.SERVED, size=1e9) for name in ("known", "boastful")]
    enrolled = {"known": Enrolment(size=50), "away": Enrolment(suspended_because="noise")}
    carried = next_enrolments(write(tmp_path, [lines], enrolments=enrolled))
    assert carried == enrolled | {"boastful": Enrolment()}


def test_a_credit_past_the_silos_charges_needs_saying_so(run):
    with pytest.raises(FmflError, match="add --pay-out"):
        credit(run, "elm", amount=9999, reason="a slip of the finger")
    credit(run, "elm", amount=9999, reason="a prize", pay_out=True)
