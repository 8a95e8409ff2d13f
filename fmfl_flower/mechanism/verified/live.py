"""Stage 1, pre-screening: each live update beside the cohort's. It can only raise suspicion."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from fmfl_flower.mechanism.evidence import Evidence, Update, Vector
from fmfl_flower.mechanism.verified.alignment import alignment
from fmfl_flower.mechanism.verified.cohort import typical
from fmfl_flower.mechanism.verified.dossier import Dossier, LiveWork, VerifiedState
from fmfl_flower.mechanism.verified.sketches import COSINE_ERROR, basis, cosine, fingerprint

MEMORY = 0.4  # the weight of the newest round in the running means behind a suspicion
FIRST_JITTERS = 3
PEERS_MEASURED = 3
PRINTS_KEPT = 12  # of a silo's earliest updates, and as many of its latest
ABOVE_ROUNDING = 200  # a change this many times the rounding error cannot be lost in it
NEAR_COPY = 0.9  # a cosine


@dataclass(frozen=True, kw_only=True)
class Reading:
    """One silo's live work. Each share is of the cohort's typical figure, so 1 is ordinary."""

    length: float = 1.0  # share, in this round
    benefit: float = 0.0  # robust standard deviations, in this round
    originality: float = 1.0  # share; the part of the update outside recent steps of the model
    empty: bool = False
    copied: bool = False

    # Running means
    norm: float = 1.0  # share
    effort: float = 1.0  # that share, over the share of its first answer
    jitter: float = 1.0  # share, over the share in its first rounds
    steadiness: float = 1.0  # share
    usual_benefit: float = 0.0

    # How well its update teaches the labels, and a few sound silos'. It is measured on demand.
    alignments: Callable[[], tuple[float, float] | None] = lambda: None

    def figures(self) -> dict[str, float]:
        """Return what goes on record."""
        return {"length": self.length, "originality": self.originality, "benefit": self.benefit}


def copy_tolerance(update: Update, rounding: float) -> float:
    """Return the distance within which another update is a copy of this one.

    Honest updates that are all signs, as after one step of Adam, repeat exactly. None is a copy.
    """
    magnitudes = np.abs(update.vector)
    if update.norm**2 >= 0.99 * float(magnitudes.max()) * float(magnitudes.sum()):
        return -1.0
    return _rounding_error(update, rounding)


def repeats(work: LiveWork, update: Update, sketch: Vector, *, rounding: float) -> bool:
    """Whether an update is an exact copy of one of the silo's earlier live updates."""
    mark = fingerprint(sketch)
    distances = np.linalg.norm(work.prints.reshape(-1, mark.size) - mark, axis=1)
    nearest = float(distances.min(initial=math.inf))
    return nearest <= _rounding_error(update, rounding) and nearest <= copy_tolerance(
        update, rounding
    )


def read(
    evidence: Evidence,
    sketches: Mapping[str, Vector],
    benefits: Mapping[str, float],
    state: VerifiedState,
    *,
    far_below: float,
) -> dict[str, Reading]:
    """Measure each live update, and add it to its silo's dossier."""
    dossiers = {name: state.dossier(name) for name in evidence.live}
    norms = {name: u.norm for name, u in evidence.live.items() if u.norm > evidence.rounding}
    moving = {name: sketches[name] for name in norms}
    usual_norm = typical(norms.values())
    # A schedule that has run down to nothing leaves every update empty.
    stirring = 2 * len(norms) >= len(dossiers) and usual_norm > ABOVE_ROUNDING * evidence.rounding

    originality = _originality(moving, dossiers, state.recent_steps)
    copies = _copies(evidence, moving, state)
    _follow(norms, moving, dossiers)
    works = {name: dossiers[name].live for name in moving}
    cosines = {name: w.steadiness.mean for name, w in works.items() if w.steadiness.count}
    steadiness = _shares(cosines, least=3 * COSINE_ERROR)
    departures = {name: w.departure.mean for name, w in works.items() if w.departure.count}
    for name, share in _shares(departures, least=0.5).items():
        # Honest updates all leave the first behind in the same direction. Its noisy copies do not.
        first = dossiers[name].baseline
        if first and share < far_below and cosine(moving[name], first.sketch) > NEAR_COPY:
            copies.add(name)

    @cache
    def score(name: str) -> float | None:
        size, model = evidence.silos[name].size or 1.0, evidence.current
        found = alignment(model, evidence.live[name].vector, size=size) if model else None
        return found.score if found else None

    def beside_peers(name: str) -> tuple[float, float] | None:
        firsts = {n: a.score for n in moving if (b := dossiers[n].baseline) and (a := b.alignment)}
        usual = typical(firsts.values())
        sound = [n for n in firsts if n != name and firsts[n] >= usual]
        scores = [s for n in sound[:PEERS_MEASURED] if (s := score(n)) is not None]
        return None if not scores or (own := score(name)) is None else (own, typical(scores))

    readings = {}
    for name, update in evidence.live.items():
        work = dossiers[name].live
        if name in benefits:
            work.benefit.add(benefits[name], MEMORY)
        readings[name] = Reading(
            length=update.norm / usual_norm if usual_norm else 0.0,
            benefit=benefits.get(name, 0.0),
            originality=originality.get(name, 1.0),
            empty=stirring and name not in moving,
            copied=name in copies,
            norm=math.exp(work.norm.mean),
            effort=math.exp(work.effort.mean),
            jitter=math.exp(work.jitter.mean - work.first_jitter),
            steadiness=steadiness.get(name, 1.0),
            usual_benefit=work.benefit.mean,
            alignments=partial(beside_peers, name),
        )
    return readings


def _rounding_error(update: Update, rounding: float) -> float:
    return 2 * rounding + 1e-6 * update.norm


def _follow(
    norms: Mapping[str, float], sketches: Mapping[str, Vector], dossiers: Mapping[str, Dossier]
) -> None:
    """Add the round to each silo's running means."""
    firsts = {n: first for n in norms if (first := dossiers[n].baseline) and first.norm}
    earlier = {n: last for n in norms if (last := dossiers[n].live.previous) is not None}
    for name, share in _shares(norms, least=0).items():
        work, figure = dossiers[name].live, math.log(share)
        work.norm.add(figure, MEMORY)
        # The step from its first update to its second is mostly the model's own progress.
        if work.norm.count > 2 and work.first_wobble.count <= FIRST_JITTERS:
            work.first_wobble.add((figure - work.share) ** 2)
        work.share = figure
    for name, share in _shares({n: norms[n] / firsts[n].norm for n in firsts}, least=0).items():
        dossiers[name].live.effort.add(math.log(share), MEMORY)
    jitters = {name: float(np.linalg.norm(sketches[name] - earlier[name])) for name in earlier}
    for name, share in _shares(jitters, least=0).items():
        work = dossiers[name].live
        if share:
            work.jitter.add(math.log(share), MEMORY)
        if work.jitter.count <= FIRST_JITTERS:
            work.first_jitter = work.jitter.mean
            work.first_distance.add(jitters[name])
    for name, sketch in sketches.items():
        work = dossiers[name].live
        if name in earlier:
            work.steadiness.add(abs(cosine(sketch, earlier[name])), MEMORY)
            if name in firsts and work.steadiness.count > 1:
                first = firsts[name].sketch
                work.departure.add(cosine(sketch - first, earlier[name] - first))
        work.previous = sketch


def _copies(evidence: Evidence, sketches: Mapping[str, Vector], state: VerifiedState) -> set[str]:
    """Note the updates, and return the silos that repeat one although the model has moved."""
    if evidence.round == 1:
        return set()  # these answer the starting checkpoint, and an honest audit may repeat them
    moved = float(np.linalg.norm(state.recent_steps[-1])) if state.recent_steps else 0.0
    copies = set()
    for name, sketch in sketches.items():
        work, update = state.dossier(name).live, evidence.live[name]
        felt = moved > ABOVE_ROUNDING * _rounding_error(update, evidence.rounding)
        if felt and repeats(work, update, sketch, rounding=evidence.rounding):
            copies.add(name)
        mark = fingerprint(sketch)
        prints = work.prints.reshape(-1, mark.size)
        kept = np.delete(prints, PRINTS_KEPT, 0) if len(prints) == 2 * PRINTS_KEPT else prints
        work.prints = np.append(kept, mark)
    state.honest_copies |= 2 * len(copies) > max(len(sketches), len(evidence.silos) / 2)
    return set() if state.honest_copies else copies


def _originality(
    sketches: Mapping[str, Vector], dossiers: Mapping[str, Dossier], steps: list[Vector]
) -> dict[str, float]:
    """Return how much of each update's energy lies outside the span of the steps, as a share."""
    if not steps or not sketches:
        return {}
    rows = np.array(list(sketches.values()), dtype=np.float64)
    inside = np.sum((rows @ basis(steps).T) ** 2, axis=1) / np.maximum(np.sum(rows**2, 1), 1e-300)
    # The floor keeps rounding from ranking silos in a model so small that the steps span it.
    outside = dict(zip(sketches, np.maximum(1 - inside, 1e-6).tolist(), strict=True))
    shares = _shares(outside, least=0)
    for name, sketch in sketches.items():
        # A silo that leads the model lies along its steps too, but nearer still to its own last.
        last = dossiers[name].live.previous
        if last is not None and outside[name] > 1 - cosine(sketch, last) ** 2 + 1e-6:
            shares[name] = 1.0
    return shares


def _shares(figures: Mapping[str, float], *, least: float) -> dict[str, float]:
    """Return figures as shares of the typical one, or nothing if that is too small to go by."""
    usual = typical(figures.values())
    return {name: value / usual for name, value in figures.items()} if usual > least else {}
