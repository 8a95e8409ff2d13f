import csv
import os
import re
import subprocess
import sys
from decimal import Decimal

import pytest

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.records import Event, Line
from fmfl_flower.ledger.summary import summarise
from fmfl_flower.report.statement import read_statements
from tests.books.drafts import write
from tests.books.test_rules import books, story
from tests.books.toy import SILOS

AWKWARD = ["=1+1", "<b>x", "[red]", "[/]", "../../up", "Aa", "aA", " @sum", ":smile:", "a\x1b[2J"]


def rows_of(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_a_statement_worked_out_by_hand(tmp_path):
    (statement,) = read_statements(books(tmp_path, story()))
    assert [(row.paid, row.total_paid, row.held) for row in statement.rows] == [
        (0, 0, 0),
        (170, 170, 0),
        (0, 170, 200),
        (200, 370, 0),
        (0, 370, 0),
        (270, 640, 0),
    ]
    assert [row.why for row in statement.rows] == [
        "free of charge",
        "delivered 75%",
        "delivered 0%; the charge is held until it is heard from",
        "what was held since round 3 fell due; free of charge",
        "0.70 is added to its next catch-up fee",
        "catch-up fee for 1 missed round; delivered 0%",
    ]


def test_each_silos_file_adds_up_to_its_total_and_is_its_own(run, tmp_path, fmfl):
    fmfl("statement", run, "--csv", tmp_path / "out")
    for silo in summarise(run).silos:
        rows = rows_of(tmp_path / "out" / f"statement-{silo.name}.csv")
        total = sum(Decimal(row["paid"]) for row in rows)
        assert total == Decimal(rows[-1]["total_paid"]) == Decimal(str(silo.paid))
        assert {row["silo"] for row in rows} == {silo.name}
        assert all(row["why"] for row in rows if Decimal(row["paid"]))
    assert len(list((tmp_path / "out").iterdir())) == len(SILOS)
    (credit,) = [
        r for r in rows_of(tmp_path / "out" / "statement-birch.csv") if r["event"] == "credit"
    ]
    assert (credit["credit"], credit["why"]) == ("-1.25", "our server was slow")


def test_on_screen_a_suspension_is_told_once_among_the_rounds(run, fmfl):
    rounds, _, answers = fmfl("statement", run, "free").partition("In all it paid")
    assert rounds.count("suspended in round") == answers.count("suspended in round") == 1
    assert re.search(r"\d+–\d+ +barred +0\.00 +\d+\.\d\d +still suspended", rounds)


def test_a_statement_can_be_redirected_where_the_encoding_is_not_utf_8(run):
    program = "from fmfl_flower.cli import main; main()"
    command = [sys.executable, "-c", program, "statement", run, "elm"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert re.search(r"discount +−\d", printed.decode())


def test_one_file_never_holds_several_silos(run, tmp_path, fmfl):
    with pytest.raises(FmflError, match="Name the silo"):
        fmfl("statement", run, "--csv", tmp_path / "all.csv")
    with pytest.raises(FmflError, match="no silo 'oak'"):
        fmfl("statement", run, "oak")
    fmfl("statement", run, "elm", "--csv", tmp_path / "elm.csv")
    events = [row["event"] for row in rows_of(tmp_path / "elm.csv")]
    assert events[12:] == ["final model", "discount", "refund", "note", "note", "note"]


def test_awkward_names_and_reasons_stay_text(tmp_path, fmfl):
    lines = [Line(silo=name, event=Event.SERVED, reason=name) for name in AWKWARD]
    run = write(tmp_path / "run", [lines])
    fmfl("statement", run, "--csv", tmp_path / "out")
    files = list((tmp_path / "out").iterdir())
    assert len({path.name.lower() for path in files}) == len(AWKWARD)
    cells = {(row["silo"], row["why"]) for path in files for row in rows_of(path)}
    guarded = {"=1+1": "'=1+1", " @sum": "' @sum"}
    assert cells == {(guarded.get(name, name),) * 2 for name in AWKWARD}
    screen = fmfl("statement", run)
    assert all(screen.count(name) == 2 for name in AWKWARD[:-1])
    assert screen.count(r"a\x1b[2J") == 2
