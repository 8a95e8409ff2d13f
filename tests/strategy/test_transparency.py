"""The wrapper changes nothing else: hooks, failures, records, mods and the log."""

import logging

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict
from flwr.client import mod as legacy_mods
from flwr.clientapp import mod as message_mods
from flwr.common import FitIns, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import strategy as legacy_strategies
from flwr.serverapp import strategy as message_strategies
from flwr.serverapp.strategy import FedAvg

from fmfl_flower import IncentiveStrategy, participation_mod
from fmfl_flower.ledger.records import Reply
from fmfl_flower.ledger.verify import verify
from tests.strategy.harness import (
    Run,
    inner,
    on_training,
    same_model,
    start_model,
    subclass,
    tampering,
    train_hook,
)
from tests.strategy.test_sampling import Doubting


class Enough(Exception):
    pass


def failing(message, context, call_next):
    raise OSError("the disk is full")


def everyone(mod, silos=4):
    return dict.fromkeys(range(silos), mod)


def shares(run):
    return [line.contribution for line in run.rounds[-1].lines]


def test_an_overridden_start_runs_with_its_own_loop_arguments_and_result(tmp_path):
    class Patient(FedAvg):
        def name_run(self, name):
            self.name = name

        def start(self, grid, model, label, num_rounds=3):
            messages = self.configure_evaluate(0, model, ConfigRecord(), grid)
            assert self.aggregate_evaluate(0, grid.send_and_receive(messages))["eval_loss"] > 1
            for number in range(1, num_rounds + 1):
                messages = self.configure_train(number, model, ConfigRecord(), grid)
                model, _ = self.aggregate_train(number, grid.send_and_receive(messages))
            return self.name, label, model

    run, patient = Run("message", 4), Patient()
    strategy = IncentiveStrategy(patient, out=tmp_path)
    strategy.name_run("first")
    *labels, model = strategy.start(run.grid, ArrayRecord(run.start), "try")
    assert labels == ["first", "try"] and "configure_train" not in vars(patient)
    assert same_model(model.to_numpy_ndarrays(), Run("message", 4).plain(3).model)
    assert verify(tmp_path).accounts.closing.stopped_because.endswith("round, 3")


def test_an_override_that_hands_on_its_arguments_keeps_what_it_did_to_the_result():
    class Halving(FedAvg):
        def start(self, grid, *args, factor=2, **options):
            result = super().start(grid, *args, **options)
            result.arrays = ArrayRecord([a / factor for a in result.arrays.to_numpy_ndarrays()])
            return result

    run = Run("message", 4).wrapped(2, Halving())
    assert same_model([2 * array for array in run.model], Run("message", 4).plain(2).model)
    assert run.lines(0)[0].offer.figures["rounds"] == 2


@pytest.mark.parametrize("accept", [True, False])
def test_accept_failures_decides_as_it_does_alone(accept):
    def strategy():
        return inner("legacy", accept_failures=accept)

    run = Run("legacy", 4, {0: failing}).wrapped(3, strategy())
    plain = Run("legacy", 4, {0: failing}).plain(3, strategy())
    assert same_model(run.model, plain.model) and run.model[0].any() == accept


def test_a_failure_to_read_an_offer_is_not_the_strategys_failure():
    def deaf_when_idle(message, context, call_next):
        assert any(array.data for array in message.content["fitins.parameters"].values())
        return call_next(message, context)

    run = Run("legacy", 4, {0: [deaf_when_idle, participation_mod(budget=1)]})
    run.wrapped(3, inner("legacy", accept_failures=False))
    assert not any(entry.note for entry in run.rounds)


def test_a_clients_error_is_logged_in_every_round(face, caplog):
    with caplog.at_level(logging.INFO, logger="flwr"):
        Run(face, 4, {0: on_training(failing)}).wrapped(3)
    shown = [r for r in caplog.records if "the disk is full" in r.getMessage()]
    assert len(shown) == 3


@pytest.mark.parametrize("hook", ["train", "configure_evaluate", "aggregate_evaluate"])
def test_an_exception_stops_the_run_and_leaves_it_to_be_resumed(face, tmp_path, hook):
    def stop(call, *args, **options):
        if (args[0] if args else options["server_round"]) == 3:
            raise Enough
        return call(*args, **options)

    strategy = subclass(face, **{train_hook(face) if hook == "train" else hook: stop})
    with pytest.raises(Enough):
        Run(face, 4).wrapped(5, strategy, out=tmp_path)
    assert verify(tmp_path).accounts.rounds == (2 if hook == "train" else 3)
    resumed = Run(face, 4).wrapped(5, out=tmp_path, resume=True)
    assert same_model(resumed.model, Run(face, 4).plain(5).model)


def test_a_shield_keeps_failures_from_the_strategy_and_the_run_going(face):
    def fragile(call, number, replies, *failures):
        assert len(replies) == 3 and not any(failures) and number != 2
        return call(number, replies, *failures)

    strategy = subclass(face, **{train_hook(face): fragile})
    run = Run(face, 4, {0: failing}).wrapped(3, strategy, shield=True)
    assert ["AssertionError" in entry.note for entry in run.rounds] == [False, True, False]


def reporting(**metrics):
    def change(content, arrays, counts):
        content["fitres.metrics" if "fitres.metrics" in content else "metrics"].update(metrics)

    return tampering(change)


def metrics_of(face, reply):
    return reply.content["metrics"] if face == "message" else reply[1].metrics


def test_a_projects_own_rule_sees_metrics_that_only_some_clients_report(face):
    def collect(call, number, replies, *rest):
        drifts.extend(metrics_of(face, reply).pop("drift", None) for reply in replies)
        return call(number, replies, *rest)

    drifts = []
    mods = {0: reporting(drift=1), 1: reporting(drift=2), 2: reporting(drift=3)}
    Run(face, 4, mods).wrapped(1, subclass(face, **{train_hook(face): collect}))
    assert drifts == [1, 2, 3, None]


def test_one_odd_reply_does_not_stop_a_projects_own_rule(face):
    def summing(call, number, replies, *rest):
        assert sum(metrics_of(face, reply)["steps"] for reply in replies)
        return call(number, replies, *rest)

    run = Run(face, 4, everyone(reporting(steps=10), 3))
    run.wrapped(2, subclass(face, **{train_hook(face): summing}))
    assert same_model(run.model, Run(face, 3).plain(2).model)
    assert "lacks the metric 'steps'" in run.lines(3)[0].reason


@pytest.mark.parametrize("first", [True, False])
def test_further_records_go_both_ways_in_any_order(tmp_path, first):
    def ordered(usual, further):
        return RecordDict({**further, **usual} if first else {**usual, **further})

    class Teaching(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            messages = super().configure_train(server_round, arrays, config, grid)
            weights = arrays.to_numpy_ndarrays()
            for message in messages:
                teacher = ArrayRecord([0.9 * array for array in weights])
                message.content = ordered(message.content, {"teacher": teacher})
            return messages

        def aggregate_train(self, server_round, replies):
            for reply in replies:
                got.append(list(reply.content))
                del reply.content["variate"], reply.content["timing"]
            return super().aggregate_train(server_round, replies)

    def learner(message, context, call_next):
        teacher, model = (message.content[key]["0"].numpy() for key in ("teacher", "arrays"))
        assert np.linalg.norm(teacher) <= np.linalg.norm(model)  # an audit gives no progress away
        reply = call_next(message, context)
        further = {"variate": ArrayRecord(start_model()), "timing": MetricRecord({"seconds": 1})}
        reply.content = ordered(reply.content, further)
        return reply

    got, mods = [], everyone(on_training(learner))
    plain, alone = Run("message", 4, mods).plain(3, Teaching()), list(got)
    got.clear()
    mods[0] = [participation_mod(folder=tmp_path), mods[0]]
    run = Run("message", 4, mods).wrapped(3, Teaching(), mechanism=Doubting())
    assert same_model(run.model, plain.model) and got == alone
    assert shares(Run("message", 4, mods).wrapped(3, Teaching())) == shares(
        Run("message", 4).wrapped(3)
    )


def test_arrays_that_the_legacy_strategy_appends_reach_an_audited_client_as_zeros():
    def appending(call, server_round, parameters, client_manager):
        model = parameters_to_ndarrays(parameters)
        packed = ndarrays_to_parameters([*model, *(array / 10 for array in model)])
        chosen = call(server_round, parameters, client_manager)
        return [(proxy, FitIns(packed, ins.config)) for proxy, ins in chosen]

    def splitting(message, context, call_next):
        arrays = message.content["fitins.parameters"]
        variates.append([arrays.pop(key).numpy().any() for key in ("2", "3")])
        return call_next(message, context)

    variates = []
    run = Run("legacy", 4, everyone(on_training(splitting)))
    run.wrapped(2, subclass("legacy", configure_fit=appending), mechanism=Doubting())
    assert variates == [[False, False]] * 8 + [[True, True]] * 4
    assert same_model(run.model, Run("legacy", 4).plain(2).model)


def test_an_update_is_measured_from_the_arrays_that_its_node_was_sent():
    class Personal(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            messages = super().configure_train(server_round, arrays, config, grid)
            own = ArrayRecord([array + 50 for array in arrays.to_numpy_ndarrays()])
            messages[0].content = RecordDict({"arrays": own, "config": config})
            return messages

    run = Run("message", 6).wrapped(3, Personal())
    assert same_model(run.model, Run("message", 6).plain(3, Personal()).model)
    assert not any("cut" in line.reason for entry in run.rounds for line in entry.lines)


def test_clients_may_keep_a_layer_to_themselves_even_across_a_resume(face, tmp_path):
    def keeping_the_bias(message, context, call_next):
        next(iter(message.content.array_records.values()))["1"] = Array(start_model()[1])
        reply = call_next(message, context)
        for arrays in reply.content.array_records.values():
            del arrays["1"]
        return reply

    mods = everyone(keeping_the_bias)
    Run(face, 4, mods).wrapped(2, out=tmp_path)
    run = Run(face, 4, mods).wrapped(4, out=tmp_path, resume=True)
    assert len(run.model) == 1 and same_model(run.model, Run(face, 4, mods).plain(4).model)
    assert {line.reply for line in run.rounds[-1].lines} == {Reply.AGGREGATED}


@pytest.mark.parametrize(("replies", "sign"), [("updates", 1), ("gradients", -1), ("models", 1)])
def test_replies_may_be_updates_and_a_warning_says_when_they_look_it(replies, sign, caplog):
    def subtracting(message, context, call_next):
        reply = call_next(message, context)
        new, old = (m.content["arrays"].to_numpy_ndarrays() for m in (reply, message))
        reply.content["arrays"] = ArrayRecord(
            [sign * (a - b) for a, b in zip(new, old, strict=True)]
        )
        return reply

    class Adding(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            self.sent = arrays.to_numpy_ndarrays()
            return super().configure_train(server_round, arrays, config, grid)

        def aggregate_train(self, server_round, replies):
            mean = super().aggregate_train(server_round, replies)[0].to_numpy_ndarrays()
            return ArrayRecord([a + sign * b for a, b in zip(self.sent, mean, strict=True)]), None

    start = [array + 1 for array in start_model()]
    with caplog.at_level(logging.WARNING, logger="flwr"):
        run = Run("message", 4, everyone(on_training(subtracting)), start=start)
        run.wrapped(3, Adding(), replies=replies)
    usual = Run("message", 4, start=start).wrapped(3)
    assert same_model(run.model, usual.model)
    assert ("look like updates" in caplog.text) == (replies == "models")
    assert replies == "models" or shares(run) == pytest.approx(shares(usual), abs=1e-3)


def test_a_mask_of_minus_infinity_travels_with_the_model(face):
    start = [*start_model(), np.array([0, -np.inf], np.float32)]
    run = Run(face, 4, start=start).wrapped(2)
    assert same_model(run.model, Run(face, 4, start=start).plain(2).model)
    assert run.model[0].any()


@pytest.mark.parametrize("side", ["Server", "Client"])
@pytest.mark.parametrize("kind", ["Fixed", "Adaptive"])
def test_flowers_privacy_wrappers_and_clipping_mods_give_the_same_model(face, side, kind):
    def private():
        np.random.seed(0)  # noqa: NPY002 - Flower draws its noise from the global state
        strategies = message_strategies if face == "message" else legacy_strategies
        wrapper = getattr(strategies, f"DifferentialPrivacy{side}Side{kind}Clipping")
        options = {"clipping_norm": 0.2} if kind == "Fixed" else {}
        return wrapper(inner(face), noise_multiplier=0.01, num_sampled_clients=4, **options)

    module = message_mods if face == "message" else legacy_mods
    clipping = [on_training(getattr(module, f"{kind.lower()}clipping_mod"))] * (side == "Client")
    plain = Run(face, 4, everyone(clipping)).plain(3, private())
    run = Run(face, 4, everyone(clipping) | {0: [participation_mod, *clipping]})
    run.wrapped(3, private(), mechanism=Doubting())
    assert same_model(run.model, plain.model) and np.abs(run.model[0]).max() > 0.02
    assert not run.lines(0)[-1].answer.standing_order


def test_flowers_other_mods_give_the_same_model(face):
    module = message_mods if face == "message" else legacy_mods
    local_privacy = on_training(module.LocalDpMod(0.2, 0.0, 1.0, 1e-5))
    mods = everyone([module.message_size_mod, module.arrays_size_mod, local_privacy])
    run = Run(face, 4, mods).wrapped(3, mechanism=Doubting())
    assert same_model(run.model, Run(face, 4, mods).plain(3).model) and run.model[0].any()


def test_the_log_has_a_line_a_round_and_names_each_suspension_with_its_reason(face, caplog):
    with caplog.at_level(logging.INFO, logger="flwr"):
        run = Run(face, 6, {1: "no_update"}).wrapped(8)
    ours = [text for text in caplog.messages if text.startswith("fmfl")]
    reason = next(line.reason for line in run.lines(1) if line.status == "suspended")
    assert [text for text in ours if not text.startswith("fmfl round")] == [
        f"fmfl: silo silo-1 is suspended: {reason}"
    ]
    assert len(ours) == 9 and "round 8: 5 of " in ours[-1] and "1 of 6 silos" in ours[-1]
