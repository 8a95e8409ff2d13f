"""An audit beside a round's work."""

import numpy as np

from fmfl_flower.federation.models import Layout
from fmfl_flower.federation.notices import Cargo
from fmfl_flower.mechanism.protocol import Admission, Mechanism
from tests.strategy.harness import Run, same_model


class AuditsOne(Mechanism):
    def screen(self, round_number, silos, rng):
        return {"silo-0": Admission(audit=round_number == 3)}

    def review(self, evidence, rng):
        vars(self).setdefault("seen", []).append(evidence)
        return {}


def test_it_comes_first_from_the_start_and_leaves_the_model_as_it_would_be(face):
    mechanism = AuditsOne()
    run = Run(face).wrapped(4, mechanism=mechanism)
    sent = [notice.cargo for _, notice, _ in run.received[0] if notice and notice.round == 3]
    assert sent == [Cargo.START, Cargo.CURRENT]
    first, _, third, _ = mechanism.seen
    assert third.audits.keys() == {"silo-0"} and len(third.live) == 6
    assert np.allclose(third.audits["silo-0"].vector, first.live["silo-0"].vector, atol=0.01)
    assert same_model(run.model, Run(face).plain(4).model)


def test_one_half_precision_number_does_not_coarsen_the_whole_model():
    model = {"weights": np.full(100, 5, np.float32), "buffer": np.zeros(1, np.float16)}
    assert Layout(model).rounding(model) < 1e-5
