"""The files that people get: a page for each document, and one CSV of all their lines."""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from fmfl_flower.errors import FmflError
from fmfl_flower.invoicing.documents import Document
from fmfl_flower.ledger.chain import digest
from fmfl_flower.ledger.files import FileKind
from fmfl_flower.report.pages import BEFORE_TITLE, render
from fmfl_flower.report.wording import exact, file_stem, inert

DRAFT_PAGE = FileKind("a draft invoice", BEFORE_TITLE + rb"Draft: ")
DRAFT_TABLE = FileKind("a list of draft invoices", '\ufeff"number",[^\n]*\n"DRAFT '.encode())


def issued_files(documents: Sequence[Document], out: Path, table: str) -> dict[Path, str]:
    """Return the files that `out` lacks. Raise if one would take the place of anything else."""
    files = {}
    for document in documents:
        path = out / _page_name(document)
        if not _holds(path):
            files[path] = _page(document, draft=False)
        elif _fingerprint(document).encode() not in _holds(path):
            raise FmflError(
                f"{path} exists and is not the document {document.number} of this run's register, "
                "so nothing was written. If it was issued earlier, put back the invoices.json that "
                "lay beside the ledger. Otherwise move the file away."
            )
    # The table only ever grows, so one that does not begin the new one has been edited.
    path, text = out / table, _table(documents, draft=False)
    if not text.encode().startswith(_holds(path)):
        raise FmflError(
            f"{path} exists and is not as fmfl wrote it, so nothing was written. Move it away."
        )
    return files | ({path: text} if text.encode() != _holds(path) else {})


def draft_files(documents: Sequence[Document], out: Path, table: str) -> dict[Path, str]:
    """Return the files of a draft, which may take the place only of earlier drafts."""
    pages = {out / f"draft-{_page_name(d)}": _page(d, draft=True) for d in documents}
    for path in pages:
        DRAFT_PAGE.require_replaceable(path)
    DRAFT_TABLE.require_replaceable(out / f"draft-{table}")
    return pages | {out / f"draft-{table}": _table(documents, draft=True)} if pages else {}


def remove_drafts(out: Path, run_name: str) -> None:
    """Remove a run's drafts once its documents are issued, so that none is sent by mistake."""
    for path in out.glob(f"draft-*-{run_name}*"):
        with suppress(FmflError):  # a file of the user's
            (DRAFT_TABLE if path.suffix == ".csv" else DRAFT_PAGE).require_replaceable(path)
            path.unlink()


def _holds(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""


def _page_name(document: Document) -> str:
    return f"{file_stem(document.number.lower()).upper()}-{file_stem(document.silo)}.html"


def _fingerprint(document: Document) -> str:
    return digest(document.model_dump_json(exclude_defaults=True).encode())


def _page(document: Document, *, draft: bool) -> str:
    fingerprint = "" if draft else _fingerprint(document)
    return render("invoice.html", document=document, draft=draft, fingerprint=fingerprint)


def _table(documents: Sequence[Document], *, draft: bool) -> str:
    rows = [row for document in documents for row in _rows(document, draft=draft)]
    text = io.StringIO()
    table = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC)
    table.writerow(rows[0])
    table.writerows(map(inert, row.values()) for row in rows)
    return "\ufeff" + text.getvalue()


def _rows(document: Document, *, draft: bool) -> Iterator[dict[str, object]]:
    customer, source, decimals = document.customer, document.source, document.decimals
    for place, item in enumerate(document.items, 1):
        yield {
            "number": "DRAFT " * draft + document.number,
            "type": document.title.lower(),
            "issue_date": document.issued.isoformat(),
            "due_date": document.due.isoformat(),
            "period_start": source.first_day.isoformat(),
            "period_end": source.last_day.isoformat(),
            "seller": document.operator.name,
            "seller_tax_id": document.operator.tax_id,
            "silo": document.silo,
            "customer": customer.name,
            "customer_account": customer.account,
            "customer_address": ", ".join(map(str.strip, customer.address.splitlines())),
            "customer_tax_id": customer.tax_id,
            "customer_email": customer.email,
            "reference": customer.reference,
            "line": place,
            "item": item.kind,
            "description": item.description,
            "currency": document.currency,
            "net": exact(item.net, decimals),
            "tax_percent": document.tax_percent,
            "tax": exact(item.tax, decimals),
            "gross": exact(item.net + item.tax, decimals),
            "corrects": document.cancels or " ".join(document.amends),
            "run": source.run,
            "ledger_entry": source.entry,
            "ledger_hash": source.entry_hash,
        }
