"""Issuing a run's documents: check the books, number what is new, and write the files."""

from collections.abc import Collection, Iterator
from datetime import date
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from fmfl_flower.errors import FmflError
from fmfl_flower.invoicing.bills import Books
from fmfl_flower.invoicing.documents import Document
from fmfl_flower.invoicing.output import draft_files, issued_files, remove_drafts
from fmfl_flower.invoicing.register import Register
from fmfl_flower.invoicing.settings import BillingSettings
from fmfl_flower.ledger.files import replace_file
from fmfl_flower.report.wording import listed


class Issue(NamedTuple):
    new: list[Document]
    earlier: int  # how many documents had been issued before
    notes: list[str]


def issue(
    books: Books,
    settings: BillingSettings,
    *,
    out: Path,
    today: date,
    draft: bool = False,
    reissue: Collection[str] = (),
) -> Issue:
    """Bring each member's documents into line with the books, and write those that `out` lacks.

    The members in `reissue` have theirs cancelled first. A `draft` uses up no number.
    """
    if books.unfinished and not draft:
        raise FmflError(f"{books.unfinished} To see the amounts so far, add --draft.")
    settings.refuse_misspelt(books.bills)
    with FileLock(books.folder / ".invoices.lock"):
        register = Register(books.folder, books, settings, today)
        for silo in reissue:
            books.accounts.known(silo)
            register.cancel(silo)
        for silo in books.bills:
            register.bill(silo)
        table = f"invoices-{books.short_name}.csv"
        if draft:
            files = draft_files(register.new, out, table)
        else:
            files = issued_files(register.documents, out, table)
            register.save()  # first, so that after a crash the same files are written again
        for path, text in files.items():
            replace_file(path, text)
        if not draft:
            remove_drafts(out, books.short_name)
    earlier = len(register.documents) - len(register.new)
    return Issue(register.new, earlier, [*books.doubts, *_notes(register, books)])


def _notes(register: Register, books: Books) -> Iterator[str]:
    if unaddressed := {d.silo: d for d in register.new if not d.customer.address}:
        yield f"The billing settings give no address for {listed(list(unaddressed))}."
    if outdated := [silo for silo in books.bills if register.is_outdated(silo)]:
        yield (
            f"The billing settings for {listed(outdated)} have changed. What was issued stays as "
            "it is; --reissue NAME cancels a member's documents and bills it again."
        )
