"""The register of silos, with each claimed size bounded before it becomes a weight."""

from collections.abc import Mapping
from statistics import median_low

from fmfl_flower.federation.accounts import Account
from fmfl_flower.ledger.records import Enrolment
from fmfl_flower.mechanism.evidence import Silo

# Multiples of the median size: the most that a claim weighs, and the most that is believed.
HEAVIEST = 5
CREDIBLE = 200


def register(
    accounts: Mapping[str, Account], enrolments: Mapping[str, Enrolment]
) -> dict[str, Silo]:
    """Return the silos, sorted by name. A size that the operator enrolled is taken as it is."""
    sizes = [account.size for account in accounts.values() if account.size is not None]
    typical = median_low(sizes) if sizes else 0.0
    unenrolled = Enrolment()
    silos = {}
    for name, account in sorted(accounts.items()):
        enrolment = enrolments.get(name, unenrolled)
        size = weight = account.size
        if size is not None and enrolment.size is None:
            size = size if size <= CREDIBLE * typical else typical
            weight = min(size, HEAVIEST * typical)
        silos[name] = Silo(
            name=name,
            size=size,
            weight=weight,
            agreed_cost=enrolment.agreed_cost,
            declared=account.bid | enrolment.declared,
            asked=None if account.first_configs is None else repr(account.first_configs),
        )
    return silos
