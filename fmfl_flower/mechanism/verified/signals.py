"""The built-in signals. Each is a suspicion about live work, and a finding that confirms it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fmfl_flower.mechanism.evidence import PERTURBATION
from fmfl_flower.mechanism.verified.audit import Exam
from fmfl_flower.mechanism.verified.cohort import Peers, typical
from fmfl_flower.mechanism.verified.dossier import HOARDING, RESCALING, Dossier
from fmfl_flower.mechanism.verified.live import ABOVE_ROUNDING, Reading, copy_tolerance, repeats
from fmfl_flower.mechanism.verified.terms import VerifiedTerms

# Fewer steps, scaled up, give little more than the old norm. It is the live work that is plain.
LEAST_GROWTH = 1.1
ASSUMED_COSINE = 0.6  # between two honest answers, until the controls have given theirs
ECHO = 0.05  # of the typical originality
HARMFUL = -2.0  # robust standard deviations of benefit
CHANCE = 3.5  # standard errors of the cosine between unrelated updates
TINY = 1e-30


@dataclass(frozen=True)
class Finding:
    """How far an answer lies from the honest ones, in tolerances: from 1 on it is a strike.

    A `controlled` finding is a change, which counts only if the controls have not changed too.
    One that is not `certain` keeps an update out of the model, but is no evidence. What could
    well be honest is left to the bill, for which only the `credited` share of the work counts.
    """

    excess: float
    text: str
    controlled: bool = False
    certain: bool = True
    credited: float = 1.0


@dataclass(frozen=True)
class AuditedSignal:
    """`suspect` says what is plainly worse in a silo's live work, or nothing.

    A `trait` sets a silo against its peers, so its first answer may already clear it. While an
    audit leaves a case open, `still_suspect` is enough to go on with it.
    """

    name: str
    suspect: Callable[[Reading, VerifiedTerms], str]
    confirm: Callable[[Exam], Finding | None]
    trait: bool = False
    still_suspect: Callable[[Reading, VerifiedTerms], str] | None = None


def _sends_nothing(live: Reading, terms: VerifiedTerms) -> str:
    return "its live replies hold no usable update" if live.empty else ""


def _empty(exam: Exam) -> Finding | None:
    empty = exam.update.norm <= exam.evidence.rounding
    return Finding(math.inf, "it returned the model unchanged") if empty else None


def _is_stale(live: Reading, terms: VerifiedTerms) -> str:
    if live.copied:
        return "its live updates repeat an earlier one"
    if live.originality < ECHO:
        return f"its live updates echo the model's own steps (originality {live.originality:.2f})"
    return ""


def _repeats(exam: Exam) -> Finding | None:
    rounding = exam.evidence.rounding
    if repeats(exam.dossier.live, exam.update, exam.sketch, rounding=rounding):
        # Under a hinge or absolute loss, a few rows can give the same update for any model.
        text = "it sent an exact copy of its update to another model"
        return Finding(math.inf, text, certain=not exam.has_few_rows)
    return None


def _has_shrunk(live: Reading, terms: VerifiedTerms) -> str:
    if live.effort >= terms.own_margin:
        return ""
    return f"its live updates have shrunk to {live.effort:.0%} of what the others' trend predicts"


def _is_still_behind(live: Reading, terms: VerifiedTerms) -> str:
    """Among few silos the model drifts away from a hoarder's data, and its updates grow again."""
    behind = (
        f"its live updates shrank, and are at {live.effort:.0%} of what the others' trend predicts"
    )
    return behind if live.effort < 1 else ""


def _holds_back(exam: Exam) -> Finding | None:
    if not exam.comparable:
        return None
    if _resends_first(exam):
        return Finding(math.inf, "it sent an exact copy of its first answer", controlled=True)
    if _pulls_its_weight(exam):
        return None
    terms, answer = exam.terms, exam.dossier.answer
    # A silo may be noisier than the controls. Its own answers show that.
    margin = min(terms.own_margin, 1 - exam.z * math.sqrt(answer.wobble.mean if answer else 0.0))
    # Fewer steps seldom turn an update further than they shorten it. New data do, and may give
    # it any norm that a member's data gives.
    if exam.cosine < terms.peer_margin * exam.ratio * exam.controls.cosine(ASSUMED_COSINE):
        shortest = exam.firsts.shortest / exam.baseline.norm
        margin = min(margin, terms.peer_margin, terms.own_margin * shortest)
    shortfall = min(exam.log_size_ratio, 0) - math.log(exam.ratio)
    return _change(exam, shortfall, margin=max(margin, TINY))


def _resends_first(exam: Exam) -> bool:
    """An honest answer feels the perturbation, if the answers of silos as small as it do."""
    tolerance = copy_tolerance(exam.update, exam.evidence.rounding)
    if float(np.linalg.norm(exam.sketch - exam.baseline.sketch)) > tolerance:
        return False
    answers, silos = exam.controls.answers, exam.evidence.silos
    felt = [a.distance for name, a in answers.items() if (silos[name].size or 1) <= 2 * exam.size]
    if answers and not felt:
        return False
    return min([PERTURBATION * exam.baseline.norm, *felt]) > ABOVE_ROUNDING * tolerance


def _pulls_its_weight(exam: Exam) -> bool:
    """Balanced data give a shorter update than skewed data, which goes as far where all agree."""
    now, first = (exam.firsts.common_progress(s) for s in (exam.sketch, exam.baseline.sketch))
    return now >= exam.terms.own_margin * max(1.0, first)


def _is_noisier(live: Reading, terms: VerifiedTerms) -> str:
    if live.jitter * terms.peer_margin <= 1:
        return ""
    return f"its live updates vary {live.jitter:.1f} times as much as the others' trend predicts"


def _rescales(exam: Exam) -> Finding | None:
    if not exam.comparable:
        return None
    # A scaled update still holds the first one. An update from new data does not.
    holds_first = exam.terms.own_margin * exam.controls.cosine(ASSUMED_COSINE)
    if exam.ratio * exam.cosine < holds_first:
        return None
    # A silo whose first answer was short may do better.
    usual = min(
        (fit.usual(exam.size)[0] for fit in exam.firsts.norms(exam.name)), default=-math.inf
    )
    before = math.log(exam.baseline.norm)
    before = usual if before < usual + math.log(exam.terms.own_margin) else before
    growth = math.log(exam.update.norm) - before - max(exam.log_size_ratio, 0)
    # Rescaling makes its later answers noisy, so its own noise is that of its first rounds.
    wobble = math.sqrt(exam.dossier.live.first_wobble.mean)
    longer = _change(exam, growth, margin=min(1 / LEAST_GROWTH, math.exp(-exam.z * wobble)))
    noisier = _scatters(exam) if growth > math.log(LEAST_GROWTH) / 2 else None
    return noisier if noisier and noisier.excess > longer.excess else longer


def _scatters(exam: Exam) -> Finding | None:
    """Two honest answers differ little more than the silo's first live updates did."""

    def scatter(dossier: Dossier) -> float:
        early, answer = dossier.live.first_distance.mean, dossier.answer
        # State or new data move its answers together. Noise sets them apart from one another.
        distance = (
            min(answer.distance, math.inf if answer.gap is None else answer.gap) if answer else 0
        )
        return math.log(distance / early) if distance and early else -math.inf

    allowed = -math.log(exam.terms.peer_margin)
    figures = [scatter(exam.dossiers[name]) for name in exam.controls.answers]
    if peers := Peers.of([figure for figure in figures if math.isfinite(figure)]):
        allowed = max(allowed, peers.centre + peers.tolerance(exam.z))
    own = scatter(exam.dossier)
    text = (
        f"its update lay {math.exp(own):.1f} times as far from its other answers as its first "
        f"updates lay from one another, where {math.exp(min(allowed, 99)):.1f} is allowed"
    )
    return Finding(own / allowed, text, controlled=True)


def _change(exam: Exam, log_change: float, *, margin: float) -> Finding:
    tolerance = max(-math.log(margin), exam.controls.norm_change().tolerance(exam.z))
    text = (
        f"its update had {exam.ratio:.2f} times the norm of its first from the same start, where "
        f"a factor of {math.exp(tolerance):.2f} is allowed"
    )
    return Finding(log_change / tolerance, text, controlled=True)


def _is_short(live: Reading, terms: VerifiedTerms) -> str:
    short = live.norm < terms.own_margin
    return f"its live updates have {live.norm:.0%} of the typical norm" if short else ""


def _does_little(exam: Exam) -> Finding | None:
    if not exam.firsts.all or _pulls_its_weight(exam):
        return None
    norm = max(exam.update.norm, exam.baseline.norm, TINY)
    finding = _against_peers(exam, norm, side=0, margin=exam.terms.peer_margin)
    # Skewed silos pull apart, so a balanced one may be as short as their mean, and teach as much.
    if (usual := exam.firsts.gain) and (first := exam.baseline.alignment):
        return None if first.gain >= exam.terms.peer_margin * usual else finding
    if norm < exam.terms.own_margin * exam.firsts.common_norm:
        return finding
    doubtful = finding is not None and finding.excess >= 1
    return Finding(0.0, "", credited=exam.terms.peer_margin) if doubtful else None


def _is_long(live: Reading, terms: VerifiedTerms) -> str:
    long = live.norm * terms.far_margin > 1
    return f"its live updates have {live.norm:.1f} times the typical norm" if long else ""


def _boosts(exam: Exam) -> Finding | None:
    norm = max(min(exam.update.norm, exam.baseline.norm), TINY)
    return _against_peers(exam, norm, side=1, margin=exam.terms.far_margin)


def _against_peers(exam: Exam, norm: float, *, side: int, margin: float) -> Finding | None:
    """Take the reading most in the silo's favour. `side` is 0 for too short, and 1 for too long."""
    findings, fits = [], exam.firsts.norms(exam.name)
    if fits and fits[0].slope:
        margin *= exam.terms.peer_margin  # epochs come in whole batches: a row more may be a step
    for fit in fits:
        gap = math.log(norm) - fit.usual(exam.size)[side]
        tolerance = max(-math.log(margin), fit.peers.tolerance(exam.z))
        text = (
            f"its update had {math.exp(gap):.2f} times the usual norm for its size, where a "
            f"factor of {math.exp(tolerance):.2f} is allowed"
        )
        findings.append(Finding((gap if side else -gap) / tolerance, text))
    return min(findings, key=lambda finding: finding.excess, default=None)


def _wanders(live: Reading, terms: VerifiedTerms) -> str:
    if live.steadiness >= terms.far_margin:
        return ""
    return f"its live updates agree with one another {live.steadiness:.0%} as well as is typical"


def _is_noise(exam: Exam) -> Finding | None:
    usual = exam.controls.cosine(ASSUMED_COSINE)
    cosines = [answer.cosine for answer in exam.controls.answers.values()]
    if not exam.comparable or min(cosines, default=1) <= 0:
        return None
    kinship = max(exam.firsts.kinship(exam.sketch), TINY)
    # Noise that all add, as for privacy, may drown the update of a small silo.
    common = typical(answer.distance for answer in exam.controls.answers.values())
    own = float(np.linalg.norm(exam.sketch - exam.baseline.sketch))
    if kinship > CHANCE / math.sqrt(exam.sketch.size) or own * exam.terms.own_margin < common:
        return None
    peers = Peers.of([math.log(cosine) for cosine in cosines])
    tolerance = max(-math.log(exam.terms.far_margin), peers.tolerance(exam.z) if peers else 0.0)
    text = (
        f"its update was unlike any first answer, even its own (cosine {kinship:.2f} at most; "
        f"others reach {usual:.2f} with their own)"
    )
    return Finding(math.log(usual / kinship) / tolerance, text, controlled=True)


def _teaches_less(live: Reading, terms: VerifiedTerms) -> str:
    own, usual = live.alignments() or (0.0, 0.0)
    if own >= min(terms.peer_margin * usual, usual):
        return ""
    return f"its live updates fit the labels worse (alignment {own:.2f}; others reach {usual:.2f})"


def _harms(live: Reading, terms: VerifiedTerms) -> str:
    if live.usual_benefit >= HARMFUL:
        return ""
    return (
        f"the benefit of its live updates is {-live.usual_benefit:.1f} standard deviations below "
        "the median"
    )


def _mislabels(exam: Exam) -> Finding | None:
    peers = exam.firsts.alignments
    if peers is None or peers.centre <= 0 or (found := exam.alignment) is None:
        return None
    if math.isnan(found.error):
        # A loss alone shows only that an update raises it, as one from a rare class may.
        margin, certain = peers.centre, _is_learnt(exam)
    else:
        certain = peers.centre > exam.terms.peer_margin and not exam.has_few_rows
        margin = (1 - exam.terms.peer_margin) * peers.centre + exam.terms.delta * found.error
    tolerance = max(margin, peers.tolerance(exam.z))
    first = exam.baseline.alignment
    text = (
        f"its update did not teach the true labels (alignment {found.score:.2f}; others reach "
        f"{peers.centre:.2f}, and {peers.centre - tolerance:.2f} is allowed)"
    )
    changed = first is None or peers.centre - first.score < tolerance
    return Finding((peers.centre - found.score) / tolerance, text, changed, certain)


def _is_learnt(exam: Exam) -> bool:
    """Whether its live updates shrink with the others', as they do once the model fits its data."""
    live, margin = exam.evidence.live.get(exam.name), exam.terms.own_margin
    in_step = exam.dossier.live.effort.mean < -math.log(margin)
    return live is not None and live.norm < margin * exam.baseline.norm and in_step


def _turns_harmful(exam: Exam) -> Finding | None:
    finding = _mislabels(exam)
    return finding if finding and finding.controlled else None


EMPTY = AuditedSignal("empty", _sends_nothing, _empty)
SIGNALS = (
    EMPTY,
    AuditedSignal("repeat", _is_stale, _repeats),
    AuditedSignal(HOARDING, _has_shrunk, _holds_back, still_suspect=_is_still_behind),
    AuditedSignal(RESCALING, _is_noisier, _rescales),
    AuditedSignal("short", _is_short, _does_little, trait=True),
    AuditedSignal("boost", _is_long, _boosts, trait=True),
    AuditedSignal("noise", _wanders, _is_noise),
    AuditedSignal("labels", _teaches_less, _mislabels, trait=True),
    AuditedSignal("harm", _harms, _turns_harmful),
)
