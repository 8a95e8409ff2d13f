"""Frozen layers give the same numbers by every route that a CPU may take."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fmfl_flower.training import packed
from fmfl_flower.training.jobs import Job

pytestmark = pytest.mark.skipif(not packed.is_supported(), reason="needs oneDNN on x86")


@given(
    leading=st.lists(st.integers(0, 5), max_size=3),
    inputs=st.integers(1, 70),
    outputs=st.integers(1, 70),
    bias=st.booleans(),
    packs=st.booleans(),
)
def test_a_product_and_its_gradient_are_torchs_own(leading, inputs, outputs, bias, packs):
    torch.manual_seed(0)
    layer = torch.nn.Linear(inputs, outputs, bias).requires_grad_(False)
    x = torch.randn(inputs, *leading).movedim(0, -1).requires_grad_()

    def outcome(forward):
        y = forward(x).sin_()  # some architectures work on a layer's output in place
        return y, *torch.autograd.grad(y.sum(), x)

    product = packed.FrozenProduct(layer.weight, layer.bias, packs=packs)
    torch.testing.assert_close(outcome(product), outcome(layer))


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
@pytest.mark.parametrize("route", ["too large to pack", "no oneDNN"])
def test_the_other_routes_train_to_the_same_update(bench, monkeypatch, architecture, route):
    def update():
        made = bench("instruction-tuning", architecture, optimiser="sgd")
        jobs = [Job(made.adapter, made.shard, seed) for seed in range(2)]
        return np.stack([result.adapter - made.adapter for result in made.trainer.train(jobs)])

    usual = update()
    if route == "no oneDNN":  # the route of a GPU, too
        monkeypatch.setattr(packed, "is_supported", lambda: False)
    else:
        monkeypatch.setattr(packed, "MOST_BYTES_PACKED", 0)

    assert np.linalg.norm(update() - usual) < 1e-4 * np.linalg.norm(usual)
