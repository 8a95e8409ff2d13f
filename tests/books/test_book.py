import json
import shutil
import signal
import sqlite3
import subprocess
import sys
import tracemalloc
from contextlib import closing

import pytest

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger import accounts, store, writer
from fmfl_flower.ledger.book import Checkpoint, Ledger
from fmfl_flower.ledger.chain import BrokenBooks, digest
from fmfl_flower.ledger.keys import load_or_create_key, operator_key_path, public_hex
from fmfl_flower.ledger.reading import read_entries
from fmfl_flower.ledger.receipts import receipt_holds
from fmfl_flower.ledger.records import Closing, Enrolment, Event, Line, Posting
from fmfl_flower.ledger.summary import summarise
from fmfl_flower.ledger.verify import verify
from tests.books.drafts import START, commit, opening, write

TWO_ROUNDS = [None, None]


def charged(round_number, amount, *, held=False):
    posting = Posting(kind="price", round=round_number, amount=amount, held=held)
    return [Line(silo="a", event=Event.SERVED, postings=[posting])]


def in_another_process(folder, body):
    program = (
        "import os, resource, signal, sys\n"
        "from fmfl_flower.ledger.book import Ledger\n"
        "from tests.books.drafts import START, commit, opening\n"
        "ledger = Ledger(sys.argv[1])\n"
        "ledger.begin(opening(), START)\n"
    )
    command = [sys.executable, "-c", program + body, str(folder)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def test_a_resumed_ledger_gives_back_the_last_round_and_the_same_secret_and_receipt(tmp_path):
    with Ledger(tmp_path) as first:
        first.begin(opening(), START)
        assert first.checkpoint() is None
        commit(first, 1)
        commit(first, 2, charged(2, 250))
    with Ledger(tmp_path, resume=True) as second:
        second.begin(opening(), START)
        assert second.checkpoint() == Checkpoint(2, b"state 2", b"model 2", START)
        assert (second.run_id, second.secret) == (first.run_id, first.secret)
        assert second.receipt("a") == first.receipt("a")
    assert len(list(read_entries(tmp_path))) == 3


def test_the_folder_holds_neither_the_key_nor_the_secret(tmp_path):
    with Ledger(tmp_path) as ledger:
        ledger.begin(opening(), START)
        commit(ledger, 1)
    everything = b"".join(path.read_bytes() for path in tmp_path.iterdir())
    private = load_or_create_key(operator_key_path()).private_bytes_raw()
    for secret in (private, ledger.secret):
        assert secret not in everything
        assert secret.hex().encode() not in everything
    assert operator_key_path().stat().st_mode & 0o777 == 0o600


def test_a_folder_that_would_hold_the_key_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("FMFL_HOME", str(tmp_path / "home"))
    with pytest.raises(FmflError, match="would hold the signing key"):
        Ledger(tmp_path)


def test_a_key_file_is_kept_and_a_bad_one_is_named(tmp_path):
    first, again = (public_hex(load_or_create_key(tmp_path / "key")) for _ in range(2))
    assert first == again
    (tmp_path / "key").write_text("hello")
    with pytest.raises(FmflError, match="not an unencrypted private key"):
        load_or_create_key(tmp_path / "key")


def test_two_runs_cannot_share_a_folder(tmp_path):
    with Ledger(tmp_path):
        assert "Another run is writing" in in_another_process(tmp_path, "").stderr
        with pytest.raises(FmflError, match="Another run is writing"):
            Ledger(tmp_path, resume=True)


def test_an_earlier_run_is_never_overwritten(tmp_path):
    before = (write(tmp_path, TWO_ROUNDS) / "ledger.sqlite").read_bytes()
    with pytest.raises(FmflError, match="already holds a run"):
        Ledger(tmp_path)
    assert (tmp_path / "ledger.sqlite").read_bytes() == before
    Ledger(tmp_path, resume=True).close()


def test_a_run_that_died_before_its_first_entry_leaves_the_folder_usable(tmp_path):
    Ledger(tmp_path).close()
    with pytest.raises(FmflError, match="has no entries"):
        verify(tmp_path)
    assert verify(write(tmp_path, TWO_ROUNDS)).accounts.rounds == 2


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"mechanism": "paper"}, "mechanism was 'fedavg' and is now 'paper'"),
        ({"terms": {"xi": 2}}, "terms.xi was None and is now 2"),
        ({"observe": True}, "observe was False"),
        ({"settings": {"model": {"rank": 4}}}, "model.rank was 8 and is now 4"),
        ({"enrolments": {"a": Enrolment(size=5)}}, "enrolments.a.size was 1.0 and is now 5.0"),
    ],
)
def test_resuming_on_other_terms_names_the_difference(tmp_path, change, named):
    fields = {"settings": {"model": {"rank": 8}}, "enrolments": {"a": Enrolment(size=1)}}
    write(tmp_path, TWO_ROUNDS, **fields)
    with Ledger(tmp_path, resume=True) as ledger, pytest.raises(FmflError, match=named):
        ledger.begin(opening(**fields | change), START)


def test_a_silo_enrolled_on_resuming_goes_on_record(tmp_path):
    write(tmp_path, TWO_ROUNDS, enrolments={"a": Enrolment()})
    with Ledger(tmp_path, resume=True) as ledger:
        given = opening(enrolments={"b": Enrolment(size=7)}, start_hash=digest(b"other"))
        ledger.begin(given, b"other")
        assert ledger.checkpoint().start == START
    assert verify(tmp_path).accounts.opening.enrolments.keys() == {"a", "b"}


def test_a_silo_cannot_be_given_a_key_in_mid_run(tmp_path):
    write(tmp_path, TWO_ROUNDS)
    with Ledger(tmp_path, resume=True) as ledger, pytest.raises(FmflError, match="'a' joined"):
        ledger.begin(opening(enrolments={"a": Enrolment(key="ab" * 32)}), START)


def test_before_any_round_a_resumed_run_may_start_from_another_model(tmp_path):
    write(tmp_path, [])
    with Ledger(tmp_path, resume=True) as ledger:
        ledger.begin(opening(start_hash=digest(b"other")), b"other")
        commit(ledger, 1)
        assert ledger.checkpoint().start == b"other"
    verify(tmp_path)


def test_resuming_with_another_key_is_refused(tmp_path, monkeypatch):
    write(tmp_path / "run", TWO_ROUNDS)
    monkeypatch.setenv("FMFL_HOME", str(tmp_path / "elsewhere"))
    with pytest.raises(FmflError, match="was signed by the key"):
        Ledger(tmp_path / "run", resume=True)


@pytest.mark.parametrize(
    "edit",
    [
        "UPDATE checkpoint SET data = x'00' WHERE name = 'state'",
        "UPDATE entries SET lines = '' WHERE number = 1",
        "DELETE FROM entries WHERE number = 2",
    ],
)
def test_resuming_a_tampered_ledger_is_refused(tmp_path, edit):
    with closing(sqlite3.connect(write(tmp_path, TWO_ROUNDS) / "ledger.sqlite")) as db, db:
        db.execute(edit)
    with pytest.raises(BrokenBooks):
        Ledger(tmp_path, resume=True)


def test_a_model_larger_than_one_row_comes_back_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "PART_BYTES", 4)
    with Ledger(tmp_path) as ledger:
        ledger.begin(opening(), START)
        commit(ledger, 1, model=b"a model in many parts")
        commit(ledger, 2, model=b"12345678")
        assert ledger.checkpoint().model == b"12345678"


def test_a_full_disk_gives_a_message_and_books_that_verify_and_resume(tmp_path):
    outcome = in_another_process(
        tmp_path,
        "resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))\n"
        "for number in range(1, 1000): commit(ledger, number)",
    )
    assert "FmflError: Cannot use" in outcome.stderr
    assert "free space" in outcome.stderr
    rounds = verify(tmp_path).accounts.rounds
    assert 0 < rounds < 999
    with Ledger(tmp_path, resume=True) as ledger:
        assert ledger.checkpoint().model == b"model %d" % rounds
        commit(ledger, rounds + 1)


def test_a_kill_in_mid_commit_loses_only_that_round(tmp_path):
    outcome = in_another_process(
        tmp_path,
        "commit(ledger, 1)\n"
        "kill = lambda sql: sql == 'COMMIT' and os.kill(os.getpid(), signal.SIGKILL)\n"
        "ledger._store._db.set_trace_callback(kill)\n"
        # Larger than SQLite's cache, so that part of it has reached the file.
        "commit(ledger, 2, model=bytes(8_000_000))",
    )
    assert outcome.returncode == -signal.SIGKILL
    assert verify(tmp_path).accounts.rounds == 1


def test_after_a_kill_before_the_summary_the_one_file_is_the_whole_ledger(tmp_path):
    in_another_process(
        tmp_path / "run",
        "commit(ledger, 1)\n"
        "from fmfl_flower.ledger import writer\n"
        "writer.write_summary = lambda *_: os.kill(os.getpid(), signal.SIGKILL)\n"
        "commit(ledger, 2)",
    )
    shutil.copy(tmp_path / "run" / "ledger.sqlite", tmp_path)
    assert verify(tmp_path).accounts.rounds == 2
    assert "lacks the later" in verify(tmp_path / "run").notes[0]
    with Ledger(tmp_path / "run", resume=True) as ledger:
        ledger.begin(opening(), START)
    assert verify(tmp_path / "run").notes == []


@pytest.mark.parametrize(
    ("owner", "name", "rounds"),
    [(store, "sign", 1), (accounts, "silo_records", 1), (writer, "write_summary", 2)],
)
def test_ctrl_c_inside_or_just_after_a_commit_leaves_sound_books(
    tmp_path, monkeypatch, owner, name, rounds
):
    with Ledger(tmp_path) as ledger:
        ledger.begin(opening(), START)
        commit(ledger, 1, cost=100)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, lambda *_: signal.default_int_handler(signal.SIGINT, None))
            commit(ledger, 2, cost=100)
        ledger.finish(Closing(stopped_because="interrupted"))
    found = verify(tmp_path)
    assert (found.accounts.rounds, found.accounts.cost, found.notes) == (rounds, 100 * rounds, [])


def test_the_summary_is_in_currency_units_and_follows_each_round(tmp_path):
    def on_disk():
        return json.loads((tmp_path / "summary.json").read_text())

    with Ledger(tmp_path) as ledger:
        ledger.begin(opening(enrolments={"a": Enrolment(behaviour="honest")}), START)
        commit(ledger, 1, charged(1, 4125, held=True), cost=5000)
        assert (on_disk()["accuracy"], on_disk()["stopped_because"]) == (None, None)
        assert (on_disk()["silos"][0]["paid"], on_disk()["silos"][0]["held"]) == (0, 41.25)
        commit(ledger, 2, charged(1, 4125), metrics={"accuracy": 0.96})
        ledger.finish(Closing(stopped_because="done"))
    totals = {"rounds_completed": 2, "accuracy": 0.96, "cost": 50, "revenue": 41.25}
    assert on_disk().items() >= (totals | {"deficit": 8.75, "stopped_because": "done"}).items()
    silo = {"name": "a", "behaviour": "honest", "status": "active", "paid": 41.25, "held": 0}
    assert on_disk()["silos"][0].items() >= silo.items()
    assert summarise(tmp_path).model_dump(mode="json") == on_disk()


def test_without_a_folder_nothing_is_written_and_receipts_still_hold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FMFL_HOME", str(tmp_path))
    with Ledger(None) as ledger:
        ledger.begin(opening(), START)
        assert ledger.receipt("a") is None
        commit(ledger, 1, charged(1, 250))
        receipt = ledger.receipt("a")
    assert receipt.paid == 250
    assert receipt_holds(receipt, ledger.public_key)
    assert not receipt_holds(receipt.model_copy(update={"paid": 251}), ledger.public_key)
    assert list(tmp_path.iterdir()) == []


def test_memory_does_not_grow_with_the_rounds():
    ledger, used = Ledger(None), {}
    ledger.begin(opening(), START)
    tracemalloc.start()
    for number in range(1, 1001):
        commit(ledger, number, charged(number, 1))
        if number in (200, 1000):
            used[number] = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert used[1000] - used[200] < 20_000


def test_a_setting_that_the_record_lacks_is_added_and_then_binds(tmp_path):
    old = {"model": {"rank": 8}, "cheaters": {}}
    new = {"model": {"rank": 8, "revision": "a"}, "cheaters": {}, "libraries": {"torch": "2"}}
    write(tmp_path, TWO_ROUNDS, settings=old)

    def resume(**changes):
        with Ledger(tmp_path, resume=True) as ledger:
            ledger.begin(opening(settings=new | changes), START)

    with pytest.raises(FmflError, match=r"cheaters\.noise was None"):
        resume(cheaters={"noise": 0.5})
    resume()
    resume(libraries={"torch": "3"})
    with pytest.raises(FmflError, match=r"model\.revision was 'a' and is now 'b'"):
        resume(model={"rank": 8, "revision": "b"})
    assert verify(tmp_path).accounts.opening.settings["libraries"] == {"torch": "3"}
