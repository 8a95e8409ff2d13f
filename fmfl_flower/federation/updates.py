"""The update in a reply: measuring it, and cutting it down."""

from dataclasses import dataclass, replace

import numpy as np

from fmfl_flower.federation.models import Layout, Model, length
from fmfl_flower.federation.replies import SoundReply
from fmfl_flower.federation.setup import ReplyKind
from fmfl_flower.federation.turns import MOST_CLAIMS, finite
from fmfl_flower.mechanism.evidence import Update


@dataclass(frozen=True)
class Updates:
    layout: Layout
    replies: ReplyKind

    def measure(self, reply: SoundReply, sent: Model) -> Update:
        """An array that the silo keeps to itself counts as unchanged."""
        unchanged = self._unchanged(sent)
        vector = self.layout.difference({**unchanged, **reply.model}, unchanged)
        if self.replies == "gradients":
            vector *= -1
        claims = finite(reply.metrics, MOST_CLAIMS)
        return Update(vector=vector, norm=length(vector), claims=claims, examples=reply.examples)

    def scaled(self, reply: SoundReply, sent: Model, update: Update, scale: float) -> SoundReply:
        step = (-scale if self.replies == "gradients" else scale) * update.vector
        moved = self.layout.move(self._unchanged(sent), step)
        model = {k: moved[k] if k in self.layout.shapes else a for k, a in reply.model.items()}
        return replace(reply, model=model, encoded=None)

    def _unchanged(self, sent: Model) -> Model:
        """Return the arrays of a reply with no update in it."""
        if self.replies == "models":
            return sent
        return {key: np.zeros_like(array) for key, array in sent.items()}
