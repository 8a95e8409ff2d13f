"""What a member's data is worth, judged by what its updates teach on the validation rows.

A lesson is the change that an update makes to the validation logits. Lessons add up over rounds,
which cancels the noise of single batches and leaves what the data holds. A member teaches a class
as well as the change in that class's logit correlates with membership of the class. Scaling an
update, repeating rows or claiming more of them changes no correlation.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.mechanism.evidence import Vector

FOLDS = 8  # of the validation rows; leaving each out in turn gives the standard errors
MOST_NUMBERS, MOST_ROWS = 2**14, 1024  # in a lesson; further rows are folded into these
# Like members' scores differ by about this share, by the luck of their rows. Differences of that
# size count at this weight, and larger ones in full.
LUCK, WEIGHT_OF_LUCK = 0.25, 0.3
MOST_GROWTH = 1.15  # of a member's worth, from its first contact on
SIZE_TOLERANCE = 1.2  # a stated size is borne out up to this multiple of the measured one
SIZE_BONUS = 1.0  # average scores, for each average member's data beyond the tolerance
LEAST_NOISE = 0.01  # pooled lessons are taken to be this much better than the best alone
TINY = 1e-12


@dataclass(frozen=True, kw_only=True)
class Worth:
    """One figure a member in each array. `value` averages 1 over the members that count."""

    value: Vector  # on all the folds, then on all but each one
    measured_data: Vector
    classes_taught: Vector
    classes_led: NDArray[np.integer]

    def facts(self) -> dict[str, Vector]:
        """Return the figures on all the folds, with the jackknife's standard error of the value."""
        error = np.sqrt((FOLDS - 1) * self.value[1:].var(axis=0))
        return vars(self) | {"value": self.value[0], "error": error}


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
        first contact it could not, so later rounds raise its worth only so far.
        """
        first, whole = (self._worth(lessons, sizes, counted) for lessons in (firsts, wholes))
        values = _relative(np.minimum(whole.value, MOST_GROWTH * first.value), counted)
        return replace(whole, value=values)

    def _worth(self, lessons: Vector, sizes: Vector, counted: NDArray[np.bool_]) -> Worth:
        """Score one lesson a member.

        Each class's part of the validation data is shared out by squared correlation, so a class
        that few members hold is worth more to each. That score levels off as data grows. A member
        with more than the average data gets a bonus in step with it, so splitting gains nothing.
        """
        stacked = lessons.reshape(len(lessons), FOLDS, -1, len(self._classes))
        # The first axis from here on: all the folds, then all but each one.
        correlations = self._correlations(stacked)
        strengths = correlations**2
        chance = 1 / len(self._order)
        parts = strengths / (strengths[:, counted].sum(axis=1, keepdims=True) + chance)
        scores = _discount_luck(parts @ self._frequencies + TINY, counted)

        measured = np.zeros_like(scores)
        measured[:, counted] = self._measured_data(stacked[counted], correlations[:, counted])
        borne_out = _scale_to_one(
            lambda factor: np.minimum(factor * sizes, SIZE_TOLERANCE * measured)
        )
        # Nor does a member gain on others that state as much as it does, if they measure low.
        others = np.minimum(sizes[counted], np.median(sizes[counted]))
        borne_out = np.minimum(borne_out, sizes / (sizes + others.sum() - others.max()))
        beyond_average = np.maximum(0, counted.sum() * borne_out - SIZE_TOLERANCE)
        values = _relative(scores + SIZE_BONUS * beyond_average, counted)
        best = correlations[0, counted].max(axis=0)
        return Worth(
            value=values,
            measured_data=measured[0],
            classes_taught=(correlations[0] > best / 2).mean(axis=1),
            classes_led=(parts[0] > 1 / 2).sum(axis=1),
        )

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
        return _scale_to_one(lambda a: a / (a + noise))


def _squares(lessons: Vector) -> Vector:
    return np.einsum("mfrc,mfrc->mfc", lessons[:, :, 1:], lessons[:, :, 1:])


def _leaving_out(by_fold: Vector) -> Vector:
    """Return the sum over all folds, followed by the sums that each leave one fold out."""
    total = by_fold.sum(axis=0, keepdims=True, dtype=np.float64)
    return np.concatenate([total, total - by_fold])


def _relative(scores: Vector, counted: NDArray[np.bool_]) -> Vector:
    return scores / scores[:, counted].mean(axis=1, keepdims=True)


def _discount_luck(scores: Vector, counted: NDArray[np.bool_]) -> Vector:
    """Draw scores toward their median without changing their order."""
    gaps = np.log(scores / np.median(scores[:, counted], axis=1, keepdims=True))
    return _relative(np.exp(gaps - (1 - WEIGHT_OF_LUCK) * LUCK * np.tanh(gaps / LUCK)), counted)


def _scale_to_one(parts: Callable[[Vector], Vector]) -> Vector:
    """Return `parts(x)`, which grow with x, at the x for each row at which the row sums to 1."""
    exponent, step = np.zeros((FOLDS + 1, 1)), 32.0
    while step > 1e-4:
        too_much = parts(2**exponent).sum(axis=1, keepdims=True) > 1
        exponent += np.where(too_much, -step, step)
        step /= 2
    return parts(2**exponent)
