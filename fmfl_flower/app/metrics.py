"""A classifier's scores on labelled rows."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.ledger.outcome import ConfusionCell

Logits = NDArray[np.float32]
Labels = NDArray[np.int64]

# Where the largest class has this many times the rows of the smallest, accuracy flatters.
UNBALANCED = 3
SCALINGS = 10


def loss_and_accuracy(logits: Logits, labels: Labels) -> dict[str, float]:
    loss = -_log_softmax(logits)[np.arange(len(labels)), labels].mean()
    return {"loss": float(loss), "accuracy": float(np.mean(logits.argmax(axis=1) == labels))}


def brier_score(logits: Logits, labels: Labels) -> float:
    """Unlike cross-entropy it is bounded, so a few wrong labels cannot decide it."""
    errors = np.exp(_log_softmax(logits))
    errors[np.arange(len(labels)), labels] -= 1
    return float(np.mean(np.sum(errors**2, axis=1)))


def loss_at_own_priors(logits: Logits, labels: Labels) -> float:
    """Return the cross-entropy after each class's logit is shifted to suit these rows.

    A model that learns how rare a class is in training then does not look worse on rows in which
    that class is common. The shifts are found by iterative scaling.
    """
    present, ranks, counts = np.unique(labels, return_inverse=True, return_counts=True)
    logs = _log_softmax(logits[:, present])
    for _ in range(SCALINGS):
        logs = _log_softmax(logs + np.log(counts) - np.logaddexp.reduce(logs, axis=0))
    return -float(logs[np.arange(len(labels)), ranks].mean())


def _log_softmax(logits: NDArray[np.floating]) -> NDArray[np.float64]:
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True, dtype=np.float64)


def all_scores(logits: Logits, labels: Labels) -> dict[str, float]:
    """F1 is averaged over the classes that the rows hold."""
    from sklearn.metrics import f1_score, roc_auc_score

    present, predicted = np.unique(labels), logits.argmax(axis=1)
    scores = loss_and_accuracy(logits, labels)
    scores["f1_macro"] = f1_score(labels, predicted, labels=present, average="macro")
    if logits.shape[1] == len(present) == 2 and np.isfinite(logits).all():
        scores["auc"] = roc_auc_score(labels, logits[:, 1] - logits[:, 0])
    return scores


def recall_by_class(logits: Logits, labels: Labels, classes: Sequence[str]) -> dict[str, float]:
    from sklearn.metrics import recall_score

    present = np.unique(labels)
    recall = recall_score(labels, logits.argmax(axis=1), labels=present, average=None)
    return {classes[label]: value for label, value in zip(present, recall.tolist(), strict=True)}


def confusion(logits: Logits, labels: Labels, classes: Sequence[str]) -> tuple[ConfusionCell, ...]:
    cells, counts = np.unique([labels, logits.argmax(axis=1)], axis=1, return_counts=True)
    return tuple(
        ConfusionCell(label=classes[label], predicted=classes[predicted], rows=rows)
        for label, predicted, rows in zip(*cells.tolist(), counts.tolist(), strict=True)
    )


def is_unbalanced(labels: Labels) -> bool:
    counts = np.unique(labels, return_counts=True)[1]
    return bool(counts.max() >= UNBALANCED * counts.min())
