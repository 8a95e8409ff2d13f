"""The operator's own acts: signed entries with a reason, and carrying standings to a new run."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from decimal import Decimal, InvalidOperation
from pathlib import Path

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.book import Ledger
from fmfl_flower.ledger.keys import operator_key
from fmfl_flower.ledger.reading import read_accounts
from fmfl_flower.ledger.records import Adjustment, Closing, Enrolment, Status
from fmfl_flower.ledger.store import Store
from fmfl_flower.ledger.writer import Writer
from fmfl_flower.mechanism.terms import to_text

LARGEST_CREDIT = 10**12
LONGEST_REASON = 1000


def reinstate(folder: str | Path, silo: str, *, reason: str) -> None:
    """Lift a suspension.

    A run that is going acts on it in the next round that it opens. Closed books are settled again.
    """
    with _writer(folder, reason) as writer:
        if (status := writer.accounts.known(silo).status) is not Status.SUSPENDED:
            raise FmflError(f"Silo {silo!r} is not suspended: its status is {status}.")
        writer.append(Adjustment(kind="reinstatement", silo=silo, reason=reason))


def credit(
    folder: str | Path,
    silo: str,
    *,
    amount: str | float | Decimal,
    reason: str,
    pay_out: bool = False,
) -> None:
    """Take `amount`, in currency units, off what the silo has to pay.

    A credit cannot be undone, so one that would leave the operator owing needs `pay_out`.
    """
    with _writer(folder, reason) as writer:
        decimals = writer.accounts.opening.decimals
        minor = _minor_units(amount, decimals)
        if minor > (paid := writer.accounts.known(silo).paid) and not pay_out:
            raise FmflError(
                f"{silo!r} has been charged {to_text(paid, decimals)} net, so this credit would "
                "leave you owing it money, and it cannot be undone. If you mean that, add "
                "--pay-out."
            )
        writer.append(Adjustment(kind="credit", silo=silo, amount=-minor, reason=reason))


def settle(folder: str | Path) -> None:
    """Close and settle a run that stopped without doing so. It can still be resumed."""
    accounts = read_accounts(folder)
    if accounts.opening.tariff is None or accounts.opening.observe:
        raise FmflError(f"The run in {folder} has no list price to settle: its books are final.")
    with Ledger(folder, resume=True) as ledger:
        if ledger.closing:
            raise FmflError(f"The run in {folder} is closed and settled already.")
        accounts = read_accounts(folder)
        due = [name for name, a in sorted(accounts.silos.items()) if a.line and a.line.takes_final]
        ledger.finish(
            Closing(
                stopped_because=f"the operator closed it after round {accounts.rounds}",
                undelivered=tuple(due),
                progress=accounts.progress[-1],
            )
        )


def next_enrolments(folder: str | Path) -> dict[str, Enrolment]:
    """Return each silo's enrolment for a later run, with the standing and key that it ended on.

    An enrolled size is carried. A size that a silo only claimed is not: as an enrolment it would
    escape the bound that claims are held to.
    """
    return {
        name: account.enrolment.model_copy(
            update={
                "key": account.key,
                "suspended_because": (account.reason or "suspended in an earlier run")
                if account.status is Status.SUSPENDED
                else None,
            }
        )
        for name, account in read_accounts(folder).silos.items()
    }


def _minor_units(amount: str | float | Decimal, decimals: int) -> int:
    try:
        major = Decimal(str(amount))
        # A further decimal is refused even if it is a zero: 1.000 may mean a thousand.
        valid = major.as_tuple().exponent in range(-decimals, 13) and 0 < major <= LARGEST_CREDIT
    except (InvalidOperation, ArithmeticError):
        valid = False
    if not valid:
        raise FmflError(
            f"A credit is a positive amount with at most {decimals} decimals, such as "
            f"{12.5:.{decimals}f}, up to {LARGEST_CREDIT:,}. {amount!r} is not."
        )
    return int(major.scaleb(decimals))


@contextmanager
def _writer(folder: str | Path, reason: str) -> Iterator[Writer]:
    if not reason.strip() or len(reason) > LONGEST_REASON:
        raise FmflError(f"Give a reason, of at most {LONGEST_REASON:,} characters.")
    with closing(Store(folder)) as store:
        store.head()
        writer = Writer(store, operator_key())
        writer.catch_up()
        yield writer
