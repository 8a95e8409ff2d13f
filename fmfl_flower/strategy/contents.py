"""The content of Message API messages: what goes out with a notice, and what comes back."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Mapping
from typing import TypeVar

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict

from fmfl_flower.federation.accounts import Configs
from fmfl_flower.federation.checkpoint import as_at_the_start
from fmfl_flower.federation.models import Model
from fmfl_flower.federation.notices import EFFORT_KEY, NOTICE_KEY, RESPONSE_KEY, Notice
from fmfl_flower.federation.replies import Malformed, RawReply, SoundReply
from fmfl_flower.federation.rounds import Dispatch
from fmfl_flower.strategy.arrays import (
    OUR_RECORD,
    encoded_arrays,
    in_place_of,
    reply_record,
    to_model,
    to_record,
)
from fmfl_flower.strategy.internals import KEY_CLIPPING_NORM, make_message

USUAL_WEIGHT_KEY = "num-examples"
USUAL_MODEL_RECORDS = ("arrays", "model", "weights", "parameters")
Key = TypeVar("Key", bound=Hashable)


def configs_of(content: RecordDict) -> Configs:
    return {name: dict(record) for name, record in content.config_records.items()}


def notice_content(notice: Notice) -> RecordDict:
    return RecordDict({OUR_RECORD: ConfigRecord({NOTICE_KEY: notice.text()})})


def model_record(
    content: RecordDict, model: ArrayRecord | None, usual: str | None = None
) -> str | None:
    """Return the name of the array record that holds the model, wherever it stands.

    That is `model` itself, or else the record with most of its arrays. Names settle a tie.
    """
    records = content.array_records
    if len(records) < 2 or model is None:
        return next(iter(records), None)
    shapes = {key: tuple(array.shape) for key, array in model.items()}
    names = (usual, *USUAL_MODEL_RECORDS)

    def likeness(name: str) -> tuple[bool, int, int, bool]:
        record = records[name]
        fitting = sum(shapes.get(key) == tuple(array.shape) for key, array in record.items())
        rank = names.index(name) if name in names else len(names)
        return record is model, fitting, -rank, encoded_arrays(record) == encoded_arrays(model)

    return max(records, key=likeness)


def with_model(content: RecordDict, name: str | None, model: Model, current: Model) -> RecordDict:
    """Return the content with `model` in the record `name`, and nothing else of `current`."""
    records = dict(content)
    for other, record in content.array_records.items():
        try:
            arrays = to_model(encoded_arrays(record))
        except Malformed:
            continue
        if other == name:
            records[other] = to_record(in_place_of(arrays, model, current))
        elif (stand_in := as_at_the_start(arrays, current=current, start=model)) is not arrays:
            records[other] = to_record(stand_in)
    return RecordDict(records)


def outgoing_content(
    content: RecordDict, name: str | None, dispatch: Dispatch, current: Model
) -> RecordDict:
    """Return a fresh content for one node, since Flower's strategies share one among all."""
    records = dict(
        with_model(content, name, dispatch.model, current) if dispatch.model else content
    )
    notice, configs = dispatch.notice, configs_of(content) | (dispatch.configs or {})
    if notice.effort != 1:
        configs = {key: values | {EFFORT_KEY: notice.effort} for key, values in configs.items()}
    if name != next(iter(content.array_records), None):
        notice = notice.model_copy(update={"record": name})
    # Flower's clipping mods refuse a second config record.
    host = next((key for key, values in configs.items() if KEY_CLIPPING_NORM in values), OUR_RECORD)
    configs[host] = configs.get(host, {}) | {NOTICE_KEY: notice.text()}
    return RecordDict(records | {key: ConfigRecord(values) for key, values in configs.items()})


class Inbox:
    """A round's replies by silo, and apart from them the error replies.

    `model` tells the model's record from further ones, and `usual` is the name that it was sent in.
    """

    def __init__(
        self,
        replies: Iterable[Message],
        names: Mapping[int, str],
        weight_key: str | None,
        *,
        with_arrays: bool,
        model: ArrayRecord | None = None,
        usual: str | None = None,
    ) -> None:
        self._weight_key = weight_key or USUAL_WEIGHT_KEY
        # A strategy that names no weight key does not need the count.
        self._default_count = None if weight_key else 1
        self._messages: dict[str, Message] = {}
        self._main: dict[str, tuple[str | None, str | None]] = {}  # its array and metric record
        self.errors: list[Message] = []
        raw: dict[str, RawReply] = {}
        for reply in replies:
            name = names.get(reply.metadata.src_node_id)
            if reply.has_error():
                self.errors.append(reply)
            elif name in raw:
                raw[name] = RawReply(fault="it came twice")
            elif name is not None:
                arrays = model_record(reply.content, model, usual) if with_arrays else None
                self._main[name] = arrays, self._counting_record(reply.content)
                self._messages[name] = reply
                raw[name] = self._read(reply.content, *self._main[name])
        self.raw = dict(sorted(raw.items()))

    def tidy(self, sound: Mapping[str, SoundReply]) -> list[Message]:
        """Return the sound replies as messages that agree in their records' names and order."""
        usual = _commonest([self._main[name] for name in sound])
        contents = {name: self._tidied(name, reply, usual) for name, reply in sound.items()}
        order = _commonest([tuple(content) for content in contents.values()]) or ()
        return [
            make_message(
                self._messages[name].metadata,
                RecordDict({key: content[key] for key in order if key in content} | content),
            )
            for name, content in contents.items()
        ]

    def _tidied(self, name: str, reply: SoundReply, usual: tuple | None) -> dict:
        content, main = self._messages[name].content, self._main[name]
        count = {self._weight_key: reply.examples} if reply.count_is_cut else {}
        records: dict = {}
        for key, record in content.items():
            if key in main:
                place = main.index(key)
                agreed = usual[place] if usual and usual[place] not in (None, *content) else key
                made = MetricRecord({**reply.metrics, **count}) if place else reply_record(reply)
                records[agreed] = made
            elif key != OUR_RECORD:
                records[key] = record
        return records

    def _counting_record(self, content: RecordDict) -> str | None:
        records = content.metric_records
        return max(records, key=lambda name: self._weight_key in records[name], default=None)

    def _read(self, content: RecordDict, arrays: str | None, counting: str | None) -> RawReply:
        ours = content.config_records.get(OUR_RECORD)
        metrics = {} if counting is None else dict(content.metric_records[counting])
        records = {name: encoded_arrays(record) for name, record in content.array_records.items()}
        records |= {name: {} for name in content.metric_records if name != counting}
        return RawReply(
            arrays={} if arrays is None else records.pop(arrays),
            examples=metrics.get(self._weight_key, self._default_count),
            metrics=metrics,
            further=records,
            response=ours.get(RESPONSE_KEY) if ours else None,
        )


def _commonest(keys: Collection[Key]) -> Key | None:
    return Counter(keys).most_common(1)[0][0] if keys else None
