"""Local training: the silos step together, each with its own batches and optimiser."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fmfl_flower.training.engine import Engine
from fmfl_flower.training.jobs import Job, Trained, count_steps, draw_batches
from fmfl_flower.training.objective import IGNORED, Pick
from fmfl_flower.training.settings import TrainSettings


class Learner:
    """One job under way. The first `frozen` numbers of its adapter stay as they came."""

    def __init__(self, job: Job, settings: TrainSettings, *, frozen: int, device: torch.device):
        assert settings.rate is not None
        self.job = job
        self.steps = count_steps(job, settings)
        self.batches = draw_batches(job, settings)
        self.adapter = torch.tensor(job.adapter, dtype=torch.float32, device=device)
        self._frozen = frozen
        self._trained = self.adapter[frozen:]
        self._start = self._trained.clone() if job.proximal else None
        self._correction = None
        if job.correction is not None:
            self._correction = self.adapter.new_tensor(job.correction[frozen:])
        kind = torch.optim.AdamW if settings.optimiser == "adamw" else torch.optim.SGD
        rate = settings.rate * job.rate_scale
        self._optimiser = kind(
            [self._trained], rate, weight_decay=settings.weight_decay, fused=True
        )
        self._total_loss = self.adapter.new_zeros(())

    def step(self, loss: Tensor, gradient: Tensor) -> None:
        gradient = gradient[self._frozen :]
        if self._start is not None:
            gradient = gradient + self.job.proximal * (self._trained - self._start)
        if self._correction is not None:
            gradient = gradient + self._correction
        self._trained.grad = gradient
        self._optimiser.step()
        self._trained.grad = None
        self._total_loss += loss

    def result(self) -> Trained:
        loss = self._total_loss.item() / max(1, self.steps)
        return Trained(self.adapter.cpu().numpy(), self.steps, loss)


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
