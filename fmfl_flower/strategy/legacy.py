"""The face for Flower's legacy API: `configure_fit` and `aggregate_fit`."""

from collections.abc import Callable, Iterable, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

from flwr.common import Code, EvaluateIns, EvaluateRes, FitIns, FitRes, Parameters, Scalar
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from fmfl_flower.errors import FmflError
from fmfl_flower.federation.core import Federation
from fmfl_flower.federation.notices import EFFORT_KEY, NOTICE_KEY, RESPONSE_KEY, Cargo, Notice
from fmfl_flower.federation.replies import RawReply, SoundReply
from fmfl_flower.federation.rounds import Dispatch, Instruction
from fmfl_flower.federation.setup import Setup
from fmfl_flower.federation.validation import Validation
from fmfl_flower.mechanism.protocol import Mechanism
from fmfl_flower.strategy import refusals
from fmfl_flower.strategy.arrays import (
    encoded_arrays,
    encoded_tensors,
    in_place_of,
    reply_record,
    to_parameters,
)
from fmfl_flower.strategy.driver import Driver, Sound
from fmfl_flower.strategy.inner import Forwarding, registered_names
from fmfl_flower.strategy.round_log import log_failure

CONFIG = "config"
Ins = TypeVar("Ins", FitIns, EvaluateIns)
Hook = TypeVar("Hook", bound=Callable[..., Any])
Failure = Any  # an exception, or a proxy with a result whose status is not OK


def _closing_on_error(hook: Hook) -> Hook:
    """The legacy server has no hook for the end of a run, however it comes."""

    @wraps(hook)
    def guarded(self: "LegacyIncentiveStrategy", *args: Any, **kwargs: Any) -> Any:
        with self._driver.closing_on_error():
            return hook(self, *args, **kwargs)

    return guarded  # type: ignore[return-value]


class LegacyIncentiveStrategy(Forwarding, Strategy):
    """Adds screening, pricing and a ledger to a `flwr.server.strategy.Strategy`.

    It takes the arguments of `IncentiveStrategy`. The legacy server tells a strategy neither when
    the run ends nor how long it waits for a client. So pass `num_rounds` to have the books closed
    and the final model delivered, and `timeout` for the wrapper's own messages.
    """

    def __init__(
        self,
        strategy: Strategy,
        validation: Validation | None = None,
        mechanism: Mechanism | None = None,
        out: str | Path | None = None,
        *,
        num_rounds: int | None = None,
        timeout: float | None = None,
        names: Callable[[Any], Mapping[int, str]] | None = None,
        **options: Any,
    ) -> None:
        if not hasattr(strategy, "configure_fit"):
            raise FmflError(
                f"{type(strategy).__name__} is not a legacy strategy. For one from "
                "flwr.serverapp.strategy, use IncentiveStrategy."
            )
        refusals.require_no_trees(strategy)
        self.strategy = strategy
        setup = Setup(validation=validation, mechanism=mechanism, out=out, **options)
        self.federation = Federation(
            setup, present=lambda model: [a.copy() for a in model.values()]
        )
        self.federation.planned_rounds = num_rounds
        self._driver = Driver(strategy, self.federation, train_hook="aggregate_fit")
        self._timeout = timeout
        self._find_names = names or registered_names
        self._proxies: dict[str, ClientProxy] = {}
        self._names: dict[str, str] = {}  # by client id
        self._early_failures: list[Failure] = []  # of the exchange before the round's own

    @_closing_on_error
    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        self._driver.require_first_run()
        parameters = self.strategy.initialize_parameters(client_manager=client_manager)
        resumed = self._driver.resume(encoded_tensors(parameters) if parameters else {})
        return to_parameters(resumed) if resumed else parameters

    @_closing_on_error
    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        refusals.require_no_secure_aggregation()
        encoded = encoded_tensors(parameters)
        if not self._driver.runs(server_round, encoded, None):
            return []
        instructions = self.strategy.configure_fit(
            server_round=server_round, parameters=parameters, client_manager=client_manager
        )
        self._note_clients([*client_manager.all().values(), *(p for p, _ in instructions)])
        refusals.require_one_message_each(self._name(proxy) for proxy, _ in instructions)
        meant = {self._name(proxy): ins for proxy, ins in instructions}
        held = self._driver.open(
            encoded,
            connected=self._proxies.keys(),
            unnamed={name for cid, name in self._names.items() if name == cid},
            chosen={name: _instruction(ins, encoded) for name, ins in meant.items()},
        )
        if self.federation.setup.observe:
            return instructions
        # These go first, so that a client which keeps state ends the round on the live model.
        audits = {name: self._ins(meant[name], audit) for name, audit in held.audits.items()}
        answers, failures = self._exchange(audits, server_round)
        held.take_audits(answers)
        self._early_failures = [f for name, f in failures.items() if held.failed_to_join(name)]
        return [
            (self._proxies[name], self._ins(meant.get(name) or _nothing(), dispatch))
            for name, dispatch in held.dispatches().items()
        ]

    @_closing_on_error
    def aggregate_fit(
        self, server_round: int, results: list[tuple[ClientProxy, FitRes]], failures: list[Failure]
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        if (held := self._driver.round) is None:
            return None, {}
        received = {self._name(p): res for p, res in results if p.cid in self._names}
        # An exception does not say whose it is, so those are counted against the missing updates.
        missing = sum(held.is_working(name) for name in held.dispatches().keys() - received.keys())
        shown = self._passed_on(failures, held.is_working, most=missing)

        def rule(sound: Sound | None) -> tuple[Parameters | None, dict[str, Scalar]]:
            if sound is None:
                return self.strategy.aggregate_fit(server_round, results, failures)
            tidy = [(self._proxies[n], _fit_res(received[n], reply)) for n, reply in sound.items()]
            return self.strategy.aggregate_fit(server_round, tidy, list(shown))

        outcome, usable = self._driver.aggregate(
            {name: _raw(res) for name, res in sorted(received.items())},
            failures=len(shown),
            rule=rule,
            arrays_of=lambda outcome: encoded_tensors(outcome[0]) if outcome[0] else None,
        )
        parameters, metrics = outcome or (None, {})
        return parameters if usable else None, metrics

    @_closing_on_error
    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        instructions, allowed, federation = [], [], self.federation
        if held := self._driver.round:
            instructions = self.strategy.configure_evaluate(
                server_round=server_round, parameters=parameters, client_manager=client_manager
            )
            meant = {self._name(proxy): ins for proxy, ins in instructions}
            offers = self._driver.introductions(meant.keys())
            sent = {name: self._ins(meant[name], offer) for name, offer in offers.items()}
            answers, failures = self._exchange(sent, server_round)
            held.take_introductions(answers)
            self._early_failures = list(failures.values())
            self._driver.book()
            allowed = [i for i in instructions if held.may_evaluate(self._name(i[0]))]
        caught_up = server_round >= federation.memory.completed
        if caught_up and federation.is_last(server_round) and not self._driver.finished:
            self._note_clients(client_manager.all().values())
            pattern = instructions[0][1] if instructions else None
            # Flower sends the last evaluation after this returns, and it carries the final model.
            self._driver.finish(
                lambda notices, holders: self._deliver(notices, pattern, holders),
                evaluators={self._name(proxy) for proxy, _ in allowed},
            )
        return allowed

    @_closing_on_error
    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[Failure],
    ) -> tuple[float | None, dict[str, Scalar]]:
        received = {self._names.get(proxy.cid, proxy.cid): (proxy, res) for proxy, res in results}
        shown = self._passed_on(failures, lambda name: True, most=len(failures))

        def rule(sound: Sound | None) -> tuple[float | None, dict[str, Scalar]]:
            if sound is None:
                return self.strategy.aggregate_evaluate(server_round, results, failures)
            usable = [received[name] for name in sound]
            return self.strategy.aggregate_evaluate(server_round, usable, list(shown))

        raw = {name: _raw(res) for name, (_, res) in received.items()}
        return self._driver.aggregate_evaluations(raw, failures=len(shown), rule=rule) or (None, {})

    @_closing_on_error
    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        if server_round and self._driver.round is None:
            return None
        return self.strategy.evaluate(server_round, parameters=parameters)

    def _name(self, proxy: ClientProxy) -> str:
        return self._names.get(proxy.cid, "")

    def _note_clients(self, clients: Iterable[ClientProxy]) -> None:
        proxies = list(clients)
        # Only proxies that stand on a grid have registered names.
        grid = getattr(proxies[0], "grid", None) if proxies else None
        names = self._find_names(grid) if grid else {}
        self._names = {p.cid: names.get(getattr(p, "node_id", -1), p.cid) for p in proxies}
        self._proxies = {self._name(proxy): proxy for proxy in proxies}

    def _ins(self, meant: Ins, dispatch: Dispatch) -> Ins:
        notice, parameters = dispatch.notice, meant.parameters
        # It stands first, so that a client which reads its config's last entry still finds it.
        config: dict[str, Scalar] = {NOTICE_KEY: notice.text()}
        if notice.cargo is Cargo.NOTHING:
            return type(meant)(_nothing().parameters, config)
        config |= dispatch.configs[CONFIG] if dispatch.configs else meant.config
        if notice.effort != 1:
            config[EFFORT_KEY] = notice.effort
        if dispatch.model:
            sent = refusals.readable_model(encoded_tensors(parameters))
            parameters = to_parameters(in_place_of(sent, dispatch.model, self._driver.current))
        return type(meant)(parameters, config)

    def _exchange(
        self, calls: Mapping[str, FitIns | EvaluateIns], server_round: int
    ) -> tuple[dict[str, RawReply], dict[str, Failure]]:
        """Make calls of the wrapper's own, and return the replies and the failures by silo."""

        def call(name: str) -> FitRes | EvaluateRes:
            proxy, ins = self._proxies[name], calls[name]
            if isinstance(ins, FitIns):
                return proxy.fit(ins, self._timeout, server_round)
            return proxy.evaluate(ins, self._timeout, server_round)

        with ThreadPoolExecutor() as pool:
            futures = {name: pool.submit(call, name) for name in calls}
        replies, failures = {}, dict[str, Failure]()
        for name, future in futures.items():
            if error := future.exception():
                failures[name] = error
            elif (result := future.result()).status.code is Code.OK:
                replies[name] = _raw(result)
            else:
                failures[name] = self._proxies[name], result
        for name, failure in failures.items():
            log_failure(name, _reason(failure))
        return replies, failures

    def _passed_on(
        self, failures: list[Failure], expected: Callable[[str], bool], *, most: int
    ) -> list[Failure]:
        """Log the failures, and return those that the strategy would have got alone."""
        shown = []
        for failure in failures:
            name = self._name(failure[0]) if isinstance(failure, tuple) else None
            log_failure(name, _reason(failure))
            if name is None or expected(name):
                shown.append(failure)
        return [] if self.federation.setup.shield else self._early_failures + shown[:most]

    def _deliver(
        self, notices: Mapping[str, Notice], pattern: EvaluateIns | None, holders: Set[str]
    ) -> Set[str]:
        """Send closing messages, and return who answered. `holders` have the final model."""
        final = to_parameters(self._driver.final_model)
        calls: dict[str, FitIns | EvaluateIns] = {}
        for name in sorted(notices.keys() & self._proxies.keys()):
            if self.federation.accounts[name].answers_offers:
                calls[name] = self._ins(FitIns(final, {}), Dispatch(notices[name]))
            elif notices[name].cargo is Cargo.FINAL and pattern and name not in holders:
                calls[name] = EvaluateIns(final, pattern.config)
        return self._exchange(calls, self.federation.memory.completed)[0].keys()


def _nothing() -> FitIns:
    return FitIns(to_parameters({}), {})


def _reason(failure: Failure) -> object:
    return failure[1].status.message if isinstance(failure, tuple) else failure


def _instruction(ins: FitIns, model: Mapping[str, bytes]) -> Instruction:
    sent = encoded_tensors(ins.parameters)
    own = None if sent == model else refusals.readable_model(sent)
    return Instruction({CONFIG: dict(ins.config)}, own)


def _raw(result: FitRes | EvaluateRes) -> RawReply:
    metrics = dict(result.metrics)
    response = metrics.pop(RESPONSE_KEY, None)
    return RawReply(
        arrays=encoded_tensors(result.parameters) if isinstance(result, FitRes) else {},
        examples=result.num_examples,
        metrics=metrics,
        response=response,
    )


def _fit_res(received: FitRes, reply: SoundReply) -> FitRes:
    tensors = list(encoded_arrays(reply_record(reply)).values())
    return replace(
        received,
        parameters=replace(received.parameters, tensors=tensors),
        num_examples=max(1, round(reply.examples)) if reply.count_is_cut else received.num_examples,
        metrics=dict(reply.metrics),
    )
