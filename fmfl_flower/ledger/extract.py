"""A silo's private extract of the ledger, and the silo's check of it against its own evidence."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from fmfl_flower.errors import FmflError
from fmfl_flower.frozen import Frozen
from fmfl_flower.ledger.accounts import Account, silo_records
from fmfl_flower.ledger.chain import BrokenBooks, require_pinned
from fmfl_flower.ledger.files import FileKind
from fmfl_flower.ledger.keys import message, operator_key, sign, signature_holds
from fmfl_flower.ledger.reading import Reading
from fmfl_flower.ledger.receipts import Receipt, ReceiptBox, agreement, receipt_holds
from fmfl_flower.ledger.records import Closing, Event, Line, Offer, Opening, SiloRecord
from fmfl_flower.ledger.rules.breach import Breach
from fmfl_flower.ledger.rules.quotes import agreed_costs
from fmfl_flower.ledger.rules.silo import Rulebook, SiloRules
from fmfl_flower.ledger.writer import require_signer
from fmfl_flower.mechanism.protocol import Mechanism

RECORD: TypeAdapter[SiloRecord] = TypeAdapter(SiloRecord)
LARGEST_EXTRACT = 2**30
COST_SPREAD = "cost_spread"  # the highest agreed cost over the lowest
WIDEST_SPREAD = 1e12  # a wider one bounds nothing
EXTRACT_FILE = FileKind(
    "an extract", rb'{\s*"format": \d+,\s*"run": "\w+",\s*"silo": [^\n]*\s*"operator_key":'
)


class Item(Frozen):
    """One of the silo's records, as the ledger stores it, and the entry that holds it."""

    entry: int
    entry_hash: str
    written: str
    round: int
    text: str

    @property
    def record(self) -> SiloRecord:
        try:
            return RECORD.validate_json(self.text)
        except ValidationError as error:
            raise BrokenBooks(f"Entry {self.entry} of the extract is not a record.") from error


class Extract(Frozen):
    """The public terms and one silo's records. The operator's signature binds it to them."""

    format: Literal[1, 2] = 1  # the signature leaves defaults out, so they cannot change
    run: str
    silo: str
    operator_key: str
    opening: Opening  # with no enrolments, and no settings but COST_SPREAD
    items: tuple[Item, ...]
    closing: Closing | None = None  # as the silo may see it
    signature: str = ""

    @property
    def signed(self) -> bytes:
        facts = self.model_dump(mode="json", exclude={"signature"}, exclude_defaults=True)
        return message("extract", self.format, facts)


@dataclass(frozen=True)
class Agreement:
    """What a silo's evidence says of an extract that agrees with it."""

    account: Account
    receipts: int
    purchases: int
    unconfirmed: int  # records after the last receipt, which only the money rules vouch for
    prices_recomputed: bool
    on_trust: list[str]  # what rests on the operator's word alone


def make_extract(folder: str | Path, silo: str) -> Extract:
    reading, key = Reading(folder), operator_key()
    require_signer(reading.head, key, Path(folder))
    accounts = reading.accounts
    items = [
        Item(
            entry=row.number,
            entry_hash=row.hash,
            written=row.written,
            round=accounts.rounds,
            text=text,
        )
        for row in reading
        for record, text in silo_records(row)
        if record.silo == silo
    ]
    accounts.known(silo)
    costs = agreed_costs(accounts.silos, accounts.opening.enrolments)
    shown = {COST_SPREAD: max(costs.values()) / min(costs.values())} if costs else {}
    extract = Extract(
        format=2,
        run=reading.head.run,
        silo=silo,
        operator_key=reading.head.operator_key,
        opening=accounts.opening.model_copy(update={"enrolments": {}, "settings": shown}),
        items=tuple(items),
        closing=accounts.closing.seen_by(silo) if accounts.closing else None,
    )
    return extract.model_copy(update={"signature": sign(key, extract.signed)})


def read_extract(path: str | Path) -> Extract:
    """Return the extract in a file, having checked that the key which it names signed it."""
    path = Path(path)
    if path.stat().st_size > LARGEST_EXTRACT:
        raise FmflError(f"{path} is larger than 1 GiB, so it is no extract.")
    try:
        extract = Extract.model_validate_json(path.read_text("utf-8-sig"))
    except (ValidationError, UnicodeError) as error:
        raise FmflError(
            f"{path} is not an extract in format 1 or 2. Use the file as `fmfl extract` wrote it."
        ) from error
    _require_signature(extract)
    return extract


def check_extract(
    extract: Extract,
    box: ReceiptBox,
    *,
    operator_key: str | None = None,
    mechanism: type[Mechanism] | None = None,
) -> Agreement:
    """Hold an extract against the silo's receipts and acceptances, or raise `BrokenBooks`.

    A receipt's digest covers all the history before it, so missed receipts leave no gap. A
    restarted server may have offered a round twice; either acceptance then supports the charge.
    """
    require_pinned(extract.operator_key, operator_key)
    _require_signature(extract)
    run, silo = extract.run, extract.silo
    receipts = _receipts_by_entry(extract, box)
    accepted = {
        agreement(run=kept.run, silo=kept.silo, offer=kept.offer)
        for kept in box.acceptances()
        if (kept.run, kept.silo) == (run, silo)
    }
    if not receipts and not accepted:
        for other in (receipt for receipt in box.receipts() if receipt.run == run):
            raise BrokenBooks(f"The extract is for {silo!r}, not for {other.silo!r}.")
        raise BrokenBooks(f"{box.folder} holds no receipt or acceptance from the run {run!r}.")

    rulebook = Rulebook(extract.opening, mechanism)
    spread = extract.opening.settings.get(COST_SPREAD)
    if isinstance(spread, float) and 1 <= spread <= WIDEST_SPREAD:
        rulebook.quotes.cost_spread = spread
    rules = SiloRules(rulebook)
    account = Account.opened(run=run, silo=silo, opening=extract.opening)
    matched = unconfirmed = 0
    for item in extract.items:
        record = item.record
        try:
            in_order = item.entry > account.entry and item.round >= account.round
            if record.silo != silo or not in_order:
                raise Breach("has a record that is out of order or not its own")
            last, progress = account.line, account.progress
            account.enter(
                record, item.text, entry=item.entry, entry_hash=item.entry_hash, round=item.round
            )
            unconfirmed += 1
            for receipt in receipts.pop(item.entry, ()):
                if not _agrees(receipt, account):
                    raise Breach("holds a receipt for another history: it was rewritten by here")
                matched, unconfirmed = matched + 1, 0
            bought = rules.check(record, item.round)
            if last and not bought and account.progress > progress:
                bought = last.agreed  # also for a model that came to be evaluated, or to keep
            if bought and agreement(run=run, silo=silo, offer=bought) not in accepted:
                raise Breach("is charged under an offer that it never accepted")
            signed = _signed_offer(record)
            if signed and agreement(run=run, silo=silo, offer=signed) not in accepted:
                raise Breach("is said to have signed an offer that it never accepted")
        except Breach as breach:
            place = f"Entry {item.entry} (round {item.round})"
            raise BrokenBooks(f"{place}: silo {silo!r} {breach}.") from breach
    if receipts:
        raise BrokenBooks(
            f"Entry {min(receipts)} is missing from the extract, though the operator signed a "
            "receipt for it. Either history was cut short, or the extract is older than the "
            "receipt: ask for a new one."
        )
    on_trust = rulebook.on_trust([rules])
    if disputed := _contradicted_rounds(extract, box):
        on_trust.append(
            f"the fee for round {', '.join(map(str, disputed))}, where your own notes say that you "
            "were there or accepted: only a restart of the server explains that"
        )
    if of_others := rulebook.quotes.of_others:
        on_trust.append(f"{of_others}, which `fmfl verify` checks on the whole ledger")
    recomputed = rulebook.mechanism is not None
    return Agreement(account, matched, rules.purchases, unconfirmed, recomputed, on_trust)


def _contradicted_rounds(extract: Extract, box: ReceiptBox) -> list[int]:
    """Return the rounds billed as declined or absent in spite of an acceptance in the box."""
    ours = (extract.run, extract.silo)
    accepted = {kept.offer.round for kept in box.acceptances() if (kept.run, kept.silo) == ours}
    # An offer is answered in the round before its own.
    ahead = {Event.DECLINED: 0, Event.ABSENT: 1}
    return [
        item.round
        for item in extract.items
        if isinstance(line := item.record, Line) and line.missed_fee and line.event in ahead
        if item.round + ahead[line.event] in accepted
    ]


def _signed_offer(record: SiloRecord) -> Offer | None:
    if isinstance(record, Line) and record.answer and record.answer.signature:
        return record.agreed
    return None


def _require_signature(extract: Extract) -> None:
    if not signature_holds(extract.operator_key, extract.signature, extract.signed):
        raise BrokenBooks("The extract was edited: it lacks the operator's signature.")


def _receipts_by_entry(extract: Extract, box: ReceiptBox) -> dict[int, list[Receipt]]:
    receipts: dict[int, list[Receipt]] = defaultdict(list)
    for receipt in box.receipts():
        # A node that came back under another name has receipts for two accounts.
        ours = (receipt.run, receipt.silo) == (extract.run, extract.silo)
        if not ours or receipt in receipts[receipt.entry]:
            continue
        if not receipt_holds(receipt, extract.operator_key):
            raise BrokenBooks(
                f"The receipt for entry {receipt.entry} and the extract were not signed by the "
                "same key, or the receipt was edited."
            )
        receipts[receipt.entry].append(receipt)
    return receipts


def _agrees(receipt: Receipt, account: Account) -> bool:
    facts = ("digest", "round", "line", "paid", "held", "bill")
    return all(getattr(receipt, fact) == getattr(account, fact) for fact in facts)
