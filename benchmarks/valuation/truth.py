"""Exact Shapley values: a logistic regression is trained afresh on every coalition's rows."""

import hashlib
from math import comb
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

ITERATIONS = 15
PENALTY = 0.3  # on half the squared weights, against the sum of the rows' losses


def shapley_values(consortium, cache: Path):
    """Return each member's mean marginal contribution to test accuracy."""
    parts = (*consortium.members, consortium.test)
    name = hashlib.sha256(b"".join(p.x.tobytes() + p.y.tobytes() for p in parts)).hexdigest()[:16]
    file = cache / f"{name}.npy"
    if not file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        np.save(file, coalition_accuracies(consortium))
    return shapley(np.load(file))


def shapley(worth):
    """Return the Shapley values of a game, given each coalition's worth by its bit mask."""
    count = len(worth).bit_length() - 1
    inside = (np.arange(len(worth))[:, None] >> np.arange(count)) & 1
    others = inside.sum(axis=1, keepdims=True) - inside
    weights = np.array([1 / (count * comb(count - 1, size)) for size in range(count)])[others]
    return ((2 * inside - 1) * weights).T @ worth


def coalition_accuracies(consortium):
    members, test = consortium.members, consortium.test
    accuracies = [1 / consortium.classes]
    for mask in range(1, 2 ** len(members)):
        first, *rest = (rows for index, rows in enumerate(members) if mask >> index & 1)
        weights = fit(sum(rest, first), consortium.classes)
        accuracies.append(np.mean((test.x @ weights).argmax(axis=1) == test.y))
    return np.array(accuracies)


def fit(rows, classes):
    """Minimise the penalised log loss by L-BFGS, on whitened features so that few steps do."""
    curvature = rows.x.T @ rows.x / (4 * classes) + PENALTY * np.eye(rows.x.shape[1])
    whiten = np.linalg.inv(np.linalg.cholesky(curvature)).astype(np.float32)
    x, true = whiten @ rows.x.T, (rows.y, np.arange(len(rows)))

    def loss_and_gradient(flat):
        whitened = flat.reshape(classes, -1).astype(np.float32)
        weights, logits = whitened @ whiten, whitened @ x
        logits -= logits.max(axis=0)
        errors = np.exp(logits)
        totals = errors.sum(axis=0)
        loss = np.sum(np.log(totals) - logits[true], dtype=float) + PENALTY / 2 * np.sum(weights**2)
        errors /= totals
        errors[true] -= 1
        return loss, (errors @ x.T + PENALTY * weights @ whiten.T).ravel().astype(float)

    start, options = np.zeros(classes * len(x)), {"maxiter": ITERATIONS, "maxcor": 5}
    found = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", options=options)
    return (found.x.reshape(classes, -1) @ whiten).T
