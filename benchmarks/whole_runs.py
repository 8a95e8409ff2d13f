"""Time the demo's job under `fmfl run`, on both engines, beside a stock Flower simulation.

All three train the same model on the same silos' data, with the same steps and tests. Every silo
is honest and accepts every offer, so that screening saves no work; the mechanism is on. Ours is
timed from the command to its exit. The baseline's clock stops at its last round, and its images
are preprocessed before the clock starts.
"""

import argparse
import re
import subprocess
import tempfile
import time
from pathlib import Path

import tomli_w
import torch
import transformers
from safetensors.torch import save_file

from benchmarks.timing import FMFL, RoundClock, report
from fmfl_flower.settings import Settings, load_settings
from fmfl_flower.simulation.cohort import assemble
from fmfl_flower.simulation.sandbox import sandbox

JOB = ["cheaters={}", "participation.forced=true", "validation.test_every=2", "train.device=cpu"]


class Watch(RoundClock):
    """Follows a run by its printed lines."""

    accuracy = "unknown"

    def read(self, line: str) -> None:
        if re.match(r"Round \d+/", line):
            self()
            self.accuracy = line.rpartition("accuracy ")[2].strip()


def ours(out: Path, *, rounds: int, engine: str) -> tuple[Watch, float]:
    options = [f"--set={setting}" for setting in (*JOB, "recipe=paper", f"rounds={rounds}")]
    command = [*FMFL, "run", *options, f"--out={out}", f"--engine={engine}"]
    watch, lines = Watch(), []
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as run:
        for line in run.stdout:
            lines.append(line)
            watch.read(line)
    if run.returncode:
        raise SystemExit("".join(lines))
    return watch, time.perf_counter() - watch.started


def stock(like: Path, scratch: Path) -> Watch:
    """Run the baseline on the job of the finished run `like`."""
    settings = load_settings(like / "settings.toml")
    silos = export_data(settings, like / "adapter", scratch / "data.safetensors")
    config = {
        "data": str(scratch / "data.safetensors"),
        "model": settings.model.name,
        "rank": settings.model.rank,
        "rounds": settings.rounds,
        "steps": settings.train.steps,
        "batch-size": settings.train.batch_size,
        "rate": settings.train.rate,
        "test-every": settings.validation.test_every,
    }
    (scratch / "config.toml").write_text(tomli_w.dumps(config))
    # One core for each client is what our Flower engine asks for too.
    nodes = f"num-supernodes={silos} client-resources-num-cpus=1"
    options = ("-c", str(scratch / "config.toml"), "--federation-config", nodes)
    watch = Watch()
    with sandbox(scratch) as flower:
        outcome = flower.run(Path(__file__).parent / "stock_flower", *options, on_line=watch.read)
    if not outcome.succeeded or "Received error" in outcome.log:
        raise SystemExit(outcome.log)
    return watch


def export_data(settings: Settings, adapter: Path, file: Path) -> int:
    cohort = assemble(settings)
    processor = transformers.ViTImageProcessorPil.from_pretrained(adapter)
    parts = {str(n): cohort.corpus.train.select(m.rows) for n, m in enumerate(cohort.members)}
    tensors = {}
    for name, rows in (parts | {"test": cohort.split.test.rows}).items():
        images = [image for _, image in rows.read(rows.indices)]
        tensors[f"{name}.pixels"] = processor(images, return_tensors="pt").pixel_values.contiguous()
        tensors[f"{name}.labels"] = torch.from_numpy(rows.labels)
    save_file(tensors, file)
    return len(parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=Settings().rounds)
    parser.add_argument(
        "--flower-rounds", type=int, default=9, help="for our run on Flower's engine"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        local, seconds = ours(scratch / "local", rounds=options.rounds, engine="local")
        baseline = stock(scratch / "local", scratch)
        report(
            f"A whole fmfl run of {options.rounds} rounds",
            ours=seconds,
            baseline=baseline.ends[-1] - baseline.started,
            target="2x faster",
            note=f"Accuracy {local.accuracy} against {baseline.accuracy}. "
            f"Until the end of round 1: {local.first:.0f} s against {baseline.first:.0f} s.",
        )
        flower, _ = ours(scratch / "flower", rounds=options.flower_rounds, engine="flower")
        report("A round under flwr run", ours=flower.mean, baseline=baseline.mean, target="faster")


if __name__ == "__main__":
    main()
