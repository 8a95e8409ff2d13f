"""Ledgers written by hand, and a crooked operator who writes one again with the right key."""

from contextlib import closing

from fmfl_flower.ledger.book import Ledger
from fmfl_flower.ledger.chain import Head, digest, head_after, seal
from fmfl_flower.ledger.keys import operator_key, public_hex
from fmfl_flower.ledger.reading import Reading
from fmfl_flower.ledger.records import Event, Line, Opening, Round
from fmfl_flower.ledger.store import Store

START = b"start"


def opening(**fields):
    return Opening(**{"mechanism": "fedavg", "terms": {}, "start_hash": digest(START)} | fields)


def commit(ledger, number, lines=None, *, model=None, **fields):
    model = model or b"model %d" % number
    lines = lines or [Line(silo="a", event=Event.SERVED)]
    fields = {"cost": 0, "revenue": revenue_of(lines), "model_hash": digest(model)} | fields
    ledger.commit(
        Round(round=number, lines=lines, **fields), state=b"state %d" % number, model=model
    )


def revenue_of(lines):
    return sum(posting.amount for line in lines for posting in line.postings if not posting.held)


def write(folder, rounds, **fields):
    """Write a ledger from each round's lines."""
    with Ledger(folder) as ledger:
        ledger.begin(opening(**fields), START)
        for number, lines in enumerate(rounds, 1):
            commit(ledger, number, lines)
    return folder


def forge(source, target, change, *, key=None, run=None):
    """Copy a ledger through `change(entry)`, which may return None to drop an entry.

    The rows before the first change are kept as they are, as a careful forger would keep them.
    """
    reading, key = Reading(source), key or operator_key()
    head = first = Head(run or reading.head.run, public_hex(key))
    untouched = (head.run, head.operator_key) == (reading.head.run, reading.head.operator_key)
    target.mkdir()
    with closing(Store(source)) as old, closing(Store(target, create=True)) as new:
        for row in reading:
            entry = change(row.entry)
            untouched = untouched and entry == row.entry
            if entry is not None:
                if not untouched:
                    row = seal(entry, after=head, key=key, state_hash=row.state_hash)
                checkpoint = old.checkpoint() if head is first else {}
                head = head_after(head, row)
                new.write(row, head, key, checkpoint)
    return target


def editing(silo, round_number, edit):
    """Return a change that updates one line with `edit(line)`, and keeps the revenue in step."""

    def change(entry):
        if not isinstance(entry, Round) or entry.round != round_number:
            return entry
        lines = tuple(
            line.model_copy(update=edit(line)) if line.silo == silo else line
            for line in entry.lines
        )
        return entry.model_copy(update={"lines": lines, "revenue": revenue_of(lines)})

    return change
