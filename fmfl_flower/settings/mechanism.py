"""The `[mechanism]` table: which mechanism, built in or the user's own, and on what terms."""

import sys
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import get_type_hints

from pydantic import ConfigDict, Field, JsonValue, ValidationError

from fmfl_flower.errors import FmflError
from fmfl_flower.frozen import Frozen
from fmfl_flower.mechanism.protocol import Mechanism
from fmfl_flower.settings.faults import explain, nearest

PRICES = ("currency", "list_price", "operator_cost")


class MechanismSettings(Frozen):
    """Every key but `name` is one of the named mechanism's terms."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(
        default="verified",
        description="A built-in mechanism, or a Python file that defines one of your own.",
    )

    @property
    def kind(self) -> type[Mechanism]:
        return mechanism_class(self.name)

    def build(self) -> Mechanism:
        try:
            return self.kind(**(self.model_extra or {}))
        except ValidationError as error:
            terms = get_type_hints(self.kind)["terms"]
            raise FmflError(explain(error, terms, table="mechanism")) from None

    def prices(self) -> dict[str, JsonValue]:
        """Return the terms that the members pay by, if bills follow value."""
        mechanism = self.build()
        terms = mechanism.terms.model_dump(mode="json")
        return {name: terms[name] for name in PRICES if mechanism.tariff and name in terms}

    def quote(self, members: int) -> str:
        """Return what a member is told before it trains, or nothing under a price per round."""
        mechanism = self.build()
        tariff = mechanism.tariff
        return f"In a run, {tariff.quote(members, mechanism.terms.currency)}." if tariff else ""


@cache
def mechanism_class(name: str) -> type[Mechanism]:
    if name.endswith(".py"):
        return _defined_in(Path(name))
    from fmfl_flower.mechanism.registry import BUILT_IN

    if name not in BUILT_IN:
        raise FmflError(f"mechanism.name: {name!r} is not a mechanism. {nearest(name, BUILT_IN)}")
    return BUILT_IN[name]


def _defined_in(file: Path) -> type[Mechanism]:
    spec = spec_from_file_location(f"fmfl_mechanism_{file.stem}", file)
    if not (file.is_file() and spec and spec.loader):
        raise FmflError(f"mechanism.name: there is no file {file}")
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    defined = {
        value
        for value in vars(module).values()
        if isinstance(value, type) and issubclass(value, Mechanism)
        if value.__module__ == spec.name
    }
    if len(defined) != 1:
        raise FmflError(f"{file} must define one subclass of Mechanism, not {len(defined)}")
    return defined.pop()
