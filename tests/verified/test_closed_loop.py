"""The default mechanism in closed loop, on a linear head with ordinary clients."""

import gc
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from benchmarks.screening import economics
from benchmarks.screening.bed import Bed, Scenario
from benchmarks.screening.projects import HABITS, Project
from benchmarks.screening.suites import MIXED
from fmfl_flower import IncentiveStrategy
from fmfl_flower.ledger.records import Status
from fmfl_flower.mechanism.verified import Verified
from fmfl_flower.simulation.grid import LocalGrid

OPTIMISERS = pytest.mark.parametrize("optimiser", ["sgd", "adam"])


@OPTIMISERS
@pytest.mark.parametrize("validation", [True, False])
def test_the_papers_mix_ends_with_every_cheater_out(optimiser, validation):
    mix = {"hoarder": 3, "periodic": 2}
    counts = Bed(Scenario(mix=mix, optimiser=optimiser, validation=validation)).run().tally()
    assert (counts["honest kept"], counts["ever suspended"], counts["cheaters out"]) == (5, 0, 5)


@OPTIMISERS
def test_half_the_silos_cheating_in_mixed_ways_are_out_with_a_reason(optimiser):
    bed = Bed(Scenario(silos=28, mix=dict.fromkeys(MIXED, 1), optimiser=optimiser, dirichlet=1))
    counts = bed.run().tally()
    assert (counts["ever suspended"], counts["cheaters out"]) == (0, 14)
    assert all("suspended in round" in bed.lines(silo)[-1].reason for silo in range(14))


def test_honest_silos_are_kept_and_seldom_audited():
    variants = [
        {"silos": 3, "dirichlet": 0.1},
        {"silos": 30, "dirichlet": 0.1, "rounds": 15},
        {"dirichlet": 100, "optimiser": "adamw"},
        {"epochs": True, "optimiser": "adamw"},
        {"epochs": True, "decay": 0.9},
        {"sampled": 0.5},
    ]
    total = sum(
        (Bed(Scenario(seed=3, **{"rounds": 25} | v)).run().tally() for v in variants), Counter()
    )
    assert total["ever suspended"] == 0 and total["audits"] < 0.05 * total["turns"]


@pytest.mark.parametrize("habit", HABITS)
def test_an_honest_project_unlike_the_bed_loses_no_silo(habit):
    assert Project(habit, seed=2).run().tally()["ever suspended"] == 0


@pytest.mark.parametrize(
    ("habit", "seed"),
    [
        pytest.param("optimiser state", 25, id="one silo's Adam state drifts"),
        pytest.param("privacy noise", 14, id="the noise drowns a small silo's update"),
        pytest.param("mixed precision", 18, id="momentum makes norms grow faster than size"),
        pytest.param("unreliable links", 24, id="a skewed silo raises the validation loss"),
        pytest.param("personal layers", 26, id="the largest silo alone is balanced"),
        pytest.param("quantised", 32, id="no silo's first answer fits the labels well"),
        pytest.param("an odd one out", 32, id="five rows are unlike their classes"),
    ],
)
def test_an_honest_silo_that_looks_like_a_cheater_stays(habit, seed):
    assert Project(habit, seed).run().tally()["ever suspended"] == 0


def test_a_schedule_that_every_client_keeps_for_itself_is_not_hoarding():
    bed = Bed(Scenario(decay=0.96, own_schedule=True)).run(Verified(prescreening=False))
    assert min(line.figures.get("audit.ratio", 1) for e in bed.rounds for line in e.lines) < 0.5
    assert bed.tally()["ever suspended"] == 0


def test_an_outage_and_a_late_start_go_unpunished_and_a_reformer_returns():
    bed = Bed(Scenario(mix={"reformer": 1, "outage": 1, "late": 1})).run()
    assert Status.SUSPENDED in {line.status for line in bed.lines(0)}
    assert (bed.tally()["honest kept"], bed.tally()["ever suspended"]) == (10, 0)


def test_a_silo_whose_data_changes_is_kept():
    class Moving(Bed):
        def train(self, silo, weights, config):
            if silo == 0 and self.calls[0] == 3:
                self.shards[0] = self.shards[1]
            return super().train(silo, weights, config)

    bed = Moving(Scenario(rounds=25)).run(Verified(prescreening=False))
    assert min(line.figures.get("audit.cosine", 1) for line in bed.lines(0)) < 0.2
    assert bed.tally()["ever suspended"] == 0


def test_a_seeded_client_that_does_not_feel_the_perturbation_is_no_copier():
    """As with LoRA under SGD: only A is perturbed, and while B is zero it hardly matters."""

    class Unfeeling(Bed):
        def train(self, silo, weights, config):
            self.calls[silo] = config["server-round"]
            return np.vstack([super().train(silo, weights[:65], config), weights[65:]])

        def test_accuracy(self):
            return None

    bed = Unfeeling(Scenario(validation=False, rounds=12))
    bed.start = np.vstack([0 * bed.start, bed.start])
    bed.run(Verified(prescreening=False))
    cosines = [line.figures.get("audit.cosine", 0) for e in bed.rounds for line in e.lines]
    assert max(cosines) > 1 - 1e-9
    assert bed.tally()["ever suspended"] == 0


def test_a_replay_disguised_with_noise_earns_next_to_nothing():
    replay, *others = Bed(Scenario(mix={"noisy_replay": 1}, rounds=20)).run().rounds[-1].lines
    assert replay.contribution < min(line.contribution for line in others) / 2


def test_the_sole_holder_of_a_class_is_valued_most():
    bed = Bed(Scenario(sole_holder=True, dirichlet=100, rounds=20)).run(Verified(p_max=20))
    contributions = [line.contribution for line in bed.rounds[-1].lines]
    assert np.argmax(contributions) == 9


def test_echoing_the_model_earns_nothing_even_if_nobody_is_suspended():
    bed = Bed(Scenario(mix={"echo": 1}, rounds=20)).run(Verified(confidence=False, p_max=20))
    echo, *others = (line.contribution for line in bed.rounds[-1].lines)
    assert echo < 0.05 and min(others) > 1


def test_benefit_and_contribution_rank_silos_as_exact_banzhaf_does():
    by_round = economics.banzhaf_agreement(Scenario(seed=3), rounds=20)
    benefit, contribution = np.concatenate(list(by_round.values())).mean(axis=0)
    assert benefit > 0.9 and contribution > 0.8


@pytest.mark.parametrize("cheat", ["audit_only", "alternator"])
def test_the_cheats_that_are_never_suspended_cost_more_than_they_save(cheat):
    honest, cheating = (
        economics.outcome(Bed(Scenario(mix=mix, rounds=20)).run(Verified(p_max=20)), 0)
        for mix in ({}, {cheat: 1})
    )
    silo = economics.Participation(value=0, compute_cost=0.002, link_cost=5)
    assert economics.gain(cheating - honest, silo) < 0


def test_lasting_memory_is_under_three_copies_of_the_model():
    size, app = 1_000_000, ClientApp()

    @app.train()
    def train(message, context):
        rng = np.random.default_rng([context.node_id, message.content["config"]["server-round"]])
        weights = message.content["arrays"]["0"].numpy() + rng.random(size, np.float32)
        metrics = MetricRecord({"num-examples": 10})
        return Message(RecordDict({"a": ArrayRecord([weights]), "m": metrics}), reply_to=message)

    grid, start = LocalGrid(app, [{}] * 8), ArrayRecord([np.zeros(size, np.float32)])
    IncentiveStrategy(FedAvg(fraction_evaluate=0)).start(grid, start, 1)  # loads what it needs
    tracemalloc.start()
    strategy = IncentiveStrategy(FedAvg(fraction_evaluate=0), seed=0)
    strategy.start(grid, start, 7)
    gc.collect()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert strategy.federation.memory.completed == 7
    assert kept + 4 * size < 3 * 4 * size  # the starting checkpoint was made before tracing
