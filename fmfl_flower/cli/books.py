"""Commands that check the books, add to them, and show a silo its part of them."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from fmfl_flower.errors import FmflError
from fmfl_flower.terminal import printable

commands = typer.Typer()
PANEL = "The books"

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")]
Silo = Annotated[str, typer.Argument(help="The silo's name.")]
Reason = Annotated[str, typer.Option(help="Why. It goes on record, and the silo sees it.")]
Key = Annotated[
    str | None,
    typer.Option(metavar="HEX", help="The public key that must have signed."),
]
NOT_RECOMPUTED = (
    "Prices were NOT recomputed: the mechanism {!r} is not built in. "
    "Pass its class as `mechanism` to {} to check them."
)


@commands.command(rich_help_panel=PANEL)
def verify(folder: Folder, key: Key = None) -> None:
    """Check the chain, the signatures, every figure and the balance. Exits 1 if they fail."""
    from fmfl_flower.ledger.verify import verify
    from fmfl_flower.mechanism.terms import to_text
    from fmfl_flower.report.wording import counted

    found = verify(folder, operator_key=key)
    accounts, head = found.accounts, found.head
    money = partial(to_text, decimals=accounts.opening.decimals)
    entries = f"{head.length:,} {'entry' if head.length == 1 else 'entries'}"
    verdict = "hold" if found.signer_known else "add up, but their signer is NOT confirmed"
    _say(
        f"The books {verdict}: {entries}, {counted(accounts.rounds, 'round')}, "
        f"{counted(len(accounts.silos), 'silo')}.",
        _signer(head.operator_key, key, "it is this machine's own" * found.signer_known),
        f"Recomputed the prices of {counted(found.offers.total(), 'offer')}."
        if found.prices_recomputed
        else NOT_RECOMPUTED.format(accounts.opening.mechanism, "fmfl_flower.ledger.verify.verify"),
        f"Acceptances: {found.offers['signed']:,} signed by the key on record for the silo, "
        f"{found.offers['unsigned']:,} unsigned.",
        *["Recomputed the settlement: every charge, discount, refund and net bill."]
        * bool(accounts.settlement),
        f"Net revenue is {money(accounts.revenue)} {accounts.opening.currency}, and the cost "
        f"{money(accounts.cost)}.",
        f"The last entry's hash is {head.hash}.",
        *found.notes,
        *_not_confirmed(found.unconfirmed),
    )


@commands.command(rich_help_panel=PANEL)
def extract(
    folder: Folder,
    silo: Silo,
    out: Annotated[Path, typer.Option(help="The .json file to write.")],
) -> None:
    """Write a signed extract for one silo, with no other silo's figures."""
    from fmfl_flower.ledger.extract import EXTRACT_FILE, make_extract

    if out.suffix.lower() != ".json" or out.name == "summary.json":
        raise FmflError(f"Give --out a .json file of its own, not {out}.")
    EXTRACT_FILE.write(out, make_extract(folder, silo).model_dump_json(indent=1) + "\n")
    _say(f"Wrote {out}. The silo checks it with: fmfl check {out.name} --receipts ITS_FOLDER")


@commands.command(rich_help_panel=PANEL)
def check(
    extract: Annotated[Path, typer.Argument(help="The extract that the operator sent.")],
    receipts: Annotated[Path, typer.Option(help="The silo's folder, which holds its receipts.")],
    key: Key = None,
) -> None:
    """As a silo, hold an extract against your receipts and acceptances. Exits 1 if they differ."""
    from fmfl_flower.ledger.extract import check_extract, read_extract
    from fmfl_flower.ledger.receipts import ReceiptBox
    from fmfl_flower.mechanism.terms import to_text
    from fmfl_flower.report.wording import counted

    given = read_extract(extract)
    money = partial(to_text, decimals=given.opening.decimals)
    found = check_extract(given, ReceiptBox(receipts), operator_key=key)
    _say(
        f"The extract for {given.silo} agrees with your {counted(found.receipts, 'receipt')}.",
        _signer(given.operator_key, key, "it signed your receipts too" * bool(found.receipts)),
        f"You accepted the terms of its {counted(found.purchases, 'purchase')}.",
        "Every price follows from its recorded figures, and no figure contradicts the terms."
        if found.prices_recomputed
        else NOT_RECOMPUTED.format(
            given.opening.mechanism, "fmfl_flower.ledger.extract.check_extract"
        ),
        f"Paid {money(found.account.paid)} {given.opening.currency}, with "
        f"{money(found.account.held)} held.",
    )
    if found.account.bill:
        _say("Your bill follows from your own lines and the settlement's totals.")
    if found.unconfirmed:
        _say(f"You hold no receipt yet for its last {counted(found.unconfirmed, 'record')}.")
    _say(*_not_confirmed(found.on_trust))


@commands.command(rich_help_panel=PANEL)
def reinstate(folder: Folder, silo: Silo, reason: Reason) -> None:
    """Lift a silo's suspension, as a new signed entry. The run may be going."""
    from fmfl_flower.ledger.acts import reinstate

    reinstate(folder, silo, reason=reason)
    _say(f"Reinstated {silo}, from the next round on. Closed books are settled again.")


@commands.command(rich_help_panel=PANEL)
def settle(folder: Folder) -> None:
    """Close and settle a run that was stopped before its end. It can still be resumed."""
    from fmfl_flower.ledger.acts import settle

    settle(folder)
    _say("Settled. Each silo pays for the models that it got. `fmfl invoice` writes the bills.")


@commands.command(rich_help_panel=PANEL)
def credit(
    folder: Folder,
    silo: Silo,
    amount: Annotated[str, typer.Argument(help="In the run's currency, such as 12.50.")],
    reason: Reason,
    pay_out: Annotated[
        bool, typer.Option("--pay-out", help="Allow more than the silo has been charged.")
    ] = False,
) -> None:
    """Grant a silo a credit, as a new signed entry. The run may be going."""
    from fmfl_flower.ledger.acts import credit

    credit(folder, silo, amount=amount, reason=reason, pay_out=pay_out)
    _say(f"Credited {amount} to {silo}. `fmfl report` brings the report up to date.")


def _say(*lines: str) -> None:
    for line in lines:
        typer.echo(printable(line))


def _signer(key: str, pinned: str | None, grounds: str) -> str:
    advice = "anyone can make a key: pass --key to require your operator's"
    return f"Signed by the key {key} ({'as pinned' if pinned else grounds or advice})."


def _not_confirmed(doubts: list[str]) -> list[str]:
    return ["Not confirmed, and so the operator's word:", *(f"  - {doubt}" for doubt in doubts)]
