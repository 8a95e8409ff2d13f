"""The audit's checks. Each returns its accusation, with the figures, or nothing."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fmfl_flower.mechanism.verified.alignment import Alignment

# Chance that changes an update's length also turns it, so the tolerance grows with the turn.
LEAST_CHANGE, MOST_CHANGE, CHANGE_PER_TURN = math.log(1.25), -math.log(0.7), 0.7
LEAST_SCATTER, MOST_SCATTER, MOST_JITTER = 0.03, 2.4, math.log(1.4)
LEAST_GROWTH = math.log(1.06)
MOST_LUCK = 0.3
BOOST = 4
LEAST_LIKENESS = 0.25
LEAST_ALIGNMENT = 0.45


@dataclass(frozen=True, kw_only=True)
class Likeness:
    """An answer beside the silo's own baseline, and what the witnesses show to be usual."""

    log_ratio: float
    cosine: float
    usual_cosine: float
    confirmed: bool
    usual_scatter: float | None  # as it was in its own first audit; None before that
    jitter_growth: float  # the log change in how much its live updates vary

    @property
    def repeatable(self) -> bool:
        """Whether honest answers are alike enough for direction to tell. Not all are."""
        return self.usual_cosine >= 0.5

    @property
    def scatter(self) -> float:
        """The squared distance from the baseline, as a share of the baseline's squared length."""
        ratio = math.exp(self.log_ratio)
        return 1 + ratio**2 - 2 * ratio * self.cosine


@dataclass(frozen=True, kw_only=True)
class Exam:
    """One answer to the starting checkpoint, measured."""

    norm: float
    empty: bool
    copied: bool
    likeness: Likeness | None  # None until the silo has a baseline
    drift: float  # the log change in length that all silos show, as from their own schedules
    usual_norm: float
    shortest: float  # the share of `usual_norm` below which no honest update falls
    long_norm: float
    alignment: Alignment | None
    usual_alignment: float
    usual_gain: float
    delta: float
    excused: bool
    leeway: float  # 1 for a silo in good standing, and less after a failed audit

    def figures(self) -> dict[str, float]:
        """Return what goes on record."""
        figures = {"audit.length": self.norm / self.usual_norm if self.usual_norm else 0.0}
        if self.likeness:
            figures["audit.ratio"] = math.exp(self.likeness.log_ratio)
            figures["audit.jitter"] = self.likeness.jitter_growth
            figures["audit.cosine"] = self.likeness.cosine
        if self.alignment:
            figures["audit.alignment"] = self.alignment.score
        return figures

    @property
    def closeness(self) -> float:
        """How near a passing answer came to failing, from 0 to 1."""
        own = self.likeness
        rescales = own and own.log_ratio > LEAST_GROWTH and own.jitter_growth > MOST_JITTER
        return max(abs(self.deviation), 0.8 if rescales else 0.0)

    @property
    def deviation(self) -> float:
        """The change from its own baseline's length, in tolerances; 1 is the limit."""
        likeness = self.likeness
        if likeness is None:
            return 0.0
        change = likeness.log_ratio
        # The baseline is one noisy draw, so a move back toward the cohort is partly discounted.
        luck = math.log(self.usual_norm / self.norm) + change if self.usual_norm else 0.0
        if change > 0:
            change = max(0.0, change - min(max(luck, 0), MOST_LUCK))
        else:
            change = min(0.0, change + min(max(-luck, 0), MOST_LUCK) / 2)
        # Drift is the least that any witness showed, and silos feel it to different degrees.
        low, high = sorted((0.0, 2 * self.drift))
        change -= min(max(change, low), high)
        if change < -LEAST_CHANGE / 2 and likeness.usual_scatter and likeness.repeatable:
            # Of a short update, only the part along the baseline is progress. The rest is noise.
            change += math.log(min(max(likeness.cosine / likeness.usual_cosine, 0.5), 1))
        turn = math.sqrt(1 - likeness.cosine)
        return change / min(max(CHANGE_PER_TURN * turn, LEAST_CHANGE), MOST_CHANGE) / self.leeway


@dataclass(frozen=True)
class Check:
    """`false_alarms` bounds the share of honest answers that it fails; tests hold it to that.

    A `controlled` check can be upset by a change common to all silos, so trusted ones retake it.
    """

    name: str
    accuse: Callable[[Exam], str]
    false_alarms: float
    controlled: bool = False


def _empty(exam: Exam) -> str:
    return "it returned the model unchanged" if exam.empty else ""


def _copy(exam: Exam) -> str:
    return "it sent an exact copy of an earlier update" if exam.copied else ""


def _direction(exam: Exam) -> str:
    likeness = exam.likeness
    if likeness is None or likeness.cosine >= LEAST_LIKENESS * likeness.usual_cosine:
        return ""
    # A silo's data may change. An update that plainly teaches the labels is not noise.
    teaches = exam.alignment is not None and exam.alignment.score >= 0.75 * exam.usual_alignment
    if teaches or (likeness.confirmed and not likeness.repeatable):
        return ""
    return (
        f"its update is unlike its first from the same start (cosine {likeness.cosine:.2f}; "
        f"others reach {likeness.usual_cosine:.2f})"
    )


def _effort(exam: Exam) -> str:
    if exam.likeness is None or abs(exam.deviation) <= 1:
        return ""
    ratio = math.exp(exam.likeness.log_ratio)
    kind = "it holds back work" if ratio < 1 else "it scales its update up"
    return f"{kind}: from the same start, the update is {ratio:.2f} times as long as its first"


def _scatter(exam: Exam) -> str:
    """Fewer steps, scaled up, give the right length with more noise, live and in audits alike."""
    likeness = exam.likeness
    if likeness is None or likeness.usual_scatter is None or likeness.log_ratio < LEAST_GROWTH:
        return ""
    growth = likeness.scatter / max(likeness.usual_scatter, LEAST_SCATTER)
    if growth < MOST_SCATTER**exam.leeway or likeness.jitter_growth < MOST_JITTER * exam.leeway:
        return ""
    return f"it scales up less work: its answers scatter {growth:.1f} times as much as at first"


def _size(exam: Exam) -> str:
    if exam.likeness or exam.excused or not exam.usual_norm:
        return ""
    if exam.norm > BOOST * exam.long_norm * math.exp(max(exam.drift, 0)):
        return f"it boosts: its update is {exam.norm / exam.long_norm:.1f} times the usual length"
    share = exam.norm / exam.usual_norm
    # A silo with balanced classes moves the model less than skewed ones, and teaches it more.
    teaches = exam.alignment is not None and exam.alignment.gain >= exam.usual_gain > 0
    if share < exam.shortest**exam.leeway * math.exp(min(2 * exam.drift, 0)) and not teaches:
        return f"it does little work: its update is {share:.2f} of the usual length for its size"
    return ""


def _labels(exam: Exam) -> str:
    found = exam.alignment
    if found is None or exam.excused:
        return ""
    if (
        found.score + exam.delta * exam.leeway * found.error
        >= LEAST_ALIGNMENT * exam.usual_alignment
    ):
        return ""
    return (
        f"its update does not teach the true labels (alignment {found.score:.2f}; "
        f"others reach {exam.usual_alignment:.2f})"
    )


CHECKS = (
    Check("empty", _empty, false_alarms=0.001),
    Check("copy", _copy, false_alarms=0.001, controlled=True),
    Check("direction", _direction, false_alarms=0.001, controlled=True),
    Check("effort", _effort, false_alarms=0.005, controlled=True),
    Check("scatter", _scatter, false_alarms=0.002),
    Check("size", _size, false_alarms=0.002, controlled=True),
    Check("labels", _labels, false_alarms=0.002),
)
