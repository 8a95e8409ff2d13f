"""Reputation: Banzhaf contributions, normalised, and weighted toward recent tasks. A task is a run.

    a round's score   sₜ = φ / max|φ|, where φ is the Banzhaf value per unit of effort,
                      or −1 for a silo that fails to qualify
    a task's score    ζ = Σ gₜ·sₜ / Σ gₜ, over the rounds that the silo took part in
    reputation        ε = w·ζ + (1 − w)·ε′, where ε′ is its reputation before the task

All three lie in [−1, 1]. A round's weight gₜ is the square of its change in validation loss. Near
convergence honest silos' values are as often negative as positive, and there gₜ is small.
"""

from collections.abc import Iterable, Mapping, Set

from pydantic import Field

from fmfl_flower.mechanism.protocol import State


def updated(
    reputations: Mapping[str, float], scores: Mapping[str, float], *, recency: float
) -> dict[str, float]:
    """Return the reputations after one more task. A newcomer's is its first score."""
    return dict(reputations) | {
        name: recency * score + (1 - recency) * reputations.get(name, score)
        for name, score in scores.items()
    }


def after_tasks(tasks: Iterable[Mapping[str, float]], *, recency: float) -> dict[str, float]:
    """Return the reputations that follow from the scores of some tasks, oldest first."""
    reputations: dict[str, float] = {}
    for scores in tasks:
        reputations = updated(reputations, scores, recency=recency)
    return reputations


class Standings(State):
    """The reputations from `earlier` tasks, and the running sums behind this task's scores."""

    task: str = ""
    earlier: dict[str, float] = Field(default_factory=dict)
    totals: dict[str, float] = Field(default_factory=dict)
    weights: dict[str, float] = Field(default_factory=dict)

    def note_round(self, values: Mapping[str, float], *, weight: float, failed: Set[str]) -> None:
        largest = max(map(abs, values.values()), default=0.0) or 1.0
        for name, value in values.items():
            score = -1.0 if name in failed else value / largest
            self.totals[name] = self.totals.get(name, 0.0) + weight * score
            self.weights[name] = self.weights.get(name, 0.0) + weight

    @property
    def scores(self) -> dict[str, float]:
        return {name: self.totals[name] / weight for name, weight in self.weights.items() if weight}

    def reputations(self, recency: float) -> dict[str, float]:
        return updated(self.earlier, self.scores, recency=recency)
