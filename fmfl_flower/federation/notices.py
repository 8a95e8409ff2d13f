"""What the server and a silo tell each other beside the model, as one JSON string each way."""

from enum import StrEnum
from typing import Literal

from pydantic import Field, ValidationError

from fmfl_flower.frozen import Frozen
from fmfl_flower.ledger.receipts import Receipt
from fmfl_flower.ledger.records import Answer, Offer

NOTICE_KEY = "fmfl-notice"
RESPONSE_KEY = "fmfl-response"
EFFORT_KEY = "fmfl-effort"
LONGEST_RESPONSE = 10_000


class Cargo(StrEnum):
    """The arrays that come with a notice."""

    NOTHING = "nothing"
    START = "starting checkpoint"  # to train on, free
    CURRENT = "current model"  # to train on
    FINAL = "final model"  # to keep


class Notice(Frozen):
    version: Literal[1] = 1
    run: str = Field(pattern=r"^[\w-]+$")  # it names a folder in the silo
    operator_key: str
    silo: str
    round: int
    cargo: Cargo
    bought: Offer | None = None  # the offer under which the current model comes
    offer: Offer | None = None  # for the next round
    asks: tuple[str, ...] = ()
    receipt: Receipt | None = None
    closing: bool = False
    record: str | None = None  # the array record that holds the model, unless it is the first

    def text(self) -> str:
        """Defaults are left out, so that an earlier release's silo reads all that it knows of."""
        return self.model_dump_json(exclude_defaults=True)

    @property
    def effort(self) -> float:
        return self.bought.effort if self.bought else 1.0


class Response(Frozen):
    answer: Answer | None = None
    bid: dict[str, float] = Field(default_factory=dict)


def read_response(text: object) -> Response:
    """Parse a silo's response. One that cannot be read consents to nothing."""
    if text is None:
        return Response()
    if isinstance(text, str) and len(text) <= LONGEST_RESPONSE:
        try:
            return Response.model_validate_json(text)
        except ValidationError:
            pass
    return Response(answer=Answer(accept=False, reason="its answer could not be read"))
