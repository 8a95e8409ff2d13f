"""What the benchmarks share: a clock for rounds, and one form for results."""

import statistics
import sys
import time
from itertools import pairwise

FMFL = [sys.executable, "-c", "from fmfl_flower.cli import main; main()"]


class RoundClock:
    """Call it as each round ends."""

    def __init__(self) -> None:
        self.started = time.perf_counter()
        self.ends: list[float] = []

    def __call__(self, *_: object) -> None:
        self.ends.append(time.perf_counter())

    @property
    def first(self) -> float:
        """Seconds until the first round ended, start-up included."""
        return self.ends[0] - self.started

    @property
    def mean(self) -> float:
        """Seconds a round, after the first."""
        return statistics.mean(later - earlier for earlier, later in pairwise(self.ends))


def report(what: str, *, ours: float, baseline: float, target: str, note: str = "") -> None:
    """Print two times in seconds, and how many times faster or slower ours is."""
    speed = (
        f"{baseline / ours:.2f}x faster" if ours < baseline else f"{ours / baseline:.2f}x as long"
    )
    line = (
        f"{what}: {_seconds(ours)} against {_seconds(baseline)}, {speed} (target: {target}). {note}"
    )
    print(line.strip(), flush=True)


def _seconds(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"
