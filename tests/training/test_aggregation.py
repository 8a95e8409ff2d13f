import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmfl_flower.errors import FmflError
from fmfl_flower.training.aggregation import refactored_mean, weighted_mean
from fmfl_flower.training.layout import Layout

LAYOUT = Layout({"q.lora_A.weight": (2, 9), "q.lora_B.weight": (7, 2), "head.weight": (3, 7)})
SHARES = np.array([0.6, 0.3, 0.1])


def product(adapter):
    tensors = LAYOUT.unpack(adapter)
    return tensors["q.lora_B.weight"] @ tensors["q.lora_A.weight"]


def updates(seed, spread):
    rng = np.random.default_rng(seed)
    sent = rng.normal(size=LAYOUT.size)
    return sent, [np.float32(sent + rng.normal(0, spread, LAYOUT.size)) for _ in SHARES]


@pytest.mark.parametrize("aggregation", ["mean", "frozen-a"])
def test_weights_follow_size_for_every_tensor(bench, aggregation):
    trainer = bench(aggregation=aggregation).trainer
    ones = np.ones(trainer.layout.size, np.float32)
    np.testing.assert_allclose(trainer.aggregate([ones, 2 * ones], [9000, 1000]), 1.1)
    with pytest.raises(FmflError, match="weights"):
        trainer.aggregate([ones], [0])


@given(st.integers(0, 10_000))
def test_refactoring_is_as_close_as_rank_allows_and_keeps_the_factors_aligned(seed):
    _, adapters = updates(seed, spread=0.1)
    exact = sum(share * product(adapter) for share, adapter in zip(SHARES, adapters, strict=True))
    mean, fitted = weighted_mean(adapters, SHARES), refactored_mean(adapters, SHARES, LAYOUT)

    least_possible = np.linalg.norm(np.linalg.svd(exact, compute_uv=False)[2:])
    assert np.linalg.norm(product(fitted) - exact) == pytest.approx(least_possible, rel=0.01)
    assert np.linalg.norm(product(mean) - exact) > least_possible
    assert np.linalg.norm(fitted - mean) < 0.2 * np.linalg.norm(adapters[1] - mean)
    np.testing.assert_array_equal(fitted[-21:], mean[-21:])


def test_refactoring_leaves_an_untrained_adapter_alone():
    _, (adapter, *_) = updates(0, spread=0)
    LAYOUT.unpack(adapter)["q.lora_B.weight"][:] = 0
    np.testing.assert_allclose(refactored_mean([adapter] * 3, SHARES, LAYOUT), adapter)
