"""The client mod: one line gives any ClientApp a price limit, a budget and receipts."""

import math
from functools import partial
from logging import INFO
from typing import Any, overload

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp.typing import ClientAppCallable, Mod
from flwr.common import Code, FitRes, Parameters, Status, log

from fmfl_flower.federation.member import Member, Purse
from fmfl_flower.federation.notices import NOTICE_KEY, RESPONSE_KEY, Cargo, Notice, Response
from fmfl_flower.mechanism.participation import Participation
from fmfl_flower.strategy.arrays import NUMPY, OUR_RECORD, encoded_arrays, to_model
from fmfl_flower.strategy.internals import LEGACY_CONFIG, LEGACY_METRICS, fitres_to_recorddict
from fmfl_flower.terminal import printable

NODE_CONFIG_PREFIX = "fmfl-"
HELD_OUT_LOSS = "held-out-loss"
EVALUATION_LOSSES = (HELD_OUT_LOSS, "eval_loss", "eval-loss", "loss")
EXAMPLE_COUNTS = ("num-examples", "num_examples")


@overload
def participation_mod(
    message: Message, context: Context, call_next: ClientAppCallable, /
) -> Message: ...


@overload
def participation_mod(**settings: Any) -> Mod: ...


def participation_mod(*call: Any, **settings: Any) -> Message | Mod:
    """Answer the server's offers by this silo's own rule, under either of Flower's APIs.

    Use it as `mods=[participation_mod(budget=200, price_limit=8)]`, with any field of
    `Participation`, or bare. Either way, a node's own config has the last word:
    `--node-config "fmfl-budget=150"`.
    """
    mod = partial(_participate, Participation(**settings))
    return mod(*call) if call else mod


def notice_in(message: Message) -> Notice | None:
    for record in message.content.config_records.values():
        if isinstance(text := record.get(NOTICE_KEY), str):
            return Notice.model_validate_json(text)
    return None


def respond_in(reply: Message, response: Response) -> None:
    records = reply.content.config_records
    name = next((name for name in LEGACY_METRICS if name in records), OUR_RECORD)
    text = response.model_dump_json(exclude_defaults=True)  # so that an earlier release reads it
    reply.content[name] = ConfigRecord({**records.get(name, {}), RESPONSE_KEY: text})


def _participate(
    settings: Participation, message: Message, context: Context, call_next: ClientAppCallable
) -> Message:
    settings = _with_node_config(settings, context)
    purse = _load_purse(settings, context)
    notice, evaluating = notice_in(message), message.metadata.message_type.startswith("evaluate")
    if notice is None:
        reply = call_next(message, context)
        if reply.has_content() and evaluating:
            purse.loss = _figure(reply, EVALUATION_LOSSES)
            _save_purse(purse, settings, context)
        return reply

    member = Member(settings, purse, notice)
    if quote := member.first_quote():
        log(INFO, "fmfl: in this run, %s.", printable(quote))
    if settings.folder and notice.cargo in (Cargo.CURRENT, Cargo.FINAL):
        records = message.content.array_records
        member.keep(to_model(encoded_arrays(records[notice.record or next(iter(records))])))
    if notice.cargo in (Cargo.NOTHING, Cargo.FINAL):
        reply = _empty_reply(message)
    else:
        reply = call_next(message, context)
        if reply.has_error():
            return reply
        if not evaluating:
            purse.size = _figure(reply, EXAMPLE_COUNTS) or purse.size
        member.note_loss(_take_held_out_loss(reply))
    response = member.respond()
    _save_purse(purse, settings, context)
    respond_in(reply, response)
    return reply


def _with_node_config(settings: Participation, context: Context) -> Participation:
    own = {
        key.removeprefix(NODE_CONFIG_PREFIX).replace("-", "_"): value
        for key, value in context.node_config.items()
        if key.startswith(NODE_CONFIG_PREFIX)
    }
    return Participation.model_validate(dict(settings) | own) if own else settings


def _load_purse(settings: Participation, context: Context) -> Purse:
    if settings.folder:
        return Purse.load(settings.folder)
    kept = context.state.config_records.get(OUR_RECORD)
    return Purse.model_validate_json(str(kept["purse"])) if kept else Purse()


def _save_purse(purse: Purse, settings: Participation, context: Context) -> None:
    if settings.folder:
        purse.save(settings.folder)
    else:
        context.state[OUR_RECORD] = ConfigRecord({"purse": purse.model_dump_json()})


def _empty_reply(message: Message) -> Message:
    if LEGACY_CONFIG not in message.content:
        return Message(RecordDict(), reply_to=message)
    result = FitRes(Status(Code.OK, "answered"), Parameters([], NUMPY), num_examples=0, metrics={})
    return Message(fitres_to_recorddict(result, keep_input=False), reply_to=message)


def _records(reply: Message) -> list[MetricRecord | ConfigRecord]:
    return [*reply.content.metric_records.values(), *reply.content.config_records.values()]


def _figure(reply: Message, keys: tuple[str, ...]) -> float | None:
    values = (record.get(key) for key in keys for record in _records(reply))
    return next((v for v in values if isinstance(v, int | float) and math.isfinite(v)), None)


def _take_held_out_loss(reply: Message) -> float | None:
    """Remove it from the reply: it would show the operator what the model is worth to this silo."""
    loss = _figure(reply, (HELD_OUT_LOSS,))
    for record in _records(reply):
        record.pop(HELD_OUT_LOSS, None)
    return loss
