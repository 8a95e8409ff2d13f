"""SCAFFOLD's control variates (Karimireddy et al., 2020; option II).

    a silo's step    y ← y − η (g − c_i + c)
    after K steps    c_i ← c_i − c + (x − y) / (K η)
    the server       c = Σ c_i / N

In the paper each silo keeps its own c_i. Here the server keeps them all, since each follows from
an update, and sends a silo c − c_i. So a reply that is dropped, or a silo that restarts, cannot
put the two out of step. Round 1 and audits start from the first checkpoint and carry no variates.
"""

from typing import Any

import numpy as np

from fmfl_flower.training.jobs import Vector


class ControlVariates:
    def __init__(self) -> None:
        self.state: dict[str, Vector] = {}
        """Each silo's c_i, by name. It is zero for a silo that is not listed."""
        self._sent: dict[str, Vector] = {}

    def corrections(self, silos: list[str], *, population: int, size: int) -> dict[str, Vector]:
        """Return c − c_i for each silo of a round."""
        zero = np.zeros(size, np.float32)
        control: Any = sum((self.state[name] for name in sorted(self.state)), zero) / population
        self._sent = {name: control - self.state.get(name, zero) for name in silos}
        return self._sent

    def learn(self, silo: str, update: Vector, *, steps: float, rate: float) -> None:
        """A silo that took no step has learnt nothing about its gradient."""
        if silo in self._sent and steps >= 1:
            self.state[silo] = -update / np.float32(steps * rate) - self._sent[silo]
