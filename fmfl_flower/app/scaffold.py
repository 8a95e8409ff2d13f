"""SCAFFOLD's control variates (Karimireddy et al., 2020; option II).

    a silo's step    y ← y − η (g − c_i + c)
    after K steps    Δc_i = (x − y) / (K η) − c,   c_i ← c_i + Δc_i
    the server       c ← c + Σ Δc_i / N

Δc_i follows from the update, so the server works it out and the reply stays one array. Round 1
and audits start from the first checkpoint, carry no c, and leave the variates as they are.
"""

import numpy as np
from flwr.app import RecordDict

from fmfl_flower.app.wire import Plan, pack, unpack
from fmfl_flower.mechanism.evidence import Vector

OWN = "scaffold"


def correction(control: Vector, state: RecordDict) -> Vector:
    """Return c − c_i, which a silo adds to each gradient."""
    return control - _own(state)


def change(control: Vector, sent: Vector, returned: Vector, *, steps: float, rate: float) -> Vector:
    """Return Δc_i. A silo that took no step has learnt nothing about its gradient."""
    if not steps >= 1:
        return np.zeros_like(control)
    return (sent - returned) / np.float32(steps * rate) - control


def remember(change: Vector, state: RecordDict) -> None:
    state[OWN] = pack(_own(state) + change)


def round_rate(plan: Plan, rate_scale: float) -> float:
    assert plan.train.rate is not None, "a plan holds resolved settings"
    return plan.train.rate * rate_scale


def _own(state: RecordDict) -> Vector | float:
    return unpack(state.array_records[OWN]) if OWN in state else 0.0
