"""The face for Flower's legacy API: `configure_fit` and `aggregate_fit`."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.numpy
from flwr.common import (
    Code,
    EvaluateIns,
    EvaluateRes,
    FitIns,
    FitRes,
    Parameters,
    Scalar,
    ndarrays_to_parameters,
)
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy
from flwr.server.strategy import Strategy

from fmfl_flower.errors import FmflError
from fmfl_flower.federation.core import Federation
from fmfl_flower.federation.models import Model
from fmfl_flower.federation.notices import EFFORT_KEY, NOTICE_KEY, RESPONSE_KEY, Cargo, Notice
from fmfl_flower.federation.replies import RawReply, check_replies
from fmfl_flower.federation.rounds import Dispatch, OpenRound
from fmfl_flower.federation.setup import Setup
from fmfl_flower.federation.validation import Validation
from fmfl_flower.mechanism.protocol import Mechanism
from fmfl_flower.strategy.arrays import NUMPY, encoded_arrays, reply_record, to_model
from fmfl_flower.strategy.inner import aggregate_safely, noise_scaled_to, registered_names

CONFIG = "config"
DELIVERY_TIMEOUT = 600
AUDIT_TIMEOUT = 3600  # the legacy server does not tell a strategy its own


class LegacyIncentiveStrategy(Strategy):
    """Adds screening, pricing and a ledger to a `flwr.server.strategy.Strategy`.

    It takes the arguments of `IncentiveStrategy`. The legacy server never says when a run ends,
    so pass `num_rounds` to have the books closed and the final model delivered.
    """

    def __init__(
        self,
        strategy: Strategy,
        validation: Validation | None = None,
        mechanism: Mechanism | None = None,
        out: str | Path | None = None,
        *,
        num_rounds: int | None = None,
        names: Callable[[Any], Mapping[int, str]] | None = None,
        **options: Any,
    ) -> None:
        if not hasattr(strategy, "configure_fit"):
            raise FmflError(
                f"{type(strategy).__name__} is not a legacy strategy. For one from "
                "flwr.serverapp.strategy, use IncentiveStrategy."
            )
        self.strategy = strategy
        setup = Setup(validation=validation, mechanism=mechanism, out=out, **options)
        self.federation = Federation(
            setup, present=lambda model: [a.copy() for a in model.values()]
        )
        self.federation.planned_rounds = num_rounds
        self._find_names = names or registered_names
        self._proxies: dict[str, ClientProxy] = {}
        self._names: dict[str, str] = {}  # by client id
        self._round: OpenRound | None = None
        self._finished = False

    def initialize_parameters(self, client_manager: ClientManager) -> Parameters | None:
        parameters = self.strategy.initialize_parameters(client_manager=client_manager)
        if checkpoint := self.federation.ledger.checkpoint():
            saved = safetensors.numpy.load(checkpoint.model)
            return ndarrays_to_parameters([saved[key] for key in sorted(saved, key=int)])
        return parameters

    def configure_fit(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, FitIns]]:
        model = to_model(_encoded(parameters))
        if not self.federation.begun:
            self.federation.begin(model)
        self._round = None
        if not self.federation.runs(server_round):
            return []
        instructions = self.strategy.configure_fit(
            server_round=server_round, parameters=parameters, client_manager=client_manager
        )
        self._note_clients([*client_manager.all().values(), *(p for p, _ in instructions)])
        chosen = {self._names[proxy.cid]: ins for proxy, ins in instructions}
        self._round = OpenRound(
            self.federation,
            server_round,
            model,
            connected=self._proxies.keys(),
            unnamed={name for cid, name in self._names.items() if name == cid},
            chosen={name: {CONFIG: dict(ins.config)} for name, ins in chosen.items()},
        )
        dispatches = self._round.dispatches
        if not dispatches:
            # Flower skips `aggregate_fit` in a round with no messages.
            self._round.review({})
            self._round.settle(None)
        if self.federation.setup.observe:
            return instructions
        if self._round.audits:
            self._audit(self._round, chosen)
        return [(self._proxies[n], _fit_ins(chosen.get(n), d)) for n, d in dispatches.items()]

    def aggregate_fit(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, FitRes]],
        failures: list[tuple[ClientProxy, FitRes] | BaseException],
    ) -> tuple[Parameters | None, dict[str, Scalar]]:
        if self._round is None or not self._round.dispatches:
            return None, {}
        received = {self._names[p.cid]: res for p, res in results if p.cid in self._names}
        admitted = self._round.review({name: _raw(res) for name, res in received.items()})
        if self.federation.setup.observe:
            parameters, metrics = self.strategy.aggregate_fit(server_round, results, failures)
            self._round.settle(to_model(_encoded(parameters)) if parameters else None)
            return parameters, metrics
        if not admitted:
            self._round.settle(None)
            return None, {}
        tidy = [
            (
                self._proxies[name],
                FitRes(
                    status=received[name].status,
                    parameters=Parameters(
                        list(encoded_arrays(reply_record(reply)).values()), NUMPY
                    ),
                    num_examples=max(1, round(reply.examples)),
                    metrics=dict(reply.metrics),
                ),
            )
            for name, reply in admitted.items()
        ]

        def aggregate() -> tuple[dict[str, bytes] | None, dict[str, Scalar]]:
            # Failures are in the books. Passed on, they would stall the privacy wrappers.
            with noise_scaled_to(self.strategy, len(tidy)):
                parameters, metrics = self.strategy.aggregate_fit(server_round, tidy, [])
            return _encoded(parameters) if parameters else None, metrics

        model, aggregated, note = aggregate_safely(aggregate, self.federation.layout.shapes)
        self._round.settle(model, note)
        return _parameters(model) if model else None, aggregated or {}

    def configure_evaluate(
        self, server_round: int, parameters: Parameters, client_manager: ClientManager
    ) -> list[tuple[ClientProxy, EvaluateIns]]:
        instructions, allowed = [], []
        if self._round is not None:
            instructions = self.strategy.configure_evaluate(
                server_round=server_round, parameters=parameters, client_manager=client_manager
            )
            may_evaluate = self._round.may_evaluate
            allowed = [i for i in instructions if may_evaluate(self._names.get(i[0].cid, ""))]
        caught_up = server_round >= self.federation.memory.completed
        if caught_up and self.federation.is_last(server_round) and not self._finished:
            self._note_clients(list(client_manager.all().values()))
            pattern = instructions[0][1] if instructions else None
            self._finished = True
            # Flower sends the last evaluation after this returns, and it carries the final model.
            evaluators = {self._names.get(proxy.cid, "") for proxy, _ in allowed}
            if not self.federation.keeps_latest:
                evaluators = set()
            with self.federation.ledger:
                notices = self.federation.last_notices()
                self.federation.finish(evaluators | self._deliver(notices, pattern, evaluators))
            self._deliver(self.federation.bills(), None, evaluators)
        return allowed

    def aggregate_evaluate(
        self,
        server_round: int,
        results: list[tuple[ClientProxy, EvaluateRes]],
        failures: list[tuple[ClientProxy, EvaluateRes] | BaseException],
    ) -> tuple[float | None, dict[str, Scalar]]:
        if self.federation.setup.observe:
            return self.strategy.aggregate_evaluate(server_round, results, failures)
        self.federation.evaluated = {self._names.get(proxy.cid, "") for proxy, _ in results}
        raw = {
            p.cid: RawReply(examples=res.num_examples, metrics=res.metrics) for p, res in results
        }
        sound, _ = check_replies(raw, {})
        usable = [(proxy, res) for proxy, res in results if proxy.cid in sound]
        return self.strategy.aggregate_evaluate(server_round, usable, []) if usable else (None, {})

    def evaluate(
        self, server_round: int, parameters: Parameters
    ) -> tuple[float, dict[str, Scalar]] | None:
        if server_round and self._round is None:
            return None
        return self.strategy.evaluate(server_round, parameters=parameters)

    def _note_clients(self, proxies: Sequence[ClientProxy]) -> None:
        # Only proxies that stand on a grid have registered names.
        grid = getattr(proxies[0], "grid", None) if proxies else None
        names = self._find_names(grid) if grid else {}
        self._names = {p.cid: names.get(getattr(p, "node_id", -1), p.cid) for p in proxies}
        self._proxies = {self._names[proxy.cid]: proxy for proxy in proxies}

    def _audit(self, held: OpenRound, meant: Mapping[str, FitIns]) -> None:
        """Audits go first, so that a client which keeps state ends the round on the live model."""
        with ThreadPoolExecutor() as pool:
            calls = {
                name: pool.submit(
                    self._proxies[name].fit,
                    _fit_ins(meant[name], audit),
                    AUDIT_TIMEOUT,
                    held.number,
                )
                for name, audit in held.audits.items()
            }
        results = {name: call.result() for name, call in calls.items() if not call.exception()}
        held.take_audits({n: _raw(res) for n, res in results.items() if res.status.code is Code.OK})

    def _deliver(
        self, notices: Mapping[str, Notice], pattern: EvaluateIns | None, evaluators: set[str]
    ) -> set[str]:
        """Send the closing messages, and return the silos that answered."""
        final = _parameters(self.federation.final_model)
        calls: dict[str, Future[Any]] = {}
        with ThreadPoolExecutor() as pool:
            for name in notices.keys() & self._proxies.keys():
                proxy, notice = self._proxies[name], notices[name]
                entitled = notice.cargo is Cargo.FINAL
                if self.federation.accounts[name].answers_offers:
                    ins = _fit_ins(FitIns(final, {}) if entitled else None, Dispatch(notice))
                    calls[name] = pool.submit(proxy.fit, ins, DELIVERY_TIMEOUT, notice.round)
                elif entitled and pattern and name not in evaluators:
                    model = EvaluateIns(final, pattern.config)
                    calls[name] = pool.submit(proxy.evaluate, model, DELIVERY_TIMEOUT, notice.round)
        return {
            name
            for name, call in calls.items()
            if call.exception() is None and call.result().status.code is Code.OK
        }


def _encoded(parameters: Parameters) -> dict[str, bytes]:
    return {str(index): tensor for index, tensor in enumerate(parameters.tensors)}


def _parameters(model: Model) -> Parameters:
    return ndarrays_to_parameters(list(model.values()))


def _fit_ins(meant: FitIns | None, dispatch: Dispatch) -> FitIns:
    notice = dispatch.notice
    config: dict[str, Scalar] = {NOTICE_KEY: notice.text()}
    if meant is None or notice.cargo is Cargo.NOTHING:
        return FitIns(Parameters([], NUMPY), config)
    if notice.effort != 1:
        config[EFFORT_KEY] = notice.effort
    return FitIns(
        _parameters(dispatch.model) if dispatch.model else meant.parameters,
        (dispatch.configs[CONFIG] if dispatch.configs else meant.config) | config,
    )


def _raw(result: FitRes) -> RawReply:
    metrics = dict(result.metrics)
    response = metrics.pop(RESPONSE_KEY, None)
    return RawReply(
        arrays=_encoded(result.parameters),
        examples=result.num_examples,
        metrics=metrics,
        response=response,
    )
