"""A resumed run goes on with the wrapped strategy's own state, and never loses the model."""

import logging
import random
from collections import defaultdict, deque

import numpy as np
import pytest
from flwr.app import ArrayRecord
from flwr.server import strategy as legacy_strategies
from flwr.serverapp import strategy as message_strategies
from flwr.serverapp.strategy import FedAvg
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays_of

from fmfl_flower.strategy.packing import Unpackable, pack, unpack
from tests.strategy.harness import Run, inner, same_model

STATEFUL = {"FedAdam": {}, "FedYogi": {}, "FedAdagrad": {}, "FedAvgM": {"server_momentum": 0.7}}


def in_two_parts(face, make, folder, **first):
    Run(face, 4).wrapped(3, make(), out=folder, **first)
    return Run(face, 4).wrapped(5, make(), out=folder, resume=True)


@pytest.mark.parametrize("name", STATEFUL)
def test_a_server_optimiser_ends_as_in_an_unbroken_run(face, tmp_path, name):
    def make():
        return inner(face, name, **STATEFUL[name])

    assert same_model(in_two_parts(face, make, tmp_path).model, Run(face, 4).plain(5, make()).model)


@pytest.mark.parametrize("name", ["FedAdam", "FedAvgM"])
def test_books_without_the_strategys_state_still_keep_the_model(face, tmp_path, name):
    def make():
        return inner(face, name, **STATEFUL[name])

    run = in_two_parts(face, make, tmp_path, keep_state=False)
    before = next(model for kind, _, model in run.received[0] if kind == "train")
    after = next(model for kind, _, model in run.received[0] if kind == "evaluate")
    assert 0 < np.linalg.norm(after[0] - before[0]) < 0.6 * np.linalg.norm(before[0])


def test_a_privacy_wrapper_keeps_its_clipping_norm_and_its_inner_strategys_state(face, tmp_path):
    def make():
        strategies = message_strategies if face == "message" else legacy_strategies
        wrapper = strategies.DifferentialPrivacyServerSideAdaptiveClipping
        return wrapper(inner(face, "FedAdam"), 0.0, 4, clipped_count_stddev=0.0)

    assert same_model(in_two_parts(face, make, tmp_path).model, Run(face, 4).plain(5, make()).model)


def test_what_changed_is_restored_and_what_the_user_set_anew_holds(tmp_path, caplog):
    class Accountant:
        spent = 0

        def state_dict(self):
            return {"spent": self.spent}

        def load_state_dict(self, state):
            self.spent = state["spent"]

    class Busy(FedAvg):
        def __init__(self, label):
            super().__init__()
            self.label, self.accountant, self.visits = label, Accountant(), defaultdict(int)

        def configure_train(self, server_round, arrays, config, grid):
            config["rate"] = config.get("rate", 1.0) / 2
            self.accountant.spent += 1
            self.visits[server_round % 4] += 1
            self.handle = object()
            return super().configure_train(server_round, arrays, config, grid)

    labels = iter(["old", "new"])
    with caplog.at_level(logging.WARNING, logger="flwr"):
        run = in_two_parts("message", lambda: Busy(next(labels)), tmp_path)
    busy = run.strategy.strategy
    assert (busy.label, busy.accountant.spent, busy.visits) == ("new", 5, {1: 2, 2: 1, 3: 1, 0: 1})
    assert run.configs[0][0]["rate"] == 1 / 16
    assert caplog.messages == ["fmfl: the strategy's handle could not be restored"]


leaves = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
values = st.recursive(
    leaves
    | arrays_of.arrays(st.sampled_from(["f2", "f8", "i4", "?"]), st.sampled_from([(), 0, 3])),
    lambda inside: st.one_of(
        st.lists(inside), st.tuples(inside), st.dictionaries(st.integers() | st.text(), inside)
    ),
    max_leaves=8,
)


@given(values)
def test_a_packed_value_comes_back_as_it_was(value):
    assert repr(unpack(pack(value))) == repr(value)


def test_tensors_records_and_generators_come_back_and_other_objects_are_refused():
    import torch

    given = torch.tensor(1.5, dtype=torch.bfloat16), np.float32(2), deque([1], 3), {4}
    assert repr(unpack(pack(given))) == repr(given)
    assert unpack(pack(ArrayRecord([np.ones(2)])))["0"].numpy().tolist() == [1, 1]
    for generator in (random.Random(1), np.random.default_rng(1)):
        assert unpack(pack(generator)).random() == generator.random()
    for value in (print, np.array(["text"]), list(range(200_000))):
        with pytest.raises(Unpackable):
            pack(value, limited=True)
