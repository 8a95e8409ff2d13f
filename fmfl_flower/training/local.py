"""Local training: the silos step together, each with its own batches and optimiser."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmfl_flower.training.engine import Engine
from fmfl_flower.training.jobs import Job, Trained, count_steps, draw_batches
from fmfl_flower.training.layout import LORA_A, LORA_B, Layout
from fmfl_flower.training.objective import IGNORED, Pick
from fmfl_flower.training.settings import TrainSettings
from fmfl_flower.training.whitening import Whitening


class Learner:
    """One job under way. `output` names the layer that gives the logits, if there is one.

    With a whitening, that layer trains by plain SGD and the rest of the head stays as it came.
    Adam, started afresh on skewed data, would push down each class that a silo lacks at full rate.
    """

    def __init__(
        self,
        job: Job,
        settings: TrainSettings,
        layout: Layout,
        *,
        output: str | None,
        device: torch.device,
    ) -> None:
        assert settings.rate is not None
        self.job = job
        self.steps = count_steps(job, settings)
        self.batches = draw_batches(job, settings)
        self.adapter = torch.tensor(job.adapter, dtype=torch.float32, device=device)
        self._head = None
        end = layout.size
        if job.whitening and output and settings.head_rate:
            rate = settings.head_rate * job.rate_scale
            self._head = WhitenedHead(job.whitening, layout, output, self.adapter, rate=rate)
            end = layout.count(LORA_A, LORA_B)
        self._span = slice(layout.count(LORA_A) if settings.aggregation == "frozen-a" else 0, end)
        self._trained = self.adapter[self._span]
        self._start = self.adapter.clone() if job.proximal else None
        self._correction = None
        if job.correction is not None:
            self._correction = self.adapter.new_tensor(job.correction)
        kind = torch.optim.AdamW if settings.optimiser == "adamw" else torch.optim.SGD
        rate = settings.rate * job.rate_scale
        self._optimiser = kind(
            [self._trained], rate, weight_decay=settings.weight_decay, fused=True
        )
        self._total_loss = self.adapter.new_zeros(())

    def step(self, loss: Tensor, gradient: Tensor) -> None:
        if self._head:
            self._head.precondition(gradient)
        if self._start is not None:
            gradient = gradient + self.job.proximal * (self.adapter - self._start)
        if self._correction is not None:
            gradient = gradient + self._correction
        if self._head:
            self._head.descend(gradient)
        self._trained.grad = gradient[self._span]
        self._optimiser.step()
        self._trained.grad = None
        self._total_loss += loss

    def result(self) -> Trained:
        loss = self._total_loss.item() / max(1, self.steps)
        return Trained(self.adapter.cpu().numpy(), self.steps, loss)


class WhitenedHead:
    """SGD on the output layer of `adapter`, in the coordinates that `whitening.py` describes."""

    def __init__(
        self, whitening: Whitening, layout: Layout, output: str, adapter: Tensor, *, rate: float
    ) -> None:
        self._adapter, self._rate = adapter, rate
        self._mean = adapter.new_tensor(whitening.mean)
        self._damped = adapter.new_tensor(whitening.damped)
        self._gain = whitening.gain.item()
        self._weight = layout.span(f"{output}.weight")
        self._bias = layout.span(f"{output}.bias") if f"{output}.bias" in layout.shapes else None

    def precondition(self, gradient: Tensor) -> None:
        """Turn the layer's part of `gradient`, in place, into the direction of the step."""
        weight = gradient[self._weight].view(-1, len(self._mean))
        if self._bias:
            weight.addr_(gradient[self._bias], self._mean, alpha=-1)
        weight.sub_(weight @ self._damped.T @ self._damped).mul_(self._gain**2)
        if self._bias:
            gradient[self._bias].addmv_(weight, self._mean, alpha=-1)

    def descend(self, gradient: Tensor) -> None:
        for span in filter(None, (self._weight, self._bias)):
            self._adapter[span].sub_(gradient[span], alpha=self._rate)


def train_together(
    learners: Sequence[Learner], engine: Engine, *, width: int, outputs: int
) -> None:
    """Take every learner through its steps. `outputs` is the number of classes or tokens."""
    for step in range(max(learner.steps for learner in learners)):
        busy = [learner for learner in learners if step < learner.steps]
        picks = [Pick(learner.job.shard, next(learner.batches)) for learner in busy]
        for places, batch in engine.groups(picks, width=width):
            group = [busy[place] for place in places]
            for learner, targets in zip(group, batch.targets, strict=True):
                if learner.job.flip_labels:
                    targets.copy_(targets.where(targets == IGNORED, (targets + 1) % outputs))
            adapters = torch.stack([learner.adapter for learner in group])
            losses, gradients = engine.gradients(adapters, batch)
            for learner, loss, gradient in zip(group, losses, gradients, strict=True):
                learner.step(loss, gradient)
