"""Who belongs to a federation. The SuperLink follows this file, and the books go by its names."""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError

from fmfl_flower.errors import FmflError
from fmfl_flower.frozen import Frozen
from fmfl_flower.ledger.records import Enrolment

# A name also stands in a folder's name and a compose project's.
NAME = re.compile(r"[a-z0-9][a-z0-9_-]{0,39}")


class Membership(Frozen):
    node_key: str
    enrolment: Enrolment = Enrolment()


class Roster(Frozen):
    version: Literal[1] = 1
    id: str
    address: str
    silos: dict[str, Membership] = Field(default_factory=dict)
    revoked: dict[str, str] = Field(default_factory=dict)  # node key -> the name that it had

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError as error:
            raise FmflError(f"{path} is damaged: {error.errors()[0]['msg']}.") from None

    def require_vacant(self, name: str) -> None:
        if not NAME.fullmatch(name):
            raise FmflError(
                f"{name!r} will not do as a silo's name. Use up to 40 lower-case letters, digits, "
                "hyphens and underscores, beginning with a letter or digit."
            )
        if name in self.silos:
            raise FmflError(f"{name} is already a member. To replace its key, revoke it first.")

    def with_silo(self, name: str, membership: Membership) -> Self:
        """A key has one name for good, so a silo cannot shed its standing by a change of name."""
        self.require_vacant(name)
        key = membership.node_key
        if key in self.revoked:
            raise FmflError(f"That key was {self.revoked[key]}'s and is revoked for good.")
        for other, member in self.silos.items():
            if member.node_key == key:
                raise FmflError(f"That key already belongs to {other}.")
        return self.model_copy(update={"silos": self.silos | {name: membership}})

    def without_silo(self, name: str) -> Self:
        if name not in self.silos:
            if name in self.revoked.values():
                raise FmflError(f"{name}'s key is revoked already.")
            members = ", ".join(sorted(self.silos)) or "none"
            raise FmflError(f"{name!r} is not a member. The members are: {members}.")
        others = {other: member for other, member in self.silos.items() if other != name}
        revoked = self.revoked | {self.silos[name].node_key: name}
        return self.model_copy(update={"silos": others, "revoked": revoked})
