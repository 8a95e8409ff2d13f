"""What the federation's model is worth: its test scores, beside those of the alternatives."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType, RecordDict
from flwr.serverapp import Grid

from fmfl_flower.app import metrics
from fmfl_flower.app.alone import WHITENING_ROWS, train_alone
from fmfl_flower.app.client import seed_from
from fmfl_flower.app.scoring import Scorer
from fmfl_flower.app.wire import ALONE, PLAN, Plan, pack
from fmfl_flower.federation.core import Federation
from fmfl_flower.federation.notices import Cargo
from fmfl_flower.federation.replies import check_replies
from fmfl_flower.federation.turns import finite
from fmfl_flower.ledger.outcome import Outcome, SampleAnswer
from fmfl_flower.strategy.contents import Inbox, notice_content
from fmfl_flower.training.answers import answer_lengths
from fmfl_flower.training.jobs import Vector, steps_a_round
from fmfl_flower.training.settings import TrainSettings

if TYPE_CHECKING:
    from fmfl_flower.training.corpus import Rows
    from fmfl_flower.training.trainer import Trainer

# The default run's length, which is long enough for a model trained alone.
FAIR_ROUNDS = 24
# A short trial run must not end in a long comparison.
MOST_TIMES_THE_RUN = 2
SHORT_ANSWER_TOKENS = 16
SAMPLE_ANSWERS = 3
CUT_SHORT = (
    "This run was short, and so was each silo's training alone. With more time, a silo could do "
    "better alone than its score here shows."
)


def rounds_alone(rows: float, train: TrainSettings, *, completed: int) -> tuple[float, bool]:
    """Return how many rounds' work a model trained alone gets, and whether that is enough.

    It gets the steps that its rows had in the run, and if it can, those of a default run.
    """
    default = steps_a_round(rows, TrainSettings(batch_size=train.batch_size))
    fair = FAIR_ROUNDS * default / steps_a_round(rows, train)
    rounds = float(np.clip(fair, completed, MOST_TIMES_THE_RUN * completed))
    return rounds, rounds >= fair


class Comparison:
    """Gathers the scores of a run's `Outcome`."""

    def __init__(self, test: Scorer, trainer: "Trainer", plan: Plan, *, untuned: Vector) -> None:
        self._test, self._trainer, self._plan = test, trainer, plan
        self._untuned = untuned
        self._found: dict[str, Any] = {}
        self._notes: list[str] = []

    def add_final(self, adapter: Vector) -> None:
        labels, classes = self._test.shard.labels, self._plan.task.classes
        self._found["metrics"] = self._scores(adapter)
        if labels is None:
            self._found |= {"headline": "loss", "samples": self._samples(adapter)}
            return
        logits = self._test.logits(adapter)
        self._found |= {
            "headline": "f1_macro" if metrics.is_unbalanced(labels) else "accuracy",
            "recall": metrics.recall_by_class(logits, labels, classes),
            "confusion": metrics.confusion(logits, labels, classes),
        }

    def add_earlier(self, adapter: Vector) -> None:
        self._found["earlier"] = self._scores(adapter)

    def add_pooled(self, rows: "Rows", federation: Federation) -> None:
        """Train on all the silos' rows, for as many steps as the silos had between them."""
        plan, seed = self._plan, seed_from(self._plan.seed, "pooled")
        sizes = (account.size or 1 for account in federation.accounts.values())
        steps = federation.memory.completed * sum(steps_a_round(n, plan.train) for n in sizes)
        sample = np.random.default_rng(seed).permutation(len(rows))[:WHITENING_ROWS]
        adapter = train_alone(
            self._untuned,
            self._trainer.prepare(rows),
            sample=self._trainer.prepare(rows.select(sample)),
            worker=self._trainer,
            settings=plan.train,
            rounds=steps / steps_a_round(len(rows), plan.train),
            seed=seed,
        )
        self._found["pooled"] = self._scores(adapter)

    def add_alone(
        self, grid: Grid, names: Mapping[int, str], federation: Federation, *, timeout: float
    ) -> None:
        """Ask each silo for a model of its own. It starts from the free, untuned checkpoint."""
        completed, messages = federation.memory.completed, []
        for node, name in names.items():
            size = federation.accounts[name].size or 1
            rounds, enough = rounds_alone(size, self._plan.train, completed=completed)
            if not enough and CUT_SHORT not in self._notes:
                self._notes.append(CUT_SHORT)
            config = ConfigRecord({PLAN: self._plan.model_dump_json(), ALONE: rounds})
            notice = federation.notice(name, completed, Cargo.START)
            content = {"arrays": pack(self._untuned), "config": config, **notice_content(notice)}
            messages.append(Message(RecordDict(content), node, MessageType.TRAIN))
        replies = grid.send_and_receive(messages, timeout=timeout)
        inbox = Inbox(replies, names, None, with_arrays=True)
        sound, _ = check_replies(inbox.raw, federation.layout.shapes)
        self._found["alone"] = {name: self._scores(sound[name].model["adapter"]) for name in sound}

    def outcome(self, *, round_number: int, notes: list[str]) -> Outcome:
        return Outcome(
            round=round_number,
            test_rows=len(self._test.shard),
            untuned=self._scores(self._untuned),
            notes=(*notes, *self._notes),
            **self._found,
        )

    def _scores(self, adapter: Vector) -> dict[str, float]:
        shard = self._test.shard
        if shard.labels is not None:
            return finite(metrics.all_scores(self._test.logits(adapter), shard.labels))
        score = self._test.score(adapter)
        short = answer_lengths(shard, np.arange(len(shard))).mean() <= SHORT_ANSWER_TOKENS
        return finite({"loss": score.loss, "exact_match": score.exact_match if short else None})

    def _samples(self, adapter: Vector) -> list[SampleAnswer]:
        shard = self._test.shard
        rows = np.unique(np.linspace(0, len(shard) - 1, SAMPLE_ANSWERS).astype(int)).tolist()
        samples = []
        for row in rows:
            [[(_, turns)]] = self._test.rows.select([row]).blocks()
            prompt = next((turn["content"] for turn in turns if turn["role"] == "user"), "")
            expected, before = self._trainer.answer(self._untuned, shard, row)
            _, after = self._trainer.answer(adapter, shard, row)
            samples.append(
                SampleAnswer(prompt=prompt, expected=expected, before=before, after=after)
            )
        return samples
