"""The settlement that closed books call for. It follows from their entries alone."""

from fmfl_flower.ledger.accounts import Account, Accounts
from fmfl_flower.ledger.records import Bill, Closing, Settlement
from fmfl_flower.mechanism.settlement import Stake


def settlement_due(accounts: Accounts) -> Settlement | None:
    """Return the entry that settles the books, or None if they are open or need none."""
    opening, closing = accounts.opening, accounts.closing
    tariff = opening.tariff
    if tariff is None or opening.observe or closing is None or accounts.settlement:
        return None
    members = {name: account for name, account in sorted(accounts.silos.items()) if account.line}
    progress = {name: progress_at(closing, name, account) for name, account in members.items()}
    stakes = {
        name: Stake(tariff.charge(progress[name]), account.standing_credit)
        for name, account in members.items()
    }
    pool, portions = tariff.settle(stakes)
    bills = []
    for name, account in members.items():
        stake, portion = stakes[name], portions[name]
        net = stake.charge - portion.discount - portion.refund
        reached = max(
            tariff.charge(account.progress) + account.held,
            tariff.charge(closing.progress or 0) if name in closing.undelivered else 0,
        )
        error = account.credit.error if account.credit and stake.credit else None
        bills.append(
            Bill(
                silo=name,
                progress=progress[name],
                charge=stake.charge,
                discount=portion.discount,
                refund=portion.refund,
                net=net,
                amount=net - (account.paid - account.credited),
                held=max(0, reached - stake.charge),
                credit=stake.credit,
                share=portion.share,
                share_error=None if error is None else error / pool.credit,
                pool=pool,
            )
        )
    shortfall = max(0, tariff.operator_cost - pool.prices)
    return Settlement(pool=pool, shortfall=shortfall, lines=tuple(bills))


def progress_at(closing: Closing, silo: str, account: Account) -> float:
    """Return the progress of the best model that a silo holds after this closing."""
    final = closing.progress if silo in closing.delivered_to else None
    return max(account.progress, final or 0.0)
