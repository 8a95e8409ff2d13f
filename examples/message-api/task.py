"""Softmax regression on scikit-learn's digits. The model is one array, its last row the bias."""

from functools import cache

import numpy as np
from sklearn.datasets import load_digits

VALIDATION_ROWS = 300


@cache
def _digits():
    pixels, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    return np.column_stack([pixels / 16, np.ones(len(labels))])[order], labels[order]


def validation_data():
    return tuple(column[:VALIDATION_ROWS] for column in _digits())


def partition(index, count):
    return tuple(column[VALIDATION_ROWS + index :: count] for column in _digits())


def initial_weights():
    return np.zeros((65, 10))


def fit(weights, features, labels, *, steps=10, rate=0.5):
    for _ in range(steps):
        odds = np.exp(features @ weights)
        errors = odds / odds.sum(axis=1, keepdims=True) - np.eye(10)[labels]
        weights = weights - rate * features.T @ errors / len(labels)
    return weights
