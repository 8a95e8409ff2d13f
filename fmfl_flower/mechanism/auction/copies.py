"""Work that has been seen before is not paid for again."""

import numpy as np
from pydantic import Field

from fmfl_flower.mechanism.evidence import Evidence, Vector
from fmfl_flower.mechanism.protocol import State
from fmfl_flower.mechanism.verified.sketches import Sketch, sketch

SAME = 1e-4  # of an update's length


class Archive(State):
    """Sketches of each silo's first and latest accepted updates, and of the model's last step."""

    first: dict[str, Sketch] = Field(default_factory=dict)
    latest: dict[str, Sketch] = Field(default_factory=dict)
    step: Sketch | None = None

    def keep(self, name: str, update: Vector) -> None:
        self.latest[name] = sketch(update, seed=0)
        self.first.setdefault(name, self.latest[name])

    def note_step(self, step: Vector) -> None:
        self.step = sketch(step, seed=0)

    def copies(self, evidence: Evidence) -> list[str]:
        """Return the silos whose live update is one of these, to within rounding."""
        found = []
        for name, update in evidence.live.items():
            sent, margin = sketch(update.vector, seed=0), SAME * update.norm + evidence.rounding
            seen = (self.first.get(name), self.latest.get(name), self.step)
            if any(old is not None and np.linalg.norm(sent - old) <= margin for old in seen):
                found.append(name)
        return found
