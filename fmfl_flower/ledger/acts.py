"""The operator's own acts: signed entries with a reason, and carrying standings to a new run."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from decimal import Decimal, InvalidOperation
from pathlib import Path

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.keys import operator_key
from fmfl_flower.ledger.reading import read_accounts
from fmfl_flower.ledger.records import Adjustment, Enrolment, Status
from fmfl_flower.ledger.store import Store
from fmfl_flower.ledger.writer import Writer
from fmfl_flower.mechanism.terms import MINOR_UNITS, to_major

LARGEST_CREDIT = 10**12
LONGEST_REASON = 1000


def reinstate(folder: str | Path, silo: str, *, reason: str) -> None:
    """Lift a suspension. A run that is going acts on it in the next round that it opens."""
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
    try:
        minor = Decimal(str(amount)) * MINOR_UNITS
        # Three decimals are refused even if they are zeros: 1.000 may mean a thousand.
        exact = Decimal(str(amount)).as_tuple().exponent in range(-2, 13)
        valid = exact and 0 < minor <= LARGEST_CREDIT * MINOR_UNITS
    except (InvalidOperation, ArithmeticError):
        valid = False
    if not valid:
        raise FmflError(
            f"A credit is a positive amount with at most two decimals, such as 12.50, up to "
            f"{LARGEST_CREDIT:,}. {amount!r} is not."
        )
    with _writer(folder, reason) as writer:
        if minor > (paid := writer.accounts.known(silo).paid) and not pay_out:
            raise FmflError(
                f"{silo!r} has been charged {to_major(paid):.2f} net, so this credit would leave "
                "you owing it money, and it cannot be undone. If you mean that, add --pay-out."
            )
        writer.append(Adjustment(kind="credit", silo=silo, amount=-int(minor), reason=reason))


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


@contextmanager
def _writer(folder: str | Path, reason: str) -> Iterator[Writer]:
    if not reason.strip() or len(reason) > LONGEST_REASON:
        raise FmflError(f"Give a reason, of at most {LONGEST_REASON:,} characters.")
    with closing(Store(folder)) as store:
        store.head()
        writer = Writer(store, operator_key())
        writer.catch_up()
        yield writer
