"""What a member's data is worth, judged by what its updates teach on the validation rows.

A lesson is the change that an update makes to the validation logits. Lessons add up over rounds,
which cancels the noise of single batches and leaves what the data holds. A member teaches a class
as well as the change in that class's logit correlates with membership of the class. Scaling an
update, repeating rows or claiming more of them changes no correlation.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.mechanism.evidence import Vector

FOLDS = 8  # of the validation rows; leaving each out in turn gives the standard errors
MOST_NUMBERS, MOST_ROWS = 2**14, 1024  # in a lesson; further rows are folded into these
# How far later rounds can raise a member's score and its measured data above their first values.
SCORE_GROWTH, DATA_GROWTH = 1.15, 2.0
# Like members' log scores differ by up to this much, by the luck of their rows and batches.
LUCK = 0.5
# What a gap from the median score counts for: within luck, and beyond it below and above.
WEIGHT_OF_LUCK, WEIGHT_BELOW, WEIGHT_ABOVE = 0.2, 1.0, 0.5
# A few steps show how good a member's rows are better than how many it has. So its stated size
# counts a little, up to this multiple of the measured one.
SIZE_EXPONENT, CREDIBLE_SIZE = 1 / 8, 5.0
LARGE = 2.0  # times the average member's data; from here on, worth grows in step with data
LEAST_NOISE = 0.01  # pooled lessons are taken to be this much better than the best alone
TINY = 1e-12


@dataclass(frozen=True, kw_only=True)
class Worth:
    """One figure a member in each array. `value` averages 1 over the members that count."""

    value: Vector
    error: Vector  # the standard error of `value`
    measured_data: Vector
    classes_taught: Vector
    classes_led: NDArray[np.integer]


@dataclass(frozen=True, kw_only=True)
class Marks:
    """How well each member's lesson teaches. The first axis is all folds, then all but each one."""

    correlations: Vector  # by member and class
    parts: Vector  # of each class, shared out by squared correlation
    scores: Vector  # the parts over all classes, as a multiple of the median member's
    data: Vector  # each member's part of all the data, judged by how noisy its lesson is


class Syllabus:
    """The validation labels, dealt into folds that each hold every class as far as possible."""

    def __init__(self, labels: NDArray[np.integer]) -> None:
        self._order = np.argsort(labels, kind="stable")
        self._classes, ranks = np.unique(labels[self._order], return_inverse=True)
        self._cells = np.arange(len(labels)) % FOLDS, ranks
        counts = np.zeros((FOLDS, len(self._classes)))
        np.add.at(counts, self._cells, 1)
        self._frequencies = counts.sum(axis=0) / len(labels)
        others = counts.sum(axis=1, keepdims=True) - counts
        self._variation = counts * (1 - self._frequencies) ** 2 + others * self._frequencies**2

    def lesson(self, change: Vector) -> Vector:
        """Reduce a change in the logits to an array of bounded size, linearly.

        Each fold gets its covariances with the classes, then a count sketch of its rows.
        """
        change = (change - change.mean(axis=1, keepdims=True))[np.ix_(self._order, self._classes)]
        # Raising a class for every input says nothing about which inputs belong to it.
        change -= change.mean(axis=0)
        rows, classes = change.shape
        depth = max(2, min(MOST_NUMBERS // classes, MOST_ROWS, rows + FOLDS - 1) // FOLDS)
        lesson = np.zeros((FOLDS, 1 + depth, classes))
        np.add.at(lesson[:, 0], self._cells, change[np.arange(rows), self._cells[1]])
        signs = np.random.default_rng(0).choice([-1.0, 1.0], (rows, 1))
        for fold in range(FOLDS):
            part = change[fold::FOLDS]
            lesson[fold, 0] -= self._frequencies * part.sum(axis=0)
            padded = np.pad(signs[fold::FOLDS] * part, ((0, -len(part) % depth), (0, 0)))
            lesson[fold, 1:] = padded.reshape(-1, depth, classes).sum(axis=0)
        return lesson.ravel()

    def worth(
        self, firsts: Vector, wholes: Vector, *, sizes: Vector, counted: NDArray[np.bool_]
    ) -> Worth:
        """Value each member beside those `counted`, by its first lesson and by all together.

        A member that holds the model can pass the model's own knowledge off as its lesson. At
        first contact it could not, so later rounds raise its marks only so far.

        A score levels off as data grows, so two halves of a member would score more than the
        whole. A large member therefore earns a bonus in step with its data, as far as both its
        stated size and its lessons show it, and splitting gains nothing.
        """
        first, whole = (self._marks(lessons, counted) for lessons in (firsts, wholes))
        scores = np.minimum(whole.scores, SCORE_GROWTH * first.scores)
        # Other members' sizes count up to the median, so that inflating one harms nobody.
        others = np.minimum(sizes[counted], np.median(sizes[counted]))
        stated = sizes / (sizes + others.sum() - others.max())
        credible = np.where(counted, np.minimum(stated, CREDIBLE_SIZE * whole.data), stated)
        gaps = np.log(_beside_median(scores * credible**SIZE_EXPONENT, counted))
        levelled = _relative(np.exp(tempered(gaps)), counted)
        data = np.minimum(np.minimum(whole.data, DATA_GROWTH * first.data), stated)
        values = _relative(levelled + np.maximum(0, counted.sum() * data - LARGE), counted)

        by_validation = np.sqrt((FOLDS - 1) * values[1:].var(axis=0))  # the jackknife
        # What a member holds shows in both lessons, so their differences by class are luck.
        luck = counted.sum() * (whole.parts[0] - first.parts[0]).std(axis=1)
        luck /= np.sqrt(len(self._classes)) * scores[0]
        by_batches = values[0] * tempered_error(gaps[0], luck)
        best = whole.correlations[0, counted].max(axis=0)
        return Worth(
            value=values[0],
            error=np.hypot(by_validation, by_batches),
            measured_data=whole.data[0],
            classes_taught=(whole.correlations[0] > best / 2).mean(axis=1),
            classes_led=(whole.parts[0] > 1 / 2).sum(axis=1),
        )

    def _marks(self, lessons: Vector, counted: NDArray[np.bool_]) -> Marks:
        """Each class is shared out alone, so one that few members hold is worth more to each."""
        stacked = lessons.reshape(len(lessons), FOLDS, -1, len(self._classes))
        correlations = self._correlations(stacked)
        strengths, chance = correlations**2, 1 / len(self._order)
        parts = strengths / (strengths[:, counted].sum(axis=1, keepdims=True) + chance)
        scores = _beside_median(parts @ self._frequencies + TINY, counted)
        data = np.zeros_like(scores)
        data[:, counted] = self._measured_data(stacked[counted], correlations[:, counted])
        return Marks(correlations=correlations, parts=parts, scores=scores, data=data)

    def _correlations(self, lessons: Vector) -> Vector:
        covariances = _leaving_out(lessons[:, :, 0].swapaxes(0, 1))
        squares = _leaving_out(_squares(lessons).swapaxes(0, 1))
        scale = np.sqrt(squares * _leaving_out(self._variation)[:, None])
        return np.clip(covariances / (scale + TINY), 0, 1)

    def _measured_data(self, lessons: Vector, correlations: Vector) -> Vector:
        """Return each member's part of all the data, from how noisy its lesson is.

        Noise falls as 1/rows, so by Spearman's correction for attenuation a member with the part s
        has 1/r² = 1/R² + a · (1/s − 1), where R is the correlation of all lessons pooled. The
        parts add up to 1, which fixes a.
        """
        weights = correlations[0] ** 2 / (np.sqrt(_squares(lessons).sum(axis=1)) + TINY)
        pooled = np.einsum("mc,mfrc->frc", weights.astype(np.float32), lessons)
        own = correlations @ self._frequencies + 1e-3
        joint = self._correlations(pooled[None]) @ self._frequencies
        joint = np.maximum(joint, (1 + LEAST_NOISE) * own.max(axis=1, keepdims=True))
        noise = (joint / own) ** 2 - 1
        a, step = np.ones((FOLDS + 1, 1)), 32.0
        while step > 1e-4:  # bisection on log a
            too_much = (a / (a + noise)).sum(axis=1, keepdims=True) > 1
            a *= 2 ** np.where(too_much, -step, step)
            step /= 2
        return a / (a + noise)


def _squares(lessons: Vector) -> Vector:
    return np.einsum("mfrc,mfrc->mfc", lessons[:, :, 1:], lessons[:, :, 1:])


def _leaving_out(by_fold: Vector) -> Vector:
    """Return the sum over all folds, followed by the sums that each leave one fold out."""
    total = by_fold.sum(axis=0, keepdims=True, dtype=np.float64)
    return np.concatenate([total, total - by_fold])


def _relative(scores: Vector, counted: NDArray[np.bool_]) -> Vector:
    return scores / scores[:, counted].mean(axis=1, keepdims=True)


def _beside_median(scores: Vector, counted: NDArray[np.bool_]) -> Vector:
    return scores / np.median(scores[:, counted], axis=1, keepdims=True)


def tempered(gaps: Vector) -> Vector:
    """Draw log scores toward their median without changing their order."""
    luck = LUCK * np.tanh(gaps / LUCK)
    return WEIGHT_OF_LUCK * luck + np.where(gaps < 0, WEIGHT_BELOW, WEIGHT_ABOVE) * (gaps - luck)


def tempered_error(gaps: Vector, errors: Vector) -> Vector:
    """Return what the standard errors of log scores come to once the scores are tempered."""
    errors = np.minimum(1, errors)
    return (tempered(gaps + errors) - tempered(gaps - errors)) / 2
