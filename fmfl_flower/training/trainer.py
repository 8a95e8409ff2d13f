"""One frozen model that trains, scores and saves any number of adapters."""

import gc
import logging
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fmfl_flower.errors import FmflError, gist
from fmfl_flower.training import aggregation, answers, proof, saving
from fmfl_flower.training.adapted import AdaptedModel
from fmfl_flower.training.backbone import choose_device, choose_dtype, loading
from fmfl_flower.training.engine import Engine, summed_loss
from fmfl_flower.training.export import CurrentNames
from fmfl_flower.training.jobs import Job, Score, Trained, Vector, count_steps
from fmfl_flower.training.layers import find_layers, trained_head
from fmfl_flower.training.layout import LORA_A, LORA_B
from fmfl_flower.training.local import Learner, train_together
from fmfl_flower.training.objective import IGNORED, Batch, Pick
from fmfl_flower.training.pretrained import load_objective
from fmfl_flower.training.revision import pin_revision
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.settings import ModelSettings, TrainSettings
from fmfl_flower.training.shard import Shard
from fmfl_flower.training.task import DEFAULT_MODELS, TaskSpec
from fmfl_flower.training.whitening import Whitening

log = logging.getLogger(__name__)

DEFAULT_RATES = {
    "image-classification": {"adamw": 2e-3, "sgd": 0.01},
    "text-classification": {"adamw": 5e-3, "sgd": 0.1},
    "instruction-tuning": {"adamw": 1e-3, "sgd": 0.1},
}
# Adapter numbers in training at one time. With optimiser state, about a gigabyte.
NUMBERS_AT_ONCE = 1 << 26
ROWS_SCORED_AT_ONCE = 32


class Trainer:
    """`rounds` is the length of the run, and decides only whether compiling pays.

    `model_settings` and `train_settings` hold the choices made where the user left them open.
    Some depend on the device, so a server sends them to its silos.
    """

    def __init__(
        self, model: ModelSettings, train: TrainSettings, task: TaskSpec, *, rounds: int = 1
    ) -> None:
        self.task, self._rounds = task, rounds
        self.device = choose_device(train.device)
        name = model.name or DEFAULT_MODELS[task.kind]
        model = model.model_copy(update={"name": name, "alpha": model.alpha or float(model.rank)})
        rate = train.rate or DEFAULT_RATES[task.kind][train.optimiser]
        self.train_settings = train.model_copy(update={"rate": rate})

        with loading(name):
            self.adapted = self._load(pin_revision(model))
        self._objective = self.adapted.objective
        self.model_settings = self._objective.settings
        self.layers, self.layout = self.adapted.layers, self.adapted.layout
        self._engine = Engine(self.adapted)
        self._lock = threading.Lock()

    def _load(self, model: ModelSettings) -> AdaptedModel:
        """Return the model on the fastest path that gives the stock model's output."""
        arguments = model, self.task, self.device, choose_dtype(self.device)
        objective, lacking = load_objective(*arguments)
        layers = find_layers(objective, lacking)
        self.trained_head = trained_head(objective, layers, lacking)
        reference = proof.Reference(objective, layers)
        self._outputs = reference.logits.shape[1]
        if not self.train_settings.fast_path:
            return proof.plain_path(objective, layers, reference)
        try:
            return proof.fast_path(objective, layers, reference)
        except proof.PathDiffers as error:
            fault = str(error)
        # Free the changed model first: two copies of a large one may not fit.
        del objective
        gc.collect()
        adapted = proof.plain_path(load_objective(*arguments)[0], layers, reference)
        message = "%s trains on plain transformers and PEFT, which is slower. On the fast path, %s."
        log.warning(message, model.name, fault)
        return adapted

    def prepare(self, rows: Rows) -> Shard:
        with self._lock:
            return self._objective.encode(rows)

    def initial_adapter(self, seed: int) -> Vector:
        """B and the head's last layer are zero, so all classes start equally likely.

        A is uniform within ±1/√inputs, as in PEFT, and so is any other layer of the head.
        Where only the last layer trains, those others are rotations, which lose nothing of the
        features. A head that the checkpoint has for these very classes is kept instead.
        """
        rng = np.random.default_rng(seed)
        adapter = np.zeros(self.layout.size, np.float32)
        zero = (LORA_B, ".bias", *(f".{last}.weight" for last in self.layers.output))
        for name, tensor in self.layout.unpack(adapter).items():
            if name in self.trained_head:
                tensor[:] = self.trained_head[name]
            elif f".{name}".endswith(zero):
                continue
            elif self.train_settings.head_rate and not name.endswith(LORA_A):
                left, _, right = np.linalg.svd(rng.normal(size=tensor.shape), full_matrices=False)
                tensor[:] = left @ right
            else:
                tensor[:] = rng.uniform(-1, 1, tensor.shape) / math.sqrt(tensor[0].size)
        return adapter

    def train(self, jobs: Sequence[Job]) -> list[Trained]:
        """Pass all of a round's jobs at once. Their order has no effect on any result."""
        settings = self.train_settings
        output = next(iter(self.layers.output), None)
        # Rounding depends on a silo's neighbours in a batch, so these must not depend on order.
        order = sorted(range(len(jobs)), key=lambda at: (jobs[at].seed, len(jobs[at].shard)))
        at_once = max(1, NUMBERS_AT_ONCE // self.layout.size)
        results: dict[int, Trained] = {}
        with self._working([job.adapter for job in jobs]):
            self._consider_compiling(jobs)
            for start in range(0, len(jobs), at_once):
                learners = {
                    at: Learner(jobs[at], settings, self.layout, output=output, device=self.device)
                    for at in order[start : start + at_once]
                }
                train_together(
                    list(learners.values()),
                    self._engine,
                    width=settings.batch_size,
                    outputs=self._outputs,
                )
                results |= {at: learner.result() for at, learner in learners.items()}
        return [results[at] for at in range(len(jobs))]

    def score(self, pairs: Sequence[tuple[Vector, Shard]]) -> list[Score]:
        """An empty shard scores a loss of 0 and no accuracy."""
        owners: list[int] = []
        sums = []
        chats: list[tuple[int, Pick, Tensor]] = []
        with self._working([adapter for adapter, _ in pairs]):
            for group, picks, adapters, batch in self._sweep(pairs):
                logits, targets = self._engine.logits(adapters, batch), batch.targets
                right, counted = logits.argmax(dim=2) == targets, targets != IGNORED
                parts = summed_loss(logits, targets), right.sum(dim=1), counted.sum(dim=1)
                sums.append(torch.stack(parts, dim=1))
                owners += group
                if not self.task.classes:
                    chats += zip(group, picks, right, strict=True)
        totals, exact = np.zeros((len(pairs), 3)), [0] * len(pairs)
        if sums:
            np.add.at(totals, owners, torch.cat(sums).cpu().numpy())
        for owner, pick, hits in chats:
            exact[owner] += answers.count_exact(hits.cpu().numpy(), answers.answer_lengths(*pick))
        return [
            Score(loss / max(1, count), right / count if count else None)
            if self.task.classes
            else Score(loss / max(1, count), None, matches / max(1, len(shard)))
            for (loss, right, count), matches, (_, shard) in zip(
                totals.tolist(), exact, pairs, strict=True
            )
        ]

    def answer(self, adapter: Vector, shard: Shard, row: int) -> tuple[str, str]:
        """Return a chat's first answer, and the beginning of the model's own."""
        objective: Any = self._objective
        tokenizer = objective.tokenizer

        def predict(chat: Shard) -> int:
            [(_, _, adapters, batch)] = self._sweep([(adapter, chat)])
            return int(self._engine.logits(adapters, batch)[0, 0].argmax())

        prompt, expected = answers.first_exchange(shard, row)
        ends = {tokenizer.eos_token_id, *set(expected[-2:]) & set(tokenizer.all_special_ids)}
        with self._working([adapter]):
            own = answers.greedy_answer(prompt, predict, ends=ends, room=objective.limit)
        texts = tokenizer.decode([expected, own], skip_special_tokens=True)
        return texts[0].strip(), texts[1].strip()

    def logits(self, adapter: Vector, shard: Shard) -> NDArray[np.float32]:
        """(rows, classes), for a task with classes."""
        if not self.task.classes:
            raise FmflError(f"{self.task.kind} has no classes; use its loss.")
        logits = np.empty((len(shard), self._outputs), np.float32)
        with self._working([adapter]):
            parts = [
                (picks, self._engine.logits(adapters, batch))
                for _, picks, adapters, batch in self._sweep([(adapter, shard)])
            ]
        for picks, part in parts:
            for pick, values in zip(picks, part.cpu().numpy(), strict=True):
                logits[pick.rows] = values[: len(pick.rows)]
        return logits

    def features(self, adapter: Vector, shard: Shard) -> NDArray[np.float32] | None:
        """(rows, width): the inputs of the layer that gives the logits, `layers.output[0]`.

        A causal model applies that layer to every token and keeps one result, so an example's
        features are those that gave its logits. None if there are none such, or two such layers.
        """
        if len(self.layers.output) != 1:
            return None
        (name,) = self.layers.output
        # A head of zeros would give every token the same logits.
        adapter = adapter.copy()
        weight = self.layout.unpack(adapter)[f"{name}.weight"]
        weight[:] = np.random.default_rng(0).normal(size=weight.shape)
        features = np.empty((len(shard), weight.shape[1]), np.float32)
        seen: list[tuple[Tensor, Tensor]] = []
        layer = self.adapted.model.get_submodule(name)
        with (
            self._working([adapter]),
            layer.register_forward_hook(lambda _, x, y: seen.append((x[0], y))),
        ):
            for _, picks, adapters, batch in self._sweep([(adapter, shard)]):
                seen.clear()
                logits = self._engine.logits(adapters, batch).flatten(0, 1)
                inputs, outputs = (
                    torch.cat([call.flatten(0, -2) for call in calls])
                    for calls in zip(*seen, strict=True)
                )
                gaps, places = torch.cdist(logits, outputs, p=math.inf).min(dim=1)
                if not (gaps <= 1e-5 * logits.norm(dim=1)).all():
                    return None
                parts = np.split(inputs[places].float().cpu().numpy(), len(picks))
                for pick, values in zip(picks, parts, strict=True):
                    features[pick.rows] = values[: len(pick.rows)]
        return features

    def whitening(self, adapter: Vector, shard: Shard) -> Whitening | None:
        """None for a head that has no `features`, or a model that has diverged."""
        features = self.features(adapter, shard)
        if features is None or not np.isfinite(features).all():
            return None
        return Whitening.fit(
            features, centred=f"{self.layers.output[0]}.bias" in self.layout.shapes
        )

    def gradient(self, adapter: Vector, shard: Shard) -> Vector:
        """The gradient of `score`'s loss."""
        with self._working([adapter]):
            total = torch.zeros(self.layout.size, device=self.device)
            count = total.new_zeros(())
            for _, _, adapters, batch in self._sweep([(adapter, shard)]):
                counts = (batch.targets != IGNORED).sum(dim=1).float()
                total += counts @ self._engine.gradients(adapters, batch)[1]
                count += counts.sum()
            return (total / count.clamp(min=1)).cpu().numpy()

    def aggregate(self, adapters: Sequence[Vector], weights: Sequence[float]) -> Vector:
        shares = np.asarray(weights, np.float64)
        if not (shares >= 0).all() or not 0 < shares.sum() < math.inf:
            raise FmflError("Aggregation needs finite weights, none below zero and one above.")
        shares = shares / shares.sum()
        if self.train_settings.aggregation == "refactor":
            return aggregation.refactored_mean(adapters, shares, self.layout)
        return aggregation.weighted_mean(adapters, shares)

    def save(self, adapter: Vector, folder: Path | str) -> None:
        """Write a folder that plain PEFT loads, with the head, class names and preprocessing."""
        card = saving.new_card(self.task, self.model_settings)
        tensors, kind = self.layout.unpack(adapter), type(self._objective.model)
        with saving.writing(Path(folder)):
            saving.write_adapter(
                Path(folder), tensors, card, head=self.layers.head, architecture=kind
            )
            self._objective.save_preprocessor(Path(folder))

    def read(self, folder: Path) -> dict[str, Vector]:
        """Return a saved adapter's tensors, under the names that its layers have now."""
        stock = [*(f"{target}.weight" for target in self.layers.targets), *self.layout.shapes]
        names = CurrentNames(self.adapted.model, dict.fromkeys(stock))
        tensors = {}
        for name, tensor in saving.read_tensors(folder).items():
            ending = next((end for end in (LORA_A, LORA_B) if name.endswith(end)), None)
            current = names.renamed(name.replace(ending, ".weight") if ending else name)[0]
            tensors[current.removesuffix(".weight") + ending if ending else current] = tensor
        return tensors

    def _sweep(
        self, pairs: Sequence[tuple[Vector, Shard]]
    ) -> Iterator[tuple[list[int], list[Pick], Tensor, Batch]]:
        """Go through each shard once, in pieces that are batched as if each were a silo."""
        longest = max((shard.lengths.max(initial=1) for _, shard in pairs), default=1)
        width = int(np.clip(self._engine.token_budget // longest, 1, ROWS_SCORED_AT_ONCE))
        owners, picks = [], []
        for owner, (_, shard) in enumerate(pairs):
            by_length = np.argsort(shard.lengths, kind="stable")
            for start in range(0, len(shard), width):
                owners.append(owner)
                picks.append(Pick(shard, by_length[start : start + width]))
        for places, batch in self._engine.groups(picks, width=width):
            group = [owners[place] for place in places]
            adapters = np.stack([pairs[owner][0] for owner in group], dtype=np.float32)
            yield group, [picks[place] for place in places], self._objective.upload(adapters), batch

    def _consider_compiling(self, jobs: Sequence[Job]) -> None:
        settings = self.train_settings
        lengths = [job.shard.lengths.mean() for job in jobs if len(job.shard)]
        if lengths and settings.compile is not False:
            self._engine.consider_compiling(
                silos=len(jobs),
                tokens_each=settings.batch_size * self._objective.padded(round(np.mean(lengths))),
                steps=self._rounds * sum(count_steps(job, settings) for job in jobs),
                force=bool(settings.compile),
            )

    @contextmanager
    def _working(self, adapters: Sequence[Vector]) -> Iterator[None]:
        """The model holds one group's adapters at a time, so threads take turns."""
        for adapter in adapters:
            if adapter.shape != (self.layout.size,):
                raise FmflError(
                    f"The adapter has {adapter.size} numbers where this model needs "
                    f"{self.layout.size}. All parties need the same model, rank and classes."
                )
        with self._lock, torch.cuda.device(self.device) if self._engine.on_gpu else nullcontext():
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise FmflError(
                    "The GPU ran out of memory. Lower train.batch_size, model.resolution or "
                    "model.max_length."
                ) from error
            except (RuntimeError, IndexError) as error:
                raise FmflError(
                    f"The model {self.model_settings.name!r} failed on this data: {gist(error)}. "
                    "Try a lower model.max_length, or train.fast_path = false."
                ) from error
