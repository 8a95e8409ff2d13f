"""Time a whole run of the paper's size, and the share of a round that is not training.

50 silos take 10 SGD steps of 32 images. On a GPU the model is ViT-B/16 at 224 px, and on a CPU a
small ViT, which overstates the share of the mechanism and the ledger. Weights are random and
images synthetic, so it needs no download, no `datasets` and no Ray. Every silo is honest and
accepts every offer, so that screening saves no work.

The baseline is transformers + PEFT, one silo after another, under bf16 autocast on a GPU. Only its
training is timed, on batches that are ready on the device, for one round, as all cost the same.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks.miniature import SMALL, VIT_B16, patterns, random_vit
from benchmarks.timing import RoundClock, report
from benchmarks.training_baseline import PlainPeft
from fmfl_flower.settings import load_settings
from fmfl_flower.simulation.local import run_local
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.trainer import Trainer

SILOS, STEPS, BATCH, PAPER_ROUNDS, ROWS = 50, 10, 32, 300, 50_000
JOB = [
    *(f"silos={SILOS}", f"train.steps={STEPS}", f"train.batch_size={BATCH}", "train.optimiser=sgd"),
    *("recipe=paper", "partition.dirichlet=0.3", "cheaters={}", "participation.forced=true"),
]


class TimedTrainer(Trainer):
    """Adds up the time in each kind of call. They return NumPy arrays, so the GPU has finished."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.seconds = dict.fromkeys(("train", "score", "logits", "gradient"), 0.0)
        self.jobs = 0
        for name in self.seconds:
            setattr(self, name, self._timed(name, getattr(self, name)))

    def _timed(self, name: str, call: Callable) -> Callable:
        def timed(*arguments: Any) -> Any:
            started = time.perf_counter()
            result = call(*arguments)
            self.seconds[name] += time.perf_counter() - started
            self.jobs += len(result) if name == "train" else 0
            return result

        return timed


def baseline_seconds_a_silo(trainer: Trainer, rows: Rows, folder: Path, *, silos: int) -> float:
    plain, bf16 = PlainPeft(trainer, folder), trainer.device.type == "cuda"
    images = rows.read(rows.indices[: STEPS * BATCH])
    examples = [plain.encode(image, rows.labels[n]) for n, (_, image) in enumerate(images)]
    batches = [plain.collate(examples[n : n + BATCH]) for n in range(0, len(examples), BATCH)]
    start = trainer.initial_adapter(0)
    plain.train(start, batches, bf16=bf16)
    started = time.perf_counter()
    for _ in range(silos):
        plain.train(start, batches, bf16=bf16)
    return (time.perf_counter() - started) / silos


def measure(scratch: Path, options: argparse.Namespace) -> None:
    shape = VIT_B16 if torch.cuda.is_available() else SMALL
    model = random_vit(scratch / "model", shape)
    sizes = [f"model.name={model}", f"model.resolution={shape['image_size']}"]
    settings = load_settings(None, [*JOB, *sizes, f"rounds={options.rounds}"])
    corpus = patterns(ROWS, side=32)

    clock, spent = RoundClock(), []
    trainer = TimedTrainer(settings.model, settings.train, corpus.task, rounds=PAPER_ROUNDS)

    def on_round(entry: object) -> None:
        clock()
        spent.append(dict(trainer.seconds))

    run = {"corpus": corpus, "trainer": trainer, "artefacts": options.artefacts}
    summary = run_local(settings, scratch / "run", on_round=on_round, **run)
    whole = time.perf_counter() - clock.started
    a_silo = baseline_seconds_a_silo(trainer, corpus.train, scratch / "plain", silos=SILOS)

    # Rounds 1 and 2 hold first contact, compiling and graph capture.
    settled = len(spent) - 2
    a_round = (clock.ends[-1] - clock.ends[1]) / settled
    part = {name: (spent[-1][name] - spent[1][name]) / settled / a_round for name in spent[0]}
    validation = part["logits"] + part["gradient"]
    overhead = 1 - part["train"] - part["score"]
    report(
        f"A whole run of {options.rounds} rounds, everything included",
        ours=whole,
        baseline=a_silo * trainer.jobs,
        target="4x faster on a GPU",
        note=f"{clock.ends[1] - clock.started:.0f} s until the end of round 2, then "
        f"{a_round:.2f} s a round. Silos trained {trainer.jobs} times of {SILOS * options.rounds}. "
        f"Accuracy {summary.accuracy:.1%}.",
    )
    report(
        f"Projected to the paper's {PAPER_ROUNDS} rounds",
        ours=whole + (PAPER_ROUNDS - options.rounds) * a_round,
        baseline=a_silo * trainer.jobs * PAPER_ROUNDS / options.rounds,
        target="4x faster and under 1,200 s on an H100",
    )
    print(
        f"The mechanism, the ledger, messages and validation: {overhead:.1%} of a round "
        f"(target: at most 15%). Validation alone is {validation:.1%}, testing {part['score']:.1%}."
    )


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60 if on_gpu else 6, help="at least 3")
    parser.add_argument(
        "--artefacts",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="write the adapter, the report and the state for resuming",
    )
    print(torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        measure(Path(scratch), parser.parse_args())


if __name__ == "__main__":
    main()
