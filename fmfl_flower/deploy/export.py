"""Writes what a silo owns to standard output, as a tar file. Its signing key stays behind."""

import sys
import tarfile
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import safetensors.numpy

from fmfl_flower.app.client import planned_trainer
from fmfl_flower.app.wire import Plan
from fmfl_flower.deploy.trainer import Folders


def export(folders: Folders, archive: tarfile.TarFile) -> None:
    """Add receipts, every vector bought, and the last of each run as a plain PEFT adapter."""
    for path in sorted(folders.state.iterdir()):
        if path.suffix != ".key":
            archive.add(path, path.name)
    for run in sorted(folders.state.glob("models/*")):
        bought = sorted(run.glob("*.safetensors"), key=lambda path: path.stat().st_mtime_ns)
        plan_file = folders.plan_file(run.name)
        if bought and plan_file.exists():
            trainer = planned_trainer(
                Plan.model_validate_json(plan_file.read_bytes()), device="cpu"
            )
            with tempfile.TemporaryDirectory() as scratch:
                adapter = Path(scratch, "adapter")
                trainer.save(safetensors.numpy.load_file(bought[-1])["adapter"], adapter)
                archive.add(adapter, f"adapters/{run.name}")


if __name__ == "__main__":
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as stream, redirect_stdout(sys.stderr):
        export(Folders(), stream)
