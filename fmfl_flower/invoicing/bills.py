"""What each member owes, by kind of amount, in books that verify."""

from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from babel.numbers import get_currency_precision, is_currency

from fmfl_flower.errors import FmflError
from fmfl_flower.invoicing.documents import Source, rounded
from fmfl_flower.ledger.chain import BrokenBooks
from fmfl_flower.ledger.verify import Verification, verify
from fmfl_flower.report.billing import NOT_SETTLED
from fmfl_flower.report.history import History, SiloHistory
from fmfl_flower.report.wording import file_stem, percent

ROUNDING, NO_CHARGE = "rounding", "no charge"
# The kinds of line, in the order in which a document lists them.
DESCRIPTIONS = {
    "price": "Use of the shared model, at the prices that you accepted",
    "catch-up": "Catch-up fees for missed rounds",
    "on delivery": "Amounts that depend on the work that you delivered",
    "progress": "The shared model",
    "discount": "Discount for your contribution",
    "refund": "Refund of the takings beyond the operator's cost",
    "credit": "Credits granted by the operator",
    ROUNDING: "Rounding to the currency's smallest unit",
    NO_CHARGE: "No charge for this run",
}


class Owed(NamedTuple):
    amounts: dict[str, int]  # by kind, in the minor units of `Books.decimals`
    descriptions: dict[str, str]
    remarks: tuple[str, ...]


class Books:
    """A ledger as an invoice needs it. Making one raises unless the ledger verifies."""

    def __init__(self, folder: Path, *, operator_key: str | None = None) -> None:
        try:
            found = verify(folder, operator_key=operator_key)
        except BrokenBooks as error:
            raise BrokenBooks(f"Nobody is billed, as the books do not verify. {error}") from error
        history = History(folder)
        if history.head != found.head:
            raise FmflError(f"The ledger in {folder} grew while it was checked. Try again.")
        if history.opening.observe:
            raise FmflError(f"The run in {folder} only observed, so nobody was charged.")
        self.folder, self.accounts, self.hashes = folder, history.accounts, set(history.hashes)
        self.doubts = list(_doubts(found))
        self.unfinished = _why_unfinished(history)
        self.currency = history.opening.currency
        code = self.currency.upper()
        self.decimals = get_currency_precision(code) if is_currency(code) else history.decimals
        self.short_name = file_stem(found.head.run)[:8].upper()
        self.source = Source(
            run=found.head.run,
            entry=found.head.length - 1,
            entry_hash=found.head.hash,
            operator_key=found.head.operator_key,
            rounds=history.accounts.rounds,
            first_day=_day(history.began),
            last_day=_day(history.ended),
        )
        self.bills = {
            silo.name: Owed(
                converted(silo.posted, digits=self.decimals - history.decimals),
                DESCRIPTIONS | _with_figures(silo, history),
                tuple(_remarks(silo, history)),
            )
            for silo in history.by_name
        }


def converted(amounts: Mapping[str, int], *, digits: int) -> dict[str, int]:
    """Give amounts `digits` more decimals. A line for rounding makes them sum to the rounded total.

    A price per round is booked in hundredths, even in a currency such as the yen that has none.
    """
    lines = Counter({kind: rounded(Decimal(net).scaleb(digits)) for kind, net in amounts.items()})
    lines[ROUNDING] = rounded(Decimal(sum(amounts.values())).scaleb(digits)) - lines.total()
    return {kind: net for kind, net in lines.items() if net}


def _why_unfinished(history: History) -> str:
    accounts = history.accounts
    if accounts.settlement if history.tariff else accounts.closing:
        return ""
    remedy = "resume it, or close it with `fmfl settle`" if history.tariff else "or resume it"
    return (
        "The run is still going or was interrupted, so its bills are not final. Let it end, "
        f"{remedy}."
    )


def _with_figures(silo: SiloHistory, history: History) -> dict[str, str]:
    """Return the descriptions of the lines of a bill by value, with what each rests on."""
    if history.tariff is None:
        return {}
    share = f"at your share of {percent(history.shares[silo.name].part)}"
    figures = {
        "progress": f"at {silo.account.progress:.2%} of the list price of "
        f"{history.money(history.tariff.list_price)}",
        "discount": share,
        "refund": share,
    }
    return {kind: f"{DESCRIPTIONS[kind]}, {words}" for kind, words in figures.items()}


def _remarks(silo: SiloHistory, history: History) -> Iterator[str]:
    if history.tariff and not history.accounts.settlement:
        yield NOT_SETTLED
    if held := silo.account.held:
        yield (
            f"A further {history.money(held)} {history.opening.currency} is held for a model that "
            "we cannot be sure you received. It is not billed unless you take part again."
        )


def _doubts(found: Verification) -> Iterator[str]:
    if not found.signer_known:
        yield (
            f"The books were signed by the key {found.head.operator_key}, which is not this "
            "machine's own. Pass --key to require your operator's."
        )
    if not found.prices_recomputed:
        yield "The prices were not recomputed, as the run's mechanism is not built in."


def _day(written: str) -> date:
    return datetime.fromisoformat(written).date()
