"""Time a round's training beside transformers + PEFT, and compare the updates.

    python -m benchmarks.training [CASE ...] [--silos N] [--compile | --no-compile]

Both sides train the same model on the same batches. The baseline runs under bf16 autocast on a
GPU, with its batches ready on the device; the trainer builds its own within the timed span.
"Error" is the distance from the fp32 PEFT update as a share of its length: the trainer's, and for
scale the baseline's. The weights are random, as they do not affect the time.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.training_baseline import PlainPeft
from benchmarks.training_models import random_data, save_random_model
from fmfl_flower.training.jobs import Job, draw_batches
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.settings import ModelSettings, TrainSettings
from fmfl_flower.training.task import Kind
from fmfl_flower.training.trainer import Trainer

ROWS = 640
ROUNDS_PLANNED = 300


@dataclass(frozen=True)
class Case:
    kind: Kind
    architecture: str
    silos: int
    train: TrainSettings
    size: int
    shape: dict[str, Any] = field(default_factory=dict)
    resolution: int | None = None


SMALL = {"hidden_size": 384, "intermediate_size": 1536}
MINILM = SMALL | {"num_hidden_layers": 6, "num_attention_heads": 12}
DINOV2_SMALL = SMALL | {"num_attention_heads": 6, "image_size": 518, "patch_size": 14}
SMOLLM2 = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
USUAL = TrainSettings(steps=10)
PAPER = TrainSettings(steps=10, optimiser="sgd", batch_size=32)
CASES = {
    "paper": Case("image-classification", "vit", 50, PAPER, size=32, resolution=224),
    "silo": Case("image-classification", "vit", 1, PAPER, size=32, resolution=224),
    "demo": Case("image-classification", "dinov2", 8, USUAL, 8, DINOV2_SMALL, 28),
    "photos": Case("image-classification", "dinov2", 8, USUAL, 112, DINOV2_SMALL, 112),
    "text": Case("text-classification", "bert", 8, USUAL, size=12, shape=MINILM),
    "chat": Case("instruction-tuning", "llama", 8, USUAL, size=48, shape=SMOLLM2),
}


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Both sides end by copying the update to the host, so the GPU has finished too."""
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def measure(case: Case, folder: Path, *, repeats: int) -> str:
    name = save_random_model(folder / "model", case.kind, case.architecture, **case.shape)
    task, inputs, labels = random_data(case.kind, ROWS, size=case.size, classes=10)
    model = ModelSettings(name=name, resolution=case.resolution)
    trainer = Trainer(model, case.train, task, rounds=ROUNDS_PLANNED)
    shard, start = trainer.prepare(Rows.of(inputs, labels)), trainer.initial_adapter(0)
    # As in mid-run: from zeros, little gradient would reach the LoRA layers.
    start += np.random.default_rng(0).normal(0, 0.01, start.shape)

    def jobs(round_number: int) -> list[Job]:
        return [Job(start, shard, 1000 * round_number + silo) for silo in range(case.silos)]

    warm_up = sum(timed(lambda n=n: trainer.train(jobs(n)))[0] for n in (1, 2))
    runs = [timed(lambda: trainer.train(jobs(0))) for _ in range(max(2, repeats))]
    ours = statistics.median(seconds for seconds, _ in runs)
    update = runs[0][1][0].adapter
    repeatable = np.array_equal(update, runs[1][1][0].adapter)

    plain, bf16 = PlainPeft(trainer, folder / "adapter"), trainer.device.type == "cuda"
    examples = [
        plain.encode(x, None if labels is None else labels[n]) for n, x in enumerate(inputs)
    ]
    batches = [
        [plain.collate([examples[row] for row in rows]) for rows in draw_batches(job, case.train)]
        for job in jobs(0)
    ]
    exact, usual = plain.train(start, batches[0]), plain.train(start, batches[0], bf16=bf16)
    # The best pass counts: text has many shapes, and the first meeting with each is slow.
    passes = 1 if case.kind == "image-classification" and case.silos > 10 else repeats
    theirs = min(
        timed(lambda: [plain.train(start, silo, bf16=bf16) for silo in batches])[0]
        for _ in range(passes)
    )
    errors = [np.linalg.norm(x - exact) / np.linalg.norm(exact - start) for x in (update, usual)]
    count = case.silos * case.train.steps * case.train.batch_size
    return (
        f"{case.silos} silos: {ours:.3f} s ({count / ours:,.0f} examples/s) against {theirs:.3f} s "
        f"({count / theirs:,.0f}): {theirs / ours:.2f}x. "
        f"Warm-up {max(0, warm_up - 2 * ours):.1f} s. "
        f"Error {errors[0]:.1e} (baseline {errors[1]:.1e}). Repeats bit for bit: {repeatable}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--silos", type=int)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction)
    options = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if on_gpu else f"CPU, {torch.get_num_threads()} threads")
    for name in options.cases or (CASES if on_gpu else ("demo", "text")):
        train = CASES[name].train.model_copy(update={"compile": options.compile})
        case = replace(CASES[name], silos=options.silos or CASES[name].silos, train=train)
        with tempfile.TemporaryDirectory() as folder:
            print(f"{name}, {measure(case, Path(folder), repeats=options.repeats)}", flush=True)
        torch.compiler.reset()


if __name__ == "__main__":
    main()
