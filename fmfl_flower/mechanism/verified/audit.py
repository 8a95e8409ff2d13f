"""The controlled re-test: measuring a round's answers to the starting checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fmfl_flower.mechanism.evidence import PERTURBATION, Evidence, Vector
from fmfl_flower.mechanism.verified.alignment import Alignment, alignment
from fmfl_flower.mechanism.verified.checks import Exam, Likeness
from fmfl_flower.mechanism.verified.cohort import Lengths, typical
from fmfl_flower.mechanism.verified.dossier import Dossier, Stage, VerifiedState, Witness
from fmfl_flower.mechanism.verified.sketches import cosine, related

WITNESSES = 3  # enough that one is very likely honest
WITNESSES_KEPT = 12
WITNESS_ROUNDS = 3  # how long their testimony stays fresh
ASSUMED_COSINE = 0.6  # between two honest answers, until witnesses show otherwise
# Each step down the ladder narrows the limits, or a borderline silo would come and go.
LEEWAY = {Stage.TRUSTED: 1.0, Stage.RETEST: 0.85, Stage.SUSPENDED: 0.7}
SOUND_WORK = 0.8  # the quality of live updates
SAME_ANSWER = 0.8  # an answer this like a baseline that passed need not be validated again


def examine(
    evidence: Evidence, sketches: Mapping[str, Vector], state: VerifiedState, *, delta: float
) -> dict[str, Exam]:
    """Measure each answer against the silo's own baseline, the cohort and the validation data."""
    likeness = {}
    for name, update in evidence.audits.items():
        dossier = state.dossier(name)
        if dossier.first_norm is None:
            dossier.first_norm = update.norm
        if dossier.baseline and update.norm:
            likeness[name] = witness = Witness(
                silo=name,
                round=evidence.round,
                log_ratio=math.log(update.norm / dossier.baseline.norm),
                cosine=cosine(sketches[name], dossier.baseline.sketch),
            )
            dossier.baseline.confirmed |= related(sketches[name], dossier.baseline.sketch)
            if dossier.stage is Stage.TRUSTED and sum(dossier.suspicion.values()) < 1:
                others = [w for w in state.witnesses if w.silo != name]
                state.witnesses = [*others, witness][-WITNESSES_KEPT:]

    alignments = {
        name: alignment(evidence.start, update.vector, size=evidence.silos[name].size or 1.0)
        for name, update in evidence.audits.items()
        if evidence.start and (name not in likeness or likeness[name].cosine < SAME_ANSWER)
    }
    for name, found in alignments.items():
        if found and state.dossiers[name].baseline is None:
            state.dossiers[name].alignment, state.dossiers[name].gain = found.score, found.gain

    known = {name: d for name, d in state.dossiers.items() if d.first_norm is not None}
    sizes = {name: evidence.silos[name].size or 1.0 for name in known}
    norms = {name: d.first_norm or 0.0 for name, d in known.items()}
    lengths = Lengths(norms, sizes, delta)
    scores = [d.alignment for d in known.values() if d.alignment is not None]
    gains = [d.gain for d in known.values() if d.gain is not None]
    usual_alignment, usual_gain = _typical_of_better_half(scores), _typical_of_better_half(gains)
    usual_lengths = {name: lengths.usual(sizes[name]) for name in evidence.audits}
    typical_norm = typical(norms.values())

    copies = {
        name
        for name, update in evidence.audits.items()
        if state.dossiers[name].repeats(
            update,
            sketches[name],
            rounding=evidence.rounding,
            moved=PERTURBATION * usual_lengths[name][0],
        )
    }
    # A client with a fixed seed may barely feel the perturbation. Then a silo whose live work is
    # sound repeats itself too, and a copy proves nothing in this run.
    state.honest_copies |= any(state.dossiers[name].quality.mean > SOUND_WORK for name in copies)

    exams = {}
    for name, update in evidence.audits.items():
        dossier, witnesses = state.dossiers[name], [w for w in state.witnesses if w.silo != name]
        usual_norm, shortest = usual_lengths[name]
        own = likeness.get(name)
        if own and _outgrew_baseline(dossier, own, max(usual_norm, typical_norm)):
            dossier.baseline = own = None
        exams[name] = Exam(
            norm=update.norm,
            empty=update.norm <= evidence.rounding,
            copied=name in copies and not state.honest_copies,
            likeness=_likeness(own, dossier, witnesses) if own else None,
            drift=_drift(witnesses, others=len(known) - 1),
            usual_norm=usual_norm,
            shortest=shortest,
            long_norm=lengths.long(sizes[name]),
            alignment=_with_error(alignments.get(name), scores),
            usual_alignment=usual_alignment,
            usual_gain=usual_gain,
            delta=delta,
            excused=dossier.excused,
            leeway=LEEWAY[dossier.stage],
        )
    return exams


def fresh_witnesses(state: VerifiedState, round_number: int) -> int:
    return sum(
        round_number - witness.round < WITNESS_ROUNDS
        and state.dossiers[witness.silo].stage is Stage.TRUSTED
        for witness in state.witnesses
    )


def _typical_of_better_half(values: list[float]) -> float:
    """Poisoners and noise all score low, so the lower half says nothing of honest silos."""
    middle = typical(values)
    return typical(value for value in values if value >= middle)


def _likeness(own: Witness, dossier: Dossier, witnesses: list[Witness]) -> Likeness:
    assert dossier.baseline is not None
    cosines = [witness.cosine for witness in witnesses]
    usual = typical(cosines) if len(cosines) > 1 else ASSUMED_COSINE
    return Likeness(
        log_ratio=own.log_ratio,
        cosine=own.cosine,
        usual_cosine=min(usual, dossier.baseline.cosine),
        confirmed=dossier.baseline.confirmed,
        usual_scatter=dossier.baseline.scatter,
        jitter_growth=dossier.jitter.mean - dossier.jitter.origin,
    )


def _drift(witnesses: list[Witness], *, others: int) -> float:
    """Return the least change among the latest witnesses: one that held steady rules drift out."""
    if len(witnesses) < max(2, min(WITNESSES, others)):
        return 0.0
    newest = witnesses[-1].round
    latest = [w for w in witnesses if newest - w.round < WITNESS_ROUNDS]
    return min((w.log_ratio for w in witnesses[-max(len(latest), WITNESSES) :]), key=abs)


def _outgrew_baseline(dossier: Dossier, own: Witness, usual_norm: float) -> bool:
    """A silo whose first answer was short, or noise, is not held to it once it does better."""
    assert dossier.baseline is not None
    was_short = dossier.baseline.norm < 0.6 * usual_norm and own.log_ratio > math.log(1.5)
    was_noise = not dossier.baseline.confirmed and dossier.stage is Stage.SUSPENDED
    return was_short or (was_noise and dossier.passes == 0)


def _with_error(found: Alignment | None, scores: list[float]) -> Alignment | None:
    """A loss alone has no error of its own. Honest silos' slopes scatter, so allow two spreads."""
    if found is None or not math.isnan(found.error):
        return found
    spread = 1.48 * float(np.median(np.abs(np.array(scores) - np.median(scores))))
    # Only an update that raises the loss is held against a silo.
    return replace(found, error=2 * spread) if found.score < 0 and len(scores) > 4 else None
