"""Writes the archive of stored files. Run it in a checkout of the release: see README.md."""

import os
import shutil
import sys
import tarfile
import tempfile
from contextlib import chdir, suppress
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits
from typer.testing import CliRunner

from fmfl_flower.cli import app
from fmfl_flower.mechanism.registry import BUILT_IN
from fmfl_flower.reputation import ReputationSettings, lasting_reputation
from fmfl_flower.settings import load_settings
from fmfl_flower.simulation.local import run_local
from tests.books.toy import federate

JOB = [
    "model.name=facebook/dinov2-small",
    "model.rank=1",
    "rounds=4",
    "silos=3",
    "cheaters={}",
    "train.steps=4",
    "validation.size=40",
    "validation.test_size=40",
]


def fmfl(*words):
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def stop_after_round_two(entry):
    if entry.round == 2:
        raise KeyboardInterrupt


def simulations():
    run_local(load_settings(None, JOB), "finished")
    with suppress(KeyboardInterrupt):
        run_local(load_settings(None, JOB), "stopped", on_round=stop_after_round_two)
    Path("digits").mkdir()
    for number, pixels in enumerate(load_digits().images[:6]):
        Image.fromarray(np.uint8(pixels * 255 / 16)).save(f"digits/{number}.png")
    Path("predictions.csv").write_text(fmfl("predict", "finished", "digits"))


def plug_in():
    federate(Path("plug-in"), boxes=Path("silos"), rounds=8)
    fmfl("credit", "plug-in", "birch", "1.25", "--reason", "our server was slow")
    fmfl("extract", "plug-in", "gone", "--out", "gone.json")
    fmfl("statement", "plug-in", "--csv", "statements")
    fmfl("compare", "plug-in", "finished")


def mechanisms():
    for name, kind in BUILT_IN.items():
        federate(Path("mechanisms", name), mechanism=kind(), rounds=6)
    for rounds in (4, 6):
        auction = BUILT_IN["auction"]()
        with lasting_reputation(ReputationSettings(store=Path("reputation.json")), auction):
            federate(None, mechanism=auction, rounds=rounds)


def federation():
    rows = [f"the parcel came {n} days late,bad\nit came {n} days early,good\n" for n in range(9)]
    Path("reviews.csv").write_text("text,label\n" + "".join(rows))
    fmfl("deploy", "create", "--address", "localhost", "--validation", "reviews.csv")
    for name in ("alder", "free", "elm"):
        fmfl("deploy", "add", name, "--size", "200")
        shutil.rmtree(f"federation/bundles/{name}/image")  # a copy of the release's own code
    fmfl("deploy", "revoke", "elm")
    shutil.copytree("plug-in", "federation/runs/run-1")


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    target = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ["FMFL_HOME"] = "home"
        for write in (simulations, plug_in, mechanisms, federation):
            write()
        with tarfile.open(target, "w:xz") as archive:
            for name in sorted(Path().iterdir()):
                archive.add(name, filter=anonymous)
