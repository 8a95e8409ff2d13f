"""The head's steps, against plain SGD on features that really are whitened."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmfl_flower.training.jobs import Job
from fmfl_flower.training.whitening import NORM, Whitening


def whitened(features, whitening):
    """z, from the symmetric square root of the step's metric."""
    metric = np.eye(features.shape[1]) - whitening.damped.T.astype(float) @ whitening.damped
    values, vectors = np.linalg.eigh(metric)
    root = vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T
    return whitening.gain * (features - whitening.mean) @ root


@given(
    rows=st.integers(1, 80),
    width=st.integers(1, 24),
    scale=st.sampled_from([1e-3, 1, 1e3]),
    centred=st.booleans(),
)
def test_whitened_features_have_the_same_norm_at_any_scale(rows, width, scale, centred):
    rng = np.random.default_rng(rows)
    features = scale * (3 + rng.normal(size=(rows, width)) * rng.uniform(0.1, 3, width))
    whitening = Whitening.from_text(Whitening.fit(features, centred=centred).to_text())
    z = whitened(features, whitening)
    assert np.sqrt(np.mean(np.sum(z**2, axis=1))) == pytest.approx(NORM, rel=0.01)
    assert centred or not whitening.mean.any()


def test_features_that_are_all_zero_give_a_finite_step():
    assert Whitening.fit(np.zeros((5, 4), np.float32), centred=True).gain == 1


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [
        ("image-classification", "vit"),
        ("text-classification", "bert"),
        ("text-classification", "llama"),
    ],
)
def test_a_step_of_the_head_is_sgd_on_whitened_features(bench, kind, architecture):
    made = bench(kind, architecture, steps=1, batch_size=24, head_rate=0.01)
    trainer, shard, adapter = made.trainer, made.shard, made.adapter
    whitening, features = trainer.whitening(adapter, shard), trainer.features(adapter, shard)
    [trained] = trainer.train([Job(adapter, shard, seed=0, whitening=whitening)])

    [output], step = trainer.layers.output, trainer.layout.unpack(trained.adapter - adapter)
    bias = step.get(f"{output}.bias")
    change = features @ step[f"{output}.weight"].T + (0 if bias is None else bias)
    odds = np.exp(trainer.logits(adapter, shard))
    errors = odds / odds.sum(axis=1, keepdims=True) - np.eye(3)[shard.labels]
    z = whitened(features, whitening)
    expected = -0.01 * (z @ z.T + (bias is not None)) @ errors / len(shard)
    np.testing.assert_allclose(change, expected, atol=1e-3 * np.abs(expected).max())
    hidden = [name for name in trainer.layers.head if name != output]
    assert not any(step[f"{name}.weight"].any() for name in hidden)
    assert all(step[f"{name}.lora_B.weight"].any() for name in trainer.layers.targets[:1])
