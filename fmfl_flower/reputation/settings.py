"""The `[reputation]` table."""

from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from fmfl_flower.frozen import Frozen


class ReputationSettings(Frozen):
    store: Path | None = Field(
        default=None,
        description="The file in which an auction's reputations last from run to run.",
    )
    rpc: str | None = Field(
        default=None,
        pattern=r"^https?://\S+$",
        description="The RPC address of an EVM chain that gets a public copy of every record.",
    )
    key_file: Path | None = Field(
        default=None,
        description="Holds the private key, in hex, of a funded account for this store alone.",
    )

    @model_validator(mode="after")
    def _chain_is_complete(self) -> Self:
        if (self.rpc or self.key_file) and not (self.rpc and self.key_file and self.store):
            raise ValueError("a chain needs all of reputation.store, .rpc and .key_file")
        return self
