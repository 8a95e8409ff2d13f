"""The line that a run shows after each round."""

import time
from collections.abc import Mapping
from datetime import timedelta

from fmfl_flower.app.display import describe
from fmfl_flower.ledger.records import Round


class Progress:
    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        self._began, self._done = time.monotonic(), 0

    def line(self, entry: Round, validation: Mapping[str, float]) -> str:
        self._done += 1
        pace = (time.monotonic() - self._began) / self._done
        parts = [describe(entry)]
        parts.append(f"validation loss {validation['loss']:.3f}")
        if "accuracy" in validation:
            parts[-1] += f" and accuracy {validation['accuracy']:.1%}"
        if left := self._rounds - entry.round:
            parts.append(f"{timedelta(seconds=round(pace * left))} left")
        return f"Round {entry.round}/{self._rounds}: {', '.join(parts)}"
