"""What cannot work is refused, with its cause, before a round is booked."""

from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, RecordDict
from flwr.common import Parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy_strategies
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow, SecAggWorkflow
from flwr.serverapp.strategy import FedAvg, FedXgbBagging, FedXgbCyclic

from fmfl_flower import IncentiveStrategy, LegacyIncentiveStrategy
from fmfl_flower.errors import FmflError
from tests.strategy.harness import Run, inner, start_model, tampering


@pytest.mark.parametrize("workflow", [SecAggPlusWorkflow(3, 2), SecAggWorkflow(2)])
def test_secure_aggregation_is_refused_before_any_message(workflow, tmp_path):
    run = Run("legacy")
    run.grid.set_run(SimpleNamespace(run_id=1))
    strategy = LegacyIncentiveStrategy(inner("legacy"), out=tmp_path)
    context = LegacyContext(Context(1, 1, {}, RecordDict(), {}), ServerConfig(2), strategy)
    with pytest.raises(FmflError, match="Secure aggregation"):
        DefaultWorkflow(fit_workflow=workflow)(run.grid, context)
    assert not run.received
    assert Run("legacy").wrapped(1, out=tmp_path).rounds


def test_flowers_tree_strategies_are_refused():
    for strategy in (FedXgbBagging(), FedXgbCyclic()):
        with pytest.raises(FmflError, match="grows trees"):
            IncentiveStrategy(strategy)
    with pytest.raises(FmflError, match="grows trees"):
        LegacyIncentiveStrategy(legacy_strategies.FedXgbBagging())


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        ([np.frombuffer(b"a forest", np.uint8)], "Trees"),
        ([np.zeros(3), np.array(["cat", "dog"])], "holds <U3"),
    ],
)
def test_a_model_that_is_not_weights_is_refused(face, start, cause):
    run = Run(face, start=start)
    with pytest.raises(FmflError, match=cause):
        run.wrapped(2, validation=None)
    assert not run.received


def test_a_serialisation_of_the_servers_own_is_refused():
    data, run = np.zeros(3, np.float32).tobytes(), Run("message")
    with pytest.raises(FmflError, match="serialisation of the project's own"):
        model = ArrayRecord({"w": Array("float32", (3,), "raw", data)})
        IncentiveStrategy(FedAvg()).start(run.grid, model)
    strategy = legacy_strategies.FedAvgAndroid(initial_parameters=Parameters([data], "raw"))
    with pytest.raises(FmflError, match="serialisation of the project's own"):
        Run("legacy").wrapped(2, strategy)
    assert not run.received


def test_a_serialisation_of_the_clients_own_is_refused_at_their_first_replies(face):
    def compress(content, arrays, metrics):
        arrays["0"] = Array(np.frombuffer(arrays["0"].data[-50:], np.uint8))

    run = Run(face, 3, dict.fromkeys(range(3), tampering(compress)))
    with pytest.raises(FmflError, match=r"has shape \(50,\).*serialisation of their own"):
        run.wrapped(2)
    assert not run.rounds


def narrower(messages):
    narrow = ArrayRecord([array[:2] for array in start_model()])
    messages[0].content = RecordDict({"arrays": narrow})
    return messages


@pytest.mark.parametrize(
    ("change", "cause"), [(narrower, "differ in size"), (lambda sent: 2 * sent, "2 times")]
)
def test_messages_that_cannot_be_measured_are_refused(change, cause):
    class Odd(FedAvg):
        def configure_train(self, *args):
            return change(super().configure_train(*args))

    run = Run("message")
    with pytest.raises(FmflError, match=cause):
        run.wrapped(2, Odd())
    assert not run.received


def test_a_second_run_on_one_object_is_refused(face):
    strategy, again = Run(face).wrapped(2).strategy, Run(face)
    with pytest.raises(FmflError, match="has held a run already"):
        again.plain(2, strategy)
    assert not again.received


def test_a_loop_that_goes_round_the_wrapper_is_refused():
    class Apart(FedAvg):
        def start(self, *args, **options):
            return FedAvg().start(*args, **options)

    with pytest.raises(FmflError, match="never called"):
        Run("message").wrapped(1, Apart())

    def configure(*numbers):
        run, strategy = Run("message"), IncentiveStrategy(FedAvg())
        for number in numbers:
            strategy.configure_train(number, ArrayRecord(run.start), ConfigRecord(), run.grid)

    with pytest.raises(FmflError, match="must count up from 1"):
        configure(0)
    with pytest.raises(FmflError, match="aggregate_train was not called"):
        configure(1, 2)
