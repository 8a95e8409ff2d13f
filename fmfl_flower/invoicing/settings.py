"""billing.toml: who sends the invoices, who gets them, the tax, and the time to pay."""

import re
from collections.abc import Collection
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

import tomli_w
from pydantic import AfterValidator, Field, StringConstraints, ValidationError

from fmfl_flower.errors import FmflError
from fmfl_flower.frozen import Frozen
from fmfl_flower.settings.faults import explain
from fmfl_flower.settings.sources import read_toml


def _not_a_fraction(percent: Decimal) -> Decimal:
    if 0 < percent < 1:
        meant = f"{(100 * percent).normalize():f}"
        raise ValueError(f"{percent} would be a tax of {percent}%. For {meant}%, write {meant}")
    return percent


def _fit_for_a_number(prefix: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,19}", prefix):
        raise ValueError(
            f"{prefix!r} goes into file names, so give up to 20 letters from A to Z and digits, "
            "with - or _ between them"
        )
    return prefix


Text = Annotated[str, StringConstraints(strip_whitespace=True, max_length=2000)]
Percent = Annotated[Decimal, Field(ge=0, le=100, decimal_places=4), AfterValidator(_not_a_fraction)]
Days = Annotated[int, Field(ge=0, le=3650, strict=True)]

STARTER = '''\
# The details on invoices. `fmfl invoice` writes only drafts until the operator has a name.
tax_percent = 0      # 19 means 19%. It is added to the amounts in the ledger
payment_days = 30
number_prefix = "INV"

[operator]
name = ""
address = """
"""
tax_id = ""
email = ""
payment = ""         # how to pay you, such as an IBAN

# A member can also have its own tax_percent and payment_days, a note such as the ground for a
# tax exemption, a reference such as its order number, and its account in your bookkeeping.
'''


class Party(Frozen):
    name: Text = ""
    address: Text = ""
    tax_id: Text = ""
    email: Text = ""


class Operator(Party):
    payment: Text = ""


class Customer(Party):
    reference: Text = ""
    account: Text = ""
    tax_percent: Percent | None = None
    payment_days: Days | None = None
    note: Text = ""


class BillingSettings(Frozen):
    tax_percent: Percent = Decimal(0)
    payment_days: Days = 30
    number_prefix: Annotated[str, AfterValidator(_fit_for_a_number)] = "INV"
    operator: Operator = Field(default_factory=Operator)
    members: dict[str, Customer] = Field(default_factory=dict)

    def customer(self, silo: str) -> Customer:
        """Return a silo's details, with the general ones wherever it has none of its own."""
        own = self.members.get(silo) or Customer()
        general = {"tax_percent": self.tax_percent, "payment_days": self.payment_days}
        unset = {key: value for key, value in general.items() if getattr(own, key) is None}
        return own.model_copy(update=unset | {"name": own.name or silo})

    def refuse_misspelt(self, silos: Collection[str]) -> None:
        """Raise if an entry seems meant for a silo that has none, whose tax would then be wrong."""
        spare = {name.casefold(): name for name in self.members if name not in silos}
        for silo in silos:
            if silo not in self.members and (near := get_close_matches(silo.casefold(), spare, 1)):
                raise FmflError(
                    f"The billing settings have an entry for {spare[near[0]]!r}, which is not in "
                    f"this run, and none for {silo!r}, which is. Correct the name, or add an entry "
                    f"for {silo!r}."
                )


def read_settings(file: Path) -> BillingSettings:
    if not file.is_file():
        raise FmflError(f"There is no file {file} with billing settings.")
    try:
        return BillingSettings.model_validate(read_toml(file))
    except ValidationError as error:
        raise FmflError(f"{file}: {explain(error, BillingSettings)}") from None


def starter_settings(silos: Collection[str]) -> str:
    """Return a file for the operator to fill in."""
    return STARTER + tomli_w.dumps({"members": dict.fromkeys(silos, Party().model_dump())})
