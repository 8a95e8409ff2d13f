"""Who may bid. The paper has no such rules, and without them it pays for noise.

A Banzhaf value cannot decide pay: under skewed data an honest silo's is often negative. So each
silo is tested once, at first contact, where the honest signal is strong.
"""

import math

import numpy as np
from pydantic import Field

from fmfl_flower.mechanism.evidence import Evidence
from fmfl_flower.mechanism.protocol import State
from fmfl_flower.mechanism.verified.alignment import alignment

LEAST_ALIGNMENT = 0.45  # of the upper quartile's
DOUBT = 1.96  # standard errors
LEAST_YIELD = 0.15  # of the upper quartile's, for any benefit of the doubt
LONGEST_WAIT = 64


class Eligibility(State):
    alignments: dict[str, float] = Field(default_factory=dict)
    yields: dict[str, float] = Field(default_factory=dict)  # what is taught per unit of length
    unqualified: dict[str, str] = Field(default_factory=dict)  # with the reason
    waits: dict[str, int] = Field(default_factory=dict)  # the length of each silo's last one
    back_in: dict[str, int] = Field(default_factory=dict)

    def waiting(self, name: str, round_number: int) -> bool:
        return round_number < self.back_in.get(name, 0)

    def note_outcome(self, name: str, round_number: int, *, failed: bool) -> None:
        """A silo that fails waits, twice as long each time, so that it cannot block a place."""
        if not failed:
            self.waits.pop(name, None)
            return
        self.waits[name] = min(2 * self.waits.get(name, 1), LONGEST_WAIT)
        # The next round's contracts are out already.
        self.back_in[name] = round_number + 2 + self.waits[name]

    def examine(self, evidence: Evidence) -> None:
        """Qualify the silos whose update from the starting checkpoint teaches the true labels."""
        found, retaking = {}, set(self.unqualified)
        for name, update in evidence.audits.items():
            self.unqualified.pop(name, None)
            size = evidence.silos[name].size or 1.0
            if evidence.start and (one := alignment(evidence.start, update.vector, size=size)):
                found[name], self.alignments[name] = one, one.score
                self.yields[name] = one.gain / (update.norm or 1.0)
        if not found:
            return
        scores = np.array(list(self.alignments.values()))
        usual = np.quantile(scores, 0.75)
        spread = 1.4826 * np.median(np.abs(scores - np.median(scores)))
        least_yield = LEAST_YIELD * np.quantile(list(self.yields.values()), 0.75)
        for name, one in found.items():
            error = spread if math.isnan(one.error) else one.error
            # Noise scores near 0 and unsurely. It must not pass on doubt, at once or by retrying.
            suspect = name in retaking or abs(self.yields[name]) < least_yield
            if suspect and not math.isnan(one.error):
                error = 0.0
            if usual > 0 and one.score + DOUBT * error < LEAST_ALIGNMENT * usual:
                self.unqualified[name] = (
                    f"not qualified: from the starting checkpoint its update does not teach the "
                    f"true labels (alignment {one.score:.2f}; others reach {usual:.2f})"
                )
