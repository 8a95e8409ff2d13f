"""The trainer with a real model, behind the relay and a real socket."""

import subprocess
import sys
import threading
from multiprocessing.connection import Client, Listener

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.supercore.task_identity import TaskIdentity

from fmfl_flower.app.client import planned_trainer
from fmfl_flower.app.wire import PLAN, RATE_SCALE, ROUND, Plan, pack, unpack
from fmfl_flower.deploy import check
from fmfl_flower.deploy.demo import MODEL, write_digits
from fmfl_flower.deploy.relay import relay
from fmfl_flower.deploy.silo_settings import SiloSettings
from fmfl_flower.deploy.trainer import Folders, SiloTrainer, serve
from fmfl_flower.errors import FmflError
from fmfl_flower.federation.notices import NOTICE_KEY, RESPONSE_KEY, Cargo, Notice, Response
from fmfl_flower.ledger.receipts import acceptance_holds
from fmfl_flower.ledger.records import Offer
from fmfl_flower.training.settings import ModelSettings, TrainSettings
from fmfl_flower.training.task import TaskSpec

OPERATOR = "ab" * 32
OFFER = Offer(round=2, price=600)
USUAL_PLAN = Plan(
    task=TaskSpec(kind="image-classification", classes=tuple("0123456789"), image_size=8),
    model=ModelSettings(name=MODEL, resolution=28),
    train=TrainSettings(steps=2, rate=0.01),
)


class Silo:
    def __init__(self, root, data):
        self.folders = Folders(settings=root, data=data, state=root / "state")
        self.socket = root / "socket"
        (root / "operator.pub").write_text(OPERATOR + "\n")
        self.set("")

    def set(self, text):
        (self.folders.settings / "silo.toml").write_text(f'models = ["{MODEL}"]\n{text}')

    def listen(self, *, dropping=0):
        listener = Listener(str(self.socket))

        def work():
            for _ in range(dropping):
                listener.accept().close()
            serve(listener, SiloTrainer(self.folders))

        threading.Thread(target=work, daemon=True).start()
        return self

    def send(self, plan=USUAL_PLAN, *, run="first", operator=OPERATOR, config=None, patience=5):
        notice = Notice(
            run=run, operator_key=operator, silo="lab", round=1, cargo=Cargo.START, offer=OFFER
        )
        ours = {PLAN: plan.model_dump_json(), ROUND: 1, RATE_SCALE: 1.0}
        record = ConfigRecord({**ours, NOTICE_KEY: notice.model_dump_json(), **(config or {})})
        content = RecordDict({"arrays": pack(start()), "config": record})
        return relay(Message(content, 2, "train"), self.socket, patience=patience)


def start():
    return planned_trainer(USUAL_PLAN, device=None).initial_adapter(0)


def answer_in(reply):
    [text] = [r[RESPONSE_KEY] for r in reply.content.config_records.values() if RESPONSE_KEY in r]
    return Response.model_validate_json(text).answer


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("digits")
    write_digits(folder, share=1)
    return folder


@pytest.fixture
def silo(tmp_path_factory, digits):
    TaskIdentity.task_id, TaskIdentity.run_id, TaskIdentity.node_id = 1, 1, 1
    return Silo(tmp_path_factory.mktemp("silo"), digits)  # a socket's path has to be short


def test_it_trains_but_accepts_no_price_until_a_budget_is_set(silo):
    reply = silo.listen().send()
    assert not np.array_equal(unpack(reply.content["arrays"]), start())
    assert not answer_in(reply).accept

    silo.set("budget = 10")
    answer = answer_in(silo.send())

    assert answer.accept
    assert acceptance_holds(answer.key, answer.signature, run="first", silo="lab", offer=OFFER)


def test_a_new_run_does_not_renew_the_budget(silo):
    silo.listen().set("budget = 10")

    assert [answer_in(silo.send(run=run)).accept for run in ("first", "second")] == [True, False]


def test_the_silo_decides_the_operator_the_model_and_the_work(silo):
    silo.listen().set("max_examples = 100")
    other_model = USUAL_PLAN.model_copy(update={"model": ModelSettings(name="/data")})
    longer = USUAL_PLAN.model_copy(update={"train": TrainSettings(epochs=1)})

    assert "operator key" in silo.send(operator="cd" * 32).error.reason
    assert "not one that the silo allows" in silo.send(other_model).error.reason
    assert "more work" in silo.send(longer).error.reason
    assert "more work" in silo.send(config={"fmfl-effort": 7.0}).error.reason
    assert "more work" in silo.send(config={"fmfl-effort": float("nan")}).error.reason
    assert silo.send().has_content()


def test_the_operator_cannot_make_a_silo_cheat(silo):
    replies = [silo.listen().send(), silo.send(config={"fmfl-flip-labels": True})]

    assert np.array_equal(*(unpack(reply.content["arrays"]) for reply in replies))


def test_a_fault_in_the_data_is_told_to_the_silo_and_not_to_the_operator(silo, caplog):
    fewer = USUAL_PLAN.task.model_copy(update={"classes": tuple("012345678")})

    reply = silo.listen().send(USUAL_PLAN.model_copy(update={"task": fewer}))

    assert reply.error.reason == "the silo's trainer failed; its own log says why"
    assert "9" in caplog.text


def test_it_outlives_what_is_no_message(silo):
    silo.listen()
    for garbage in (b"", b"\xff" * 100):
        with Client(str(silo.socket)) as connection:
            connection.send_bytes(garbage)

    assert silo.send().has_content()


def test_the_relay_asks_again_once_and_then_gives_up(silo):
    assert "not running" in silo.send(patience=0.1).error.reason

    silo.listen(dropping=3)

    assert "not running" in silo.send().error.reason
    assert silo.send().has_content()


def test_the_relay_loads_nothing_heavy():
    code = "import sys, fmfl_flower.deploy.relay; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())

    assert not loaded & {"torch", "transformers", "sklearn", "fmfl_flower.ledger"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("budjet = 5", "Did you mean budget"),
        ("budget = true", "budget must be a number"),
        ('budget = "1.000"', "budget must be a number"),
        ("budget = inf", "budget"),
        ("[data]\nbudget = 5", "Did you mean budget"),
        ("budget = 1,5", "not valid TOML"),
    ],
)
def test_a_doubtful_setting_is_named(silo, text, message):
    silo.set(text)

    with pytest.raises(FmflError, match=message):
        SiloSettings.read(silo.folders.settings)


@pytest.mark.parametrize(
    ("models", "fault"), [("[]", "lists no models"), ('["/models/absent"]', "a copy in models/")]
)
def test_the_check_finds_a_silo_that_has_no_model_to_train(tmp_path, models, fault):
    (tmp_path / "silo.toml").write_text(f"models = {models}")
    (tmp_path / check.TASK_FILE).write_text(USUAL_PLAN.task.model_dump_json())

    with pytest.raises(FmflError, match=fault):
        check.model(Folders(settings=tmp_path))


def test_a_clock_may_be_far_behind_but_hardly_ahead():
    assert check.judge_clock(ahead=-200) == "200 s behind the operator's"
    for ahead in (6, -400):
        with pytest.raises(FmflError, match="synchronisation"):
            check.judge_clock(ahead=ahead)
