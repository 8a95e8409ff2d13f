"""Time a round of 500 silos beside one of 50, watch memory over 1,000 rounds, and time a resume.

The model is tiny, so that the cost of the mechanism, the books and the messages is not hidden
behind training. Silos are honest and accept every offer.
"""

import argparse
import tempfile
from pathlib import Path

import psutil

from benchmarks.miniature import TINY, patterns, random_vit
from benchmarks.timing import RoundClock, report
from fmfl_flower.app.server import load_trainer
from fmfl_flower.settings import load_settings
from fmfl_flower.simulation.local import run_local

JOB = [
    "recipe=paper",
    "cheaters={}",
    "participation.forced=true",
    "train.steps=2",
    "validation.test_size=200",
]


def measure(scratch: Path, *, rounds: int) -> None:
    job = [*JOB, f"model.name={random_vit(scratch / 'model', TINY)}"]
    corpus = patterns(25_000, side=8)
    trainer = load_trainer(load_settings(None, job), corpus.task)
    memory: list[int] = []

    def run(name: str, *, silos: int, rounds: int, resume: bool = False) -> RoundClock:
        clock = RoundClock()

        def on_round(entry: object) -> None:
            clock()
            memory.append(psutil.Process().memory_info().rss)

        settings = load_settings(None, [*job, f"silos={silos}", f"rounds={rounds}"])
        given = {"corpus": corpus, "trainer": trainer, "on_round": on_round}
        run_local(settings, scratch / name, resume=resume, **given)
        return clock

    # This comes first, because a larger run would leave the allocator room to hide growth in.
    long = run("long", silos=8, rounds=rounds)
    early, late = memory[rounds // 10 - 1] / 1e6, memory[-1] / 1e6
    print(
        f"Memory: {early:.0f} MB after round {rounds // 10:,}, {late:.0f} MB after round "
        f"{rounds:,} (target: flat). A round of 8 silos takes {1000 * long.mean:.0f} ms."
    )
    resumed = run("long", silos=8, rounds=rounds + 1, resume=True)
    what = f"Until the first round ends, resuming after {rounds:,} rounds against a fresh start"
    report(what, ours=resumed.first, baseline=long.first, target="none")
    few, many = run("few", silos=50, rounds=12), run("many", silos=500, rounds=12)
    what = "A round of 500 silos against one of 50"
    report(what, ours=many.mean, baseline=few.mean, target="at most 12x as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1000)
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), rounds=parser.parse_args().rounds)


if __name__ == "__main__":
    main()
