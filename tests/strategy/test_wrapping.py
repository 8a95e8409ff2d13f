"""What a Flower project keeps, and gains, when it wraps its strategy."""

import json
import subprocess
import sys

import numpy as np
import pytest
from flwr.app import Array, ConfigRecord, RecordDict
from flwr.common import FitIns
from flwr.server import strategy as legacy_strategies
from flwr.serverapp import strategy as message_strategies

from fmfl_flower import IncentiveStrategy, LegacyIncentiveStrategy, Validation
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.records import Reply, Status
from fmfl_flower.mechanism.verified import Verified
from tests.strategy.harness import FACES, Run, claim, examples, inner, loss, same_model, tampering

CHEATERS = {0: "hoarder", 1: "sign_flip", 2: "periodic"}


@pytest.mark.parametrize(
    ("face", "name", "options"),
    [
        *((face, name, {}) for face in FACES for name in ("FedAvg", "FedAdam", "FedMedian")),
        *((face, "FedProx", {"proximal_mu": 0.1}) for face in FACES),
        ("message", "MultiKrum", {"num_nodes_to_select": 3}),
        ("legacy", "Krum", {"num_clients_to_keep": 3}),
    ],
)
def test_with_honest_clients_the_model_is_the_inner_strategys_own(face, name, options):
    wrapped = Run(face).wrapped(4, inner(face, name, **options))
    plain = Run(face).plain(4, inner(face, name, **options))
    assert same_model(wrapped.model, plain.model)
    assert np.abs(plain.model[0]).max() > 0.05


def test_both_faces_reach_the_same_verdicts_and_books():
    message, legacy = (Run(face, 8, CHEATERS).wrapped(22) for face in FACES)

    def books(run):
        return [(x.event, x.status, len(x.postings)) for r in run.rounds for x in r.lines]

    assert books(message) == books(legacy)
    # The two FedAvgs round their sums differently, which can move a price by a cent.
    assert all(abs(message.paid(silo) - legacy.paid(silo)) <= 3 for silo in range(8))
    suspended = [line.silo for line in message.rounds[-1].lines if line.status is Status.SUSPENDED]
    assert suspended == ["silo-0", "silo-1", "silo-2"]


def test_the_result_does_not_depend_on_node_ids_or_order(face):
    first = Run(face, 6, CHEATERS).wrapped(10)
    second = Run(face, 6, CHEATERS, order=[4, 2, 5, 0, 3, 1]).wrapped(10)
    assert first.rounds == second.rounds


def test_the_projects_own_sampling_and_per_node_config_survive(face):
    class Picky(message_strategies.FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            messages = super().configure_train(server_round, arrays, config, grid)
            for message in messages:
                own = {**config, "node": message.metadata.dst_node_id, "key": b"\xff"}
                message.content = RecordDict({"arrays": arrays, "config": ConfigRecord(own)})
            return [message for message in messages if message.metadata.dst_node_id != 2]

    class LegacyPicky(legacy_strategies.FedAvg):
        def configure_fit(self, server_round, parameters, client_manager):
            config = {"server-round": server_round, "key": b"\xff"}
            return [
                (proxy, FitIns(parameters, config | {"node": proxy.node_id}))
                for proxy in client_manager.all().values()
                if proxy.node_id != 2
            ]

    start = inner("legacy").initial_parameters
    strategy = Picky() if face == "message" else LegacyPicky(initial_parameters=start)
    run = Run(face).wrapped(6, strategy, mechanism=Verified(prescreening=False))
    assert {kind for kind, *_ in run.received[0]} == {"evaluate"}
    for silo in range(1, 6):
        sent = zip(run.received[silo], run.configs[silo], strict=True)
        trained = [config for (kind, *_), config in sent if kind == "train"]
        assert {(config["node"], config["key"]) for config in trained} == {(silo + 2, b"\xff")}
        # An audit comes before the round's work, and turns the schedule back to the first round.
        expected = [
            sent
            for number, line in enumerate(run.lines(silo), 1)
            for sent in ([1, number] if "audit.ratio" in line.figures else [number])
        ]
        assert len(expected) > 6 and [config["server-round"] for config in trained] == expected


def test_privacy_noise_grows_as_fewer_replies_are_let_through(face):
    module = message_strategies if face == "message" else legacy_strategies
    start = [np.zeros((24, 4), np.float32), np.zeros(4, np.float32), np.zeros(20_000, np.float32)]
    poison = tampering(claim(0))
    private = module.DifferentialPrivacyServerSideFixedClipping(
        inner(face, start=start), noise_multiplier=1.0, clipping_norm=6.0, num_sampled_clients=6
    )
    run = Run(face, 6, dict.fromkeys(range(4), poison), start=start)
    run.wrapped(1, private, validation=None)
    assert np.std(run.model[2]) == pytest.approx(6.0 / 2, rel=0.05)
    assert private.num_sampled_clients == 6


def test_observing_measures_and_values_but_changes_and_charges_nothing(face):
    mods = {1: "lazy"}
    observed = Run(face, 6, mods).wrapped(12, observe=True)
    assert same_model(observed.model, Run(face, 6, mods).plain(12).model)
    assert all(notice is None for _, notice, _ in observed.received[1])
    assert not any(line.postings for entry in observed.rounds for line in entry.lines)
    lazy, honest = observed.lines(1)[-1], observed.lines(2)[-1]
    assert lazy.contribution < honest.contribution and observed.bill(2) is None
    assert "the usual norm" in lazy.reason and lazy.status is Status.SUSPENDED


def test_observing_survives_a_reply_that_spoils_the_projects_own_model(face):
    def spoil(message, context, call_next):
        reply = call_next(message, context)
        for arrays in reply.content.array_records.values():
            arrays["1"] = Array(np.full(4, np.nan, np.float32))
        return reply

    run = Run(face, 4, {0: spoil}).wrapped(3, observe=True)
    assert len(run.rounds) == 3 and np.isnan(run.model[1]).all()
    assert "NaN" in run.lines(0)[0].reason


def test_validation_by_a_loss_alone_removes_a_sign_flipper(face):
    x, y = examples(999, 200)
    run = Run(face, 8, {1: "sign_flip"})
    run.wrapped(10, validation=Validation(loss=lambda model: loss(model, x, y)))
    assert [line.silo for line in run.rounds[-1].lines if line.status != "active"] == ["silo-1"]
    assert all(line.reply is not Reply.AGGREGATED for line in run.lines(1))


def test_out_gets_the_ledger_and_summary_and_is_never_overwritten(face, tmp_path):
    run = Run(face, 6, {1: "no_update"}).wrapped(5, out=tmp_path, names=None)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["rounds_completed"] == 5
    assert summary["accuracy"] == run.rounds[-1].metrics["accuracy"] > 0.8
    assert [silo["name"] for silo in summary["silos"] if silo["status"] == "suspended"] == ["3"]
    with pytest.raises(FmflError, match="already holds a run"):
        Run(face).wrapped(5, out=tmp_path)


@pytest.mark.parametrize("stop", [1, 7, 13])
def test_a_resumed_run_ends_as_an_unbroken_one(face, tmp_path, stop):
    mods = {1: "sign_flip", 2: "periodic", 3: "lazy"}
    unbroken = Run(face, 8, mods).wrapped(16)
    first = Run(face, 8, mods).wrapped(stop, out=tmp_path)
    second = Run(face, 8, mods).wrapped(16, out=tmp_path, resume=True)

    def course(rounds):
        """The first part's settlement has charged for a model that the next round then sends."""
        timing = {"offer", "postings", "sent", "progress", "held"}
        return [
            r.model_dump(exclude={"revenue": True, "lines": {"__all__": timing}}) for r in rounds
        ]

    assert course(first.rounds + second.rounds) == course(unbroken.rounds)
    for silo in range(4, 8):
        assert second.bill(silo).charge == unbroken.bill(silo).charge
        assert second.bill(silo).share == unbroken.bill(silo).share
    assert same_model(second.model, unbroken.model)


def test_resuming_under_other_terms_names_the_difference(face, tmp_path):
    Run(face).wrapped(2, out=tmp_path)
    with pytest.raises(FmflError, match=r"kappa was 0\.5 and is now 2"):
        Run(face).wrapped(4, out=tmp_path, resume=True, mechanism=Verified(kappa=2))


def test_resuming_with_fewer_rounds_is_refused(face, tmp_path):
    Run(face).wrapped(3, out=tmp_path)
    with pytest.raises(FmflError, match="already has 3"):
        Run(face).wrapped(2, out=tmp_path, resume=True)


def test_a_faulty_validation_leaves_the_folder_usable(tmp_path):
    with pytest.raises(FmflError, match="returned shape"):
        Run("message").wrapped(1, out=tmp_path, validation=Validation(lambda m: [0], labels=[0]))
    assert Run("message").wrapped(1, out=tmp_path).rounds


def test_one_mechanism_object_can_serve_two_runs(face):
    mechanism = Verified()
    first = Run(face, 6, CHEATERS).wrapped(8, mechanism=mechanism)
    assert Run(face, 6, CHEATERS).wrapped(8, mechanism=mechanism).rounds == first.rounds


def test_the_wrong_face_and_a_wrong_validation_are_named():
    with pytest.raises(FmflError, match="use LegacyIncentiveStrategy"):
        IncentiveStrategy(inner("legacy"))
    with pytest.raises(FmflError, match="use IncentiveStrategy"):
        LegacyIncentiveStrategy(inner("message"))
    with pytest.raises(FmflError, match="takes an object"):
        IncentiveStrategy(inner("message"), mechanism=Verified)
    with pytest.raises(FmflError, match="either predict= and labels=, or loss="):
        Validation(predict=print)
    with pytest.raises(FmflError, match=r"returned shape \(3,\)"):
        Run("message").wrapped(1, validation=Validation(lambda model: [0, 1, 1], labels=[0, 1, 1]))


def test_the_public_names_load_no_deep_learning_library():
    code = (
        "from fmfl_flower import *; import sys; print({'torch', 'transformers'} & set(sys.modules))"
    )
    output = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert output.stdout == "set()\n"
