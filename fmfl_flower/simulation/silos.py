"""The ClientApp of simulated silos: the real train handler, under a behaviour and the silo's rule.

It also answers the simulation's own queries, which no mechanism sees: who a node is, and what
it remembers, so that a resumed run finds the silos as they were.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.serde import recorddict_from_proto, recorddict_to_proto
from flwr.proto.recorddict_pb2 import RecordDict as ProtoRecordDict

from fmfl_flower import participation_mod
from fmfl_flower.app import client
from fmfl_flower.app.wire import Plan
from fmfl_flower.simulation.behaviours import behaviour_mod
from fmfl_flower.simulation.cohort import Cohort, Member
from fmfl_flower.training.jobs import Worker

if TYPE_CHECKING:
    from fmfl_flower.training.trainer import Trainer

Handler = Callable[[Message, Context], Message]

QUERY = "simulation"
FAULT = "fmfl.fault"


class Silos:
    """The silos that one process plays. Each one's data is decoded when it first trains."""

    def __init__(
        self,
        cohort: Cohort,
        trainer_for: Callable[[Plan], "Trainer"],
        worker: Worker | None = None,
    ) -> None:
        self._cohort = cohort
        self._trainer_for = trainer_for
        self._worker = worker
        self._sites: dict[str, client.Site] = {}
        settings = cohort.settings
        self._weighs_offers = not settings.participation.forced and settings.mechanism.kind.gated
        self._handlers = [self._handler(member) for member in cohort.members]

    def handle(self, message: Message, context: Context) -> Message:
        place = int(context.node_config["partition-id"])
        if client.rounds_alone(message) is None:
            return self._handlers[place](message, context)
        # What a silo's data is worth alone does not depend on how it behaves in the federation.
        trainer = self._trainer_for(client.plan_of(message))
        site = self.site(self._cohort.members[place], trainer)
        return client.answer_alone(message, site=site, worker=self._worker or trainer)

    def site(self, member: Member, trainer: "Trainer") -> client.Site:
        if member.name not in self._sites:
            rows, seed = self._cohort.corpus.train.select(member.rows), self._cohort.settings.seed
            self._sites[member.name] = client.prepare_site(member.name, rows, trainer, seed=seed)
        return self._sites[member.name]

    def _handler(self, member: Member) -> Handler:
        settings = self._cohort.settings
        seed = client.seed_from(settings.seed, member.name)
        behave = behaviour_mod(member.behaviour, rounds=settings.rounds, seed=seed)
        rule: dict[str, Any] = {}
        if self._weighs_offers:
            rule = {kind: member.types[kind] for kind in ("value", "compute_cost", "link_cost")}
            rule |= settings.participation.model_dump(include={"price_limit", "budget"})
            rule |= settings.participation.own(member.name)
        participate = participation_mod(
            **rule, size=client.training_size(len(member.rows)), declared=dict(member.types)
        )

        def weigh_and_train(message: Message, context: Context) -> Message:
            return participate(message, context, partial(self._train, member))

        return lambda message, context: behave(message, context, weigh_and_train)

    def _train(self, member: Member, message: Message, context: Context) -> Message:
        trainer = self._trainer_for(client.plan_of(message))
        return client.train(
            message,
            site=self.site(member, trainer),
            worker=self._worker or trainer,
            forecasts=self._weighs_offers,
        )


def silo_app(silos_for: Callable[[Context], Silos], facts: Callable[[], dict] = dict) -> ClientApp:
    """Return the ClientApp. `facts` about its machine go into the answer to a roll call."""
    app = ClientApp()

    @app.train()
    def train(message: Message, context: Context) -> Message:
        try:
            return silos_for(context).handle(message, context)
        except Exception as error:
            # Flower would pass this on as a missing reply, and an honest silo would be blamed.
            context.state[FAULT] = ConfigRecord({"text": f"{type(error).__name__}: {error}"})
            raise

    @app.query("roll_call")
    def roll_call(message: Message, context: Context) -> Message:
        return _reply(message, {**context.node_config, **facts()})

    @app.query("save")
    def save(message: Message, context: Context) -> Message:
        if FAULT in context.state:
            return _reply(message, {"fault": context.state[FAULT]["text"]})
        return _reply(message, {"state": recorddict_to_proto(context.state).SerializeToString()})

    @app.query("restore")
    def restore(message: Message, context: Context) -> Message:
        saved = ProtoRecordDict.FromString(message.content.config_records[QUERY]["state"])
        context.state = recorddict_from_proto(saved)
        return _reply(message, {})

    return app


def _reply(message: Message, answer: dict[str, Any]) -> Message:
    return Message(RecordDict({QUERY: ConfigRecord(answer)}), reply_to=message)
