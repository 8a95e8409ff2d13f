"""Changes to the file by someone without the operator's key."""

import json
import re
import shutil
import sqlite3
from contextlib import closing

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.chain import BrokenBooks
from fmfl_flower.ledger.keys import operator_key, public_hex
from fmfl_flower.ledger.store import SCHEMA
from fmfl_flower.ledger.verify import verify
from tests.books.drafts import forge

ENTRIES = 16  # the opening, 12 rounds, a credit, the closing and the settlement


def columns():
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(";".join(SCHEMA.values()))
        return [(t, c[1]) for t in SCHEMA for c in db.execute(f"PRAGMA table_info({t})")]


@pytest.fixture(scope="module")
def tamper(original, tmp_path_factory):
    """Apply `act(db)` to a fresh copy of the ledger alone, and return verify's complaint."""
    folder = tmp_path_factory.mktemp("tampered")

    def complaint(act):
        path = shutil.copy(original / "run" / "ledger.sqlite", folder)
        with closing(sqlite3.connect(path)) as db, db:
            db.executescript(act) if isinstance(act, str) else act(db)
        with pytest.raises(BrokenBooks) as caught:
            verify(folder)
        return str(caught.value)

    return complaint


def others(value):
    """Values that differ from `value`: by one character or byte, by length, or by type."""
    if isinstance(value, int):
        return st.integers(-5, 40).filter(lambda other: other != value)
    bits = st.text if isinstance(value, str) else st.binary
    spliced = st.tuples(st.integers(0, len(value)), bits(max_size=2), st.integers(0, 2)).map(
        lambda cut: value[: cut[0]] + cut[1] + value[cut[0] + cut[2] :]
    )
    retyped = value.encode() if isinstance(value, str) else "text"
    return (spliced | st.sampled_from([value.upper(), value[:0], retyped, 7])).filter(
        lambda other: other != value
    )


def test_the_untouched_books_hold(run):
    found = verify(run, operator_key=public_hex(operator_key()).upper())
    assert (found.head.length, found.prices_recomputed, found.notes) == (ENTRIES, True, [])
    assert found.offers["signed"] > 40
    assert found.offers["unsigned"] == 0


@pytest.mark.parametrize(("table", "column"), columns())
@settings(max_examples=12)
@given(data=st.data())
def test_any_edit_to_any_column_is_found_and_named(tamper, table, column, data):
    named = []

    def edit(db):
        rows = db.execute(f"SELECT rowid, {column} FROM {table}").fetchall()
        rowid, value = data.draw(st.sampled_from(rows))
        other = data.draw(others(value))
        db.execute(f"UPDATE OR REPLACE {table} SET {column} = ? WHERE rowid = ?", (other, rowid))
        numbers = f"{rowid}|{other}" if column == "number" else rowid
        named.append(rf"[Ee]ntry ({numbers})\b" if table == "entries" else table)

    complaint = tamper(edit)
    assert re.search(named[0], complaint)


@pytest.mark.parametrize("number", range(ENTRIES))
def test_any_removed_entry_is_named_the_last_one_too(tamper, number):
    assert tamper(f"DELETE FROM entries WHERE number = {number}") == f"Entry {number} was removed."


@settings(max_examples=20)
@given(st.lists(st.integers(0, ENTRIES - 1), min_size=2, max_size=2, unique=True))
def test_any_two_entries_swapped_are_found_at_the_first(tamper, pair):
    low, high = sorted(pair)
    moves = [(low, -1), (high, low), (-1, high)]
    script = ";".join(f"UPDATE entries SET number = {to} WHERE number = {at}" for at, to in moves)
    assert tamper(script).startswith(f"Entry {low} was edited or moved")


@pytest.mark.parametrize(
    ("script", "named"),
    [
        (
            "INSERT INTO entries SELECT 16, written, body, lines, state_hash, hash, signature"
            " FROM entries WHERE number = 6",
            "Entry 16 was added",
        ),
        (
            "DELETE FROM entries WHERE number = 14;"
            "UPDATE head SET length = 14, hash = (SELECT hash FROM entries WHERE number = 13)",
            "head was edited",
        ),
        (
            "DELETE FROM entries WHERE number = 14; UPDATE head SET (length, hash, signature) ="
            " (SELECT 14, hash, signature FROM entries WHERE number = 13)",
            "head was edited",
        ),
        ("DELETE FROM head", "head table has 0 rows"),
        ("INSERT INTO head SELECT * FROM head", "head table has 2 rows"),
        ("DELETE FROM checkpoint WHERE name = 'model'", "checkpoint's model"),
        ("DELETE FROM checkpoint WHERE name = 'state'", "checkpoint's state"),
        ("DELETE FROM checkpoint WHERE name = 'start'", "checkpoint's start"),
        ("INSERT INTO checkpoint VALUES ('extra', 0, x'00')", "checkpoint's extra"),
        ("INSERT INTO checkpoint VALUES ('model', 1, x'')", "checkpoint's model"),
        ("INSERT INTO checkpoint SELECT * FROM checkpoint WHERE name = 'state'", "'s state"),
        ("UPDATE entries SET body = CAST(x'ff' AS TEXT) WHERE number = 3", "entry 3"),
        ("CREATE TABLE payments (amount)", "table payments"),
        ("ALTER TABLE entries ADD COLUMN amount", "table entries"),
        ("DROP TABLE checkpoint", "table checkpoint"),
    ],
)
def test_added_and_removed_rows_and_tables_are_named(tamper, script, named):
    assert named in tamper(script)


def test_books_signed_again_with_another_key_fail_against_the_pinned_one(run, tmp_path):
    other = Ed25519PrivateKey.generate()
    forged = forge(run, tmp_path / "forged", lambda entry: entry, key=other)
    assert verify(forged).head.operator_key == public_hex(other)
    with pytest.raises(BrokenBooks, match=f"signed by the key {public_hex(other)}"):
        verify(forged, operator_key=public_hex(operator_key()))


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda summary: summary.update(accuracy=0.999), "gives accuracy as 0.999"),
        (lambda summary: summary["silos"][1].update(paid=0), "gives silos.'birch'.paid as 0"),
        (lambda summary: summary["silos"].pop(), "gives silos"),
        (lambda summary: summary.update(entries=99), "put back to an earlier state"),
        (lambda summary: summary.clear(), "was edited"),
    ],
)
def test_a_summary_that_disagrees_is_noticed(run, edit, named):
    summary = json.loads((run / "summary.json").read_text())
    edit(summary)
    (run / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(BrokenBooks, match=named):
        verify(run)


@pytest.mark.parametrize("keep", [0, 50, 4096, 20_000])
def test_a_file_cut_short_gets_a_message(run, keep):
    path = run / "ledger.sqlite"
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(FmflError, match=r"ledger\.sqlite (is damaged|has no entries)"):
        verify(run)


def test_another_format_or_no_ledger_gets_a_message(run, tmp_path):
    with closing(sqlite3.connect(run / "ledger.sqlite")) as db:
        db.execute("PRAGMA user_version = 3")
    with pytest.raises(FmflError, match="has format 3"):
        verify(run)
    with pytest.raises(FmflError, match=r"There is no ledger\.sqlite"):
        verify(tmp_path / "nowhere")
