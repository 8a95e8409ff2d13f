"""Kill a run with SIGKILL at random moments, resume it, and compare it with an unbroken run.

    python -m benchmarks.kill_drill [--kills 50]

Each trial is a fresh `fmfl run`, killed once at a moment drawn from the whole length of a run and
then resumed. It must end with the same adapter, the same rounds in the books, and a ledger that
verifies. The job holds every kind of state: forecasts, cheaters' memory and control variates.
"""

import argparse
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.forked import Command, finish
from benchmarks.miniature import TINY, random_vit
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.reading import read_entries
from fmfl_flower.ledger.store import holds_run
from fmfl_flower.ledger.summary import summarise

JOB = [
    *("rounds=10", "silos=6", "aggregator=scaffold", "sampled=0.85", "rate_decay=0.95"),
    *("train.optimiser=sgd", "train.rate=0.1", "train.steps=4", "train.aggregation=mean"),
    *("cheaters={echo=0.17, replay=0.17}", "participation.budget=60"),
]


def outcome(folder: Path) -> tuple:
    """Return all that a resumed run must share with an unbroken one."""
    finish("verify", folder)
    adapter = (folder / "adapter/adapter_model.safetensors").read_bytes()
    return adapter, list(read_entries(folder)), (folder / "report.html").exists()


def drill(scratch: Path, job: Sequence[str], *, kills: int) -> Iterator[tuple[int, bool]]:
    """Yield, for each kill, the rounds that were in the books and whether the end was the same."""
    run = ["run", *(f"--set={setting}" for setting in job), "--out"]
    finish(*run, scratch / "unbroken")
    expected = outcome(scratch / "unbroken")
    started = time.perf_counter()
    finish(*run, scratch / "timed")
    length, rng = time.perf_counter() - started, random.Random(0)
    while kills:
        out = Path(tempfile.mkdtemp(dir=scratch))
        victim = Command(*run, out)
        victim.process.join(rng.uniform(0, length))
        victim.process.kill()
        if victim.wait().status != -signal.SIGKILL:
            continue  # it had finished
        kills -= 1
        rounds = _rounds_in(out)
        finish(*run, out, *["--resume"] * holds_run(out))
        yield rounds, outcome(out) == expected


def _rounds_in(folder: Path) -> int:
    try:
        return summarise(folder).rounds_completed
    except FmflError:
        return 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    kills = parser.parse_args().kills
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        os.environ["FMFL_HOME"] = str(scratch / "home")
        job = [*JOB, f"model.name={random_vit(scratch / 'model', TINY)}"]
        trials = list(drill(scratch, job, kills=kills))
    same = sum(same for _, same in trials)
    print(f"{same} of {kills} killed runs resumed to the unbroken run's adapter and books.")
    print(f"Kills by rounds in the books: {dict(sorted(Counter(r for r, _ in trials).items()))}")
    sys.exit(same != kills)


if __name__ == "__main__":
    main()
