"""A silo's long-lived trainer: it keeps the model warm, and alone holds the data and the money.

What comes over the socket is the operator's. It may choose among the models and the amount of
work that the silo allows, and gets back an update, an answer to its offer, or a bare refusal.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from multiprocessing.connection import Listener
from pathlib import Path
from typing import Any

from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.typing import ClientAppCallable, Mod
from flwr.common.constant import ErrorCode
from google.protobuf.message import DecodeError

from fmfl_flower.app import client
from fmfl_flower.app.wire import Plan
from fmfl_flower.deploy import channel
from fmfl_flower.deploy.silo_settings import OPERATOR_KEY_FILE, SiloData, SiloSettings
from fmfl_flower.errors import FmflError
from fmfl_flower.federation.notices import EFFORT_KEY
from fmfl_flower.ledger.files import replace_file
from fmfl_flower.strategy.mod import notice_in, participation_mod
from fmfl_flower.training.jobs import steps_a_round

log = logging.getLogger("fmfl.trainer")


class Refusal(FmflError):
    """A reason that the operator may read. Any other error could quote the silo's data."""


@dataclass(frozen=True)
class Folders:
    settings: Path = Path("/settings")
    data: Path = Path("/data")
    state: Path = Path("/state")

    def plan_file(self, run: str) -> Path:
        """The plan gives meaning to the bare vectors that the silo bought in a run."""
        return self.state / "models" / run / "plan.json"


class SiloTrainer:
    def __init__(self, folders: Folders) -> None:
        self._folders = folders
        self._context: tuple[str, Context] | None = None  # of the latest run

    def answer(self, message: Message) -> Message:
        try:
            return self._answer(message)
        except Refusal as refusal:
            log.warning("Refused: %s", refusal)
            reason = str(refusal)
        except Exception as error:
            log.error("%s", error, exc_info=not isinstance(error, FmflError))
            reason = "the silo's trainer failed; its own log says why"
        return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=message)

    def _answer(self, message: Message) -> Message:
        folders = self._folders
        settings = SiloSettings.read(folders.settings)
        operator_key = (folders.settings / OPERATOR_KEY_FILE).read_text().strip()
        notice = notice_in(message)
        if notice is None or notice.operator_key != operator_key:
            raise Refusal("this run is not under the operator key that the silo was given")
        log.info("Round %d: sent %s", notice.round, notice.cargo)
        if self._context is None or self._context[0] != notice.run:
            self._context = notice.run, Context(0, 0, {}, RecordDict(), {})
        mods: list[Mod] = [
            _without_simulated_faults,
            *_cheats(settings),
            participation_mod(
                folder=folders.state, operator_key=operator_key, **settings.participation
            ),
        ]
        # Training alone is no round: nothing is bought with it, and nothing offered.
        app = ClientApp(mods=mods if client.rounds_alone(message) is None else [])
        app.train()(partial(self._train, settings, notice.run))
        return app(message, self._context[1])

    def _train(self, own: SiloSettings, run: str, message: Message, context: Context) -> Message:
        plan = client.plan_of(message)
        if plan.model.name not in own.models:
            raise Refusal(f"the model {plan.model.name!r} is not one that the silo allows")
        site = _site(run, plan, own.data, self._folders.data, own.device)
        config: Any = message.content.config_records["config"]
        train, alone = plan.train, client.rounds_alone(message)
        usual = steps_a_round(len(site.training), train) * min(len(site.training), train.batch_size)
        asked = usual * (config.get(EFFORT_KEY, 1.0) if alone is None else alone)
        if not (0 <= asked <= own.max_examples and train.batch_size <= own.max_examples):
            raise Refusal("the round is more work than the silo allows")
        replace_file(self._folders.plan_file(run), plan.model_dump_json())
        worker = client.planned_trainer(plan, device=own.device)
        if alone is not None:
            return client.answer_alone(message, site=site, worker=worker)
        return client.train(message, site=site, worker=worker, forecasts=own.value is not None)


@lru_cache(maxsize=1)
def _site(run: str, plan: Plan, data: SiloData, folder: Path, device: str | None) -> client.Site:
    """Read the data once a run."""
    from fmfl_flower.training.corpus import load_corpus

    corpus = load_corpus(data.inside(folder), task=plan.task).without_test()
    print(corpus.inventory, flush=True)  # to the silo's own log, which the operator cannot read
    trainer = client.planned_trainer(plan, device=device)
    return client.prepare_site("silo", corpus.train, trainer, seed=0)


def _without_simulated_faults(
    message: Message, context: Context, call_next: ClientAppCallable
) -> Message:
    """The operator must not be able to make an honest silo train on wrong labels."""
    for record in message.content.config_records.values():
        record.pop("fmfl-flip-labels", None)
    return call_next(message, context)


def _cheats(settings: SiloSettings) -> list[Mod]:
    if settings.behaviour is None:
        return []
    from fmfl_flower.simulation.behaviours import behaviour_mod

    return [behaviour_mod(settings.behaviour, rounds=12, seed=0)]


def serve(listener: Listener, trainer: SiloTrainer) -> None:
    """Answer one message at a time, so that the budget is never spent twice."""
    while True:
        with listener.accept() as connection:
            try:
                channel.send(connection, trainer.answer(channel.receive(connection)))
            except (EOFError, OSError, DecodeError, ValueError, TypeError) as error:
                log.warning("Dropped a connection: %r", error)


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    with suppress(FileNotFoundError):
        channel.SOCKET.unlink()
    with Listener(str(channel.SOCKET), backlog=8) as listener:
        import fmfl_flower.training.trainer  # noqa: F401  (slow, so not left to the first message)

        log.info("Ready")
        serve(listener, SiloTrainer(Folders()))


if __name__ == "__main__":
    main()
