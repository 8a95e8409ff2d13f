"""The content of Message API messages: what goes out with a notice, and what comes back."""

from collections import Counter
from collections.abc import Iterable, Mapping

from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.app.message.message import make_message

from fmfl_flower.federation.accounts import Configs
from fmfl_flower.federation.models import Model
from fmfl_flower.federation.notices import EFFORT_KEY, NOTICE_KEY, RESPONSE_KEY, Notice
from fmfl_flower.federation.replies import RawReply, SoundReply
from fmfl_flower.federation.rounds import Dispatch
from fmfl_flower.strategy.arrays import OUR_RECORD, encoded_arrays, reply_record, to_record

USUAL_WEIGHT_KEY = "num-examples"


def configs_of(content: RecordDict) -> Configs:
    return {name: dict(record) for name, record in content.config_records.items()}


def notice_content(notice: Notice) -> RecordDict:
    return RecordDict({OUR_RECORD: ConfigRecord({NOTICE_KEY: notice.text()})})


def with_model(content: RecordDict, model: Model) -> RecordDict:
    """Return the content with `model` in place of the current one.

    A further record shaped like the model, such as a control variate, would give progress away,
    and is left out.
    """
    shapes = [array.shape for array in model.values()]
    alike = [
        name
        for name, record in content.array_records.items()
        if [tuple(array.shape) for array in record.values()] == shapes
    ]
    records = {name: record for name, record in content.items() if name not in alike}
    return RecordDict({alike[0] if alike else "arrays": to_record(model), **records})


def outgoing_content(content: RecordDict, dispatch: Dispatch) -> RecordDict:
    """Return a fresh content for one node, since Flower's strategies share one among all."""
    records = dict(with_model(content, dispatch.model) if dispatch.model else content)
    configs = dispatch.configs or {}
    if dispatch.notice.effort != 1:
        effort = {EFFORT_KEY: dispatch.notice.effort}
        configs = {name: values | effort for name, values in configs_of(content).items()}
    records |= {name: ConfigRecord(values) for name, values in configs.items()}
    return RecordDict({**records, **notice_content(dispatch.notice)})


class Inbox:
    """A round's replies by silo. An error reply counts as none."""

    def __init__(
        self,
        replies: Iterable[Message],
        names: Mapping[int, str],
        weight_key: str | None,
        *,
        with_arrays: bool,
    ) -> None:
        self._weight_key = weight_key
        self._with_arrays = with_arrays
        self._messages: dict[str, Message] = {}
        raw: dict[str, RawReply] = {}
        for reply in replies:
            name = names.get(reply.metadata.src_node_id)
            if name is not None and reply.has_content():
                twice = name in raw
                raw[name] = RawReply(fault="it came twice") if twice else self._read(reply.content)
                self._messages[name] = reply
        self.raw = dict(sorted(raw.items()))

    def tidy(self, sound: Mapping[str, SoundReply]) -> list[Message]:
        """Return the sound replies as messages that agree in their records' names."""
        contents = [self._messages[name].content for name in sound]
        arrays_key = _commonest(key for c in contents for key in c.array_records)
        metrics_key = _commonest(key for c in contents for key in c.metric_records)
        weight_key = self._weight_key or USUAL_WEIGHT_KEY
        messages = []
        for (name, reply), content in zip(sound.items(), contents, strict=True):
            tidied = RecordDict(
                {k: v for k, v in content.config_records.items() if k != OUR_RECORD}
            )
            if metrics_key is not None:
                weight = {weight_key: reply.examples} if weight_key in reply.metrics else {}
                tidied[metrics_key] = MetricRecord({**reply.metrics, **weight})
            if arrays_key is not None and self._with_arrays:
                tidied[arrays_key] = reply_record(reply)
            messages.append(make_message(self._messages[name].metadata, tidied))
        return messages

    def _read(self, content: RecordDict) -> RawReply:
        ours = content.config_records.get(OUR_RECORD)
        response = ours.get(RESPONSE_KEY) if ours else None
        arrays = list(content.array_records.values()) if self._with_arrays else []
        metric_records = list(content.metric_records.values())
        for kind, records in (("array", arrays), ("metric", metric_records)):
            if len(records) > 1:
                return RawReply(response=response, fault=f"it has {len(records)} {kind} records")
        metrics = dict(metric_records[0]) if metric_records else {}
        # A strategy that names no weight key does not need the count.
        examples = metrics.get(
            self._weight_key or USUAL_WEIGHT_KEY, None if self._weight_key else 1
        )
        return RawReply(
            arrays=encoded_arrays(arrays[0]) if arrays else {},
            examples=examples,
            metrics=metrics,
            response=response,
        )


def _commonest(keys: Iterable[str]) -> str | None:
    counts = Counter(keys)
    return max(counts, key=counts.__getitem__, default=None)
