"""The measure behind the `labels` signal, on a model in which two layers move together."""

import tracemalloc

import numpy as np
import pytest

from fmfl_flower.federation.models import Layout
from fmfl_flower.federation.validation import Validation, ValidationReferee
from fmfl_flower.mechanism.verified.alignment import alignment

CLASSES = 8
LABELS = np.arange(400) % CLASSES
NOISE = np.random.default_rng(0).normal(size=(len(LABELS), CLASSES))
START = {"gain": np.zeros(1), "head": np.zeros((CLASSES, CLASSES))}
HONEST = np.concatenate([[1.0], np.eye(CLASSES).ravel()])


def measure(update, *, response=lambda gain: gain, size=100):
    def predict(model):
        # The lower layer's change adds much that says nothing of the label.
        features = np.eye(CLASSES)[LABELS] + 10 * response(model["gain"]) * NOISE
        return features @ model["head"]

    referee = ValidationReferee(Validation(predict, LABELS), START, Layout(START), dict)
    return alignment(referee, update, size=size)


def test_an_update_and_its_opposite_are_told_apart_under_what_they_share():
    assert measure(HONEST).score == pytest.approx(1)
    assert measure(-HONEST).score == pytest.approx(-1)


def test_shifted_labels_stay_unaligned_in_both_readings():
    shifted = np.concatenate([[1.0], np.roll(np.eye(CLASSES), 1, axis=1).ravel()])

    assert abs(measure(shifted).score) < 0.45


def test_an_opposite_that_is_no_model_is_not_held_against_an_update():
    def as_a_variance(gain):
        return np.where(gain < 0, np.nan, gain)

    assert 0 < measure(HONEST, response=as_a_variance).score < 0.8


@pytest.mark.parametrize("size", [0.001, 1, 5])
def test_no_claim_of_a_small_size_excuses_wrong_labels(size):
    shifted = np.concatenate([[0.0], np.roll(np.eye(CLASSES), 1, axis=1).ravel()])
    found = measure(shifted, size=size)

    assert found.score + 1.96 * found.error < 0.45


def test_memory_follows_the_logits_and_not_the_square_of_the_classes():
    labels, start = np.arange(40) % 20, {"head": np.zeros((20, 20_000))}
    validation = Validation(lambda model: model["head"][labels], labels)
    referee = ValidationReferee(validation, start, Layout(start), dict)
    tracemalloc.start()
    found = alignment(referee, np.eye(20, 20_000).ravel(), size=100)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert found.score == pytest.approx(1) and peak < 10 * 8 * 40 * 20_000
