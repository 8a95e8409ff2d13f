"""Stage 1, pre-screening: cheap signs in live updates, which can only call for an audit."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from fmfl_flower.mechanism.evidence import Evidence, Vector
from fmfl_flower.mechanism.verified.cohort import typical
from fmfl_flower.mechanism.verified.dossier import Dossier, VerifiedState
from fmfl_flower.mechanism.verified.sketches import basis, cosine, related

EFFORT_MARGIN = -math.log(0.8)
FAR_BELOW = 0.25  # of the cohort's typical figure
CLEARLY_ALIKE = 0.2  # below this cosine, updates are too noisy to compare
# Distances from a silo's first update, in distances from its last; a noisy copy has 1/√2.
MOVED_ON, STAYED = 1.3, (0.65, 0.76)
DISGUISED_ROUNDS = 5  # in a row, as an honest update lands there now and then
NEAR_COPY = 0.9  # a cosine
HARMFUL = -3.0  # robust standard deviations of benefit


@dataclass(frozen=True, kw_only=True)
class Reading:
    """One live update beside the cohort's. Each share is of the cohort's typical figure."""

    length: float  # share
    effort_change: float  # log change since its last audit that is beyond δ standard errors
    jitter_change: float  # the same, for the distance between one update and the next
    originality: float  # share; the part of the update outside recent steps of the model
    steadiness: float  # share; the cosine with its own previous update
    benefit: float = 0.0  # robust standard deviations
    empty: bool
    copied: bool

    def figures(self) -> dict[str, float]:
        """Return what goes on record."""
        return {"length": self.length, "originality": self.originality, "benefit": self.benefit}


@dataclass(frozen=True)
class Signal:
    """`false_alarms` bounds the share of honest updates that raise it; tests hold it to that."""

    name: str
    raised: Callable[[Reading], bool]
    meaning: str
    false_alarms: float


SIGNALS = (
    Signal("slowing", lambda r: r.effort_change < -EFFORT_MARGIN, "its updates have shrunk", 0.1),
    Signal("surging", lambda r: r.effort_change > EFFORT_MARGIN, "its updates have grown", 0.1),
    Signal("jitter", lambda r: r.jitter_change > EFFORT_MARGIN, "its updates vary more", 0.1),
    Signal("echo", lambda r: r.originality < FAR_BELOW, "it echoes the model's own steps", 0.02),
    Signal("wandering", lambda r: r.steadiness < FAR_BELOW, "its updates point at random", 0.05),
    Signal("harm", lambda r: r.benefit < HARMFUL, "its updates harm the model", 0.05),
    Signal("stale", lambda r: r.empty or r.copied, "it sends no new update", 0.001),
)


def read(
    evidence: Evidence,
    sketches: Mapping[str, Vector],
    benefits: Mapping[str, float],
    state: VerifiedState,
    *,
    delta: float,
) -> dict[str, Reading]:
    """Measure each live update, and add it to its silo's dossier."""
    dossiers = {name: state.dossier(name) for name in evidence.live}
    moving = {name: u.norm for name, u in evidence.live.items() if u.norm > evidence.rounding}
    usual_norm = typical(moving.values())
    # Against its own start, so that neither its size nor its data counts against a silo.
    efforts = {
        name: math.log(norm / baseline.norm)
        for name, norm in moving.items()
        if (baseline := dossiers[name].baseline)
    }
    usual_effort = typical(efforts.values())
    earlier = {n: previous for n in moving if (previous := dossiers[n].previous) is not None}
    cosines = {name: cosine(sketches[name], previous) for name, previous in earlier.items()}
    outside = _outside(state.recent_steps, {name: sketches[name] for name in moving})
    # A silo that leads the model lies along its steps too, but nearer still to its own last one.
    originality = {
        name: share
        for name, share in _shares(outside, least=0).items()
        if outside[name] <= 1 - cosines.get(name, 0.0) ** 2 + 1e-6
    }
    steadiness = _shares(cosines, least=CLEARLY_ALIKE)
    distances = {n: float(np.linalg.norm(sketches[n] - earlier[n])) for n in earlier}
    jitters = _shares(distances, least=0)
    disguised = _disguised_replays(sketches, distances, dossiers)
    last_step = float(np.linalg.norm(state.recent_steps[-1])) if state.recent_steps else 0.0

    readings = {}
    for name, update in evidence.live.items():
        dossier = dossiers[name]
        if name in efforts:
            dossier.effort.add(efforts[name] - usual_effort)
        if dossier.baseline and dossier.effort.count <= 3 and name not in evidence.audits:
            dossier.baseline.confirmed |= related(sketches[name], dossier.baseline.sketch)
        if jitters.get(name):
            dossier.jitter.add(math.log(jitters[name]))
        dossier.previous = sketches[name]
        dossier.disguised_rounds = dossier.disguised_rounds + 1 if name in disguised else 0
        # In round 1 the audit has already noted this update.
        repeated = name not in evidence.audits and dossier.repeats(
            update, sketches[name], rounding=evidence.rounding, moved=last_step
        )
        readings[name] = Reading(
            length=update.norm / usual_norm if usual_norm else 0.0,
            effort_change=dossier.effort.change(delta),
            jitter_change=dossier.jitter.change(delta),
            originality=originality.get(name, 1.0),
            steadiness=steadiness.get(name, 1.0),
            benefit=benefits.get(name, 0.0),
            # A schedule that has run down to nothing leaves every update empty.
            empty=name not in moving and usual_norm > 1000 * evidence.rounding,
            copied=repeated or dossier.disguised_rounds >= DISGUISED_ROUNDS,
        )
    return readings


def _disguised_replays(
    sketches: Mapping[str, Vector], steps: Mapping[str, float], dossiers: Mapping[str, Dossier]
) -> set[str]:
    """Return the silos that send their first update again, with fresh noise on it.

    Once the model has moved on, an honest update is nearer to the one before than to the first.
    A noisy copy is one dose of noise from the first, and two from the one before.
    """
    firsts = {n: d.baseline.sketch for n, d in dossiers.items() if d.baseline and steps.get(n)}
    travelled = {
        n: float(np.linalg.norm(sketches[n] - first)) / steps[n] for n, first in firsts.items()
    }
    if typical(travelled.values()) < MOVED_ON:
        return set()
    return {
        name
        for name, first in firsts.items()
        if STAYED[0] < travelled[name] < STAYED[1] and cosine(sketches[name], first) > NEAR_COPY
    }


def _outside(steps: list[Vector], sketches: Mapping[str, Vector]) -> dict[str, float]:
    """Return the share of each update's energy that lies outside the span of the steps."""
    if not steps or not sketches:
        return {}
    rows = np.array(list(sketches.values()), dtype=np.float64)
    inside = np.sum((rows @ basis(steps).T) ** 2, axis=1) / np.maximum(np.sum(rows**2, 1), 1e-300)
    # The floor keeps rounding from ranking silos in a model so small that the steps span it.
    return dict(zip(sketches, np.maximum(1 - inside, 1e-6).tolist(), strict=True))


def _shares(figures: Mapping[str, float], *, least: float) -> dict[str, float]:
    """Return figures as shares of the typical one, or nothing if that is too small to go by."""
    usual = typical(figures.values())
    return {name: value / usual for name, value in figures.items()} if usual > least else {}
