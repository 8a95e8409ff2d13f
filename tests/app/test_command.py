"""`fmfl run` and `fmfl init` as real processes."""

import json
import os
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from benchmarks import kill_drill
from benchmarks.forked import Command, finish
from benchmarks.miniature import patterns
from benchmarks.timing import FMFL
from fmfl_flower.settings import load_settings

ROOT = Path(__file__).parents[2]
HEAVY = "{'torch', 'transformers', 'datasets', 'matplotlib'}"
# Runs `fmfl`, then prints which heavy libraries it loaded.
WATCHED = f"""
import atexit, sys
atexit.register(lambda: print("loaded", sorted({HEAVY} & sys.modules.keys())))
from fmfl_flower.cli import main
main()
"""
WITH_PLAIN_PEFT = """
import json, sys
import numpy as np, peft, sklearn.datasets, torch, transformers
from PIL import Image

run = sys.argv[1]
rows = json.load(open(f"{run}/split.json"))["test"]["rows"]
digits = sklearn.datasets.load_digits()
images = [Image.fromarray(np.uint8(np.round(digits.images[row] * 255 / 16))) for row in rows]
pixels = transformers.ViTImageProcessorPil.from_pretrained(f"{run}/adapter")(images, return_tensors="pt")
base = transformers.AutoModelForImageClassification.from_pretrained("facebook/dinov2-small", num_labels=10)
with torch.no_grad():
    logits = peft.PeftModel.from_pretrained(base, f"{run}/adapter").eval()(**pixels).logits
assert "fmfl_flower" not in sys.modules
print(np.mean(logits.argmax(1).numpy() == digits.target[rows]))
"""  # noqa: E501


def watched(*arguments, **options):
    command = [sys.executable, "-c", WATCHED, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, **options)


def wait_for_round(folder, command):
    while command.process.is_alive():
        file = folder / "summary.json"
        if file.exists() and json.loads(file.read_text())["rounds_completed"] >= 2:
            return
        time.sleep(0.02)
    pytest.fail(command.wait().output)


def test_the_demo_learns_tells_cheaters_apart_and_leaves_a_plain_peft_adapter(tmp_path):
    shown = subprocess.run([*FMFL, "run"], cwd=tmp_path, capture_output=True, text=True, check=True)
    [run] = (tmp_path / "runs").iterdir()
    summary = json.loads((run / "summary.json").read_text())
    assert summary["accuracy"] > 0.93
    assert {silo["behaviour"] for silo in summary["silos"]} > {"honest"}
    for silo in summary["silos"]:
        honest = silo["behaviour"] == "honest"
        # The hoarder is caught so late, if at all, that rounding can decide it.
        if silo["behaviour"] != "hoarder":
            assert silo["status"] == ("active" if honest else "suspended"), silo
            assert honest or "suspended in round" in silo["reason"]
            assert (silo["paid"] > summary["list_price"] / 2) != honest, silo
        assert f"{silo['paid']:,.2f}" in shown.stdout
    assert "<html" in (run / "report.html").read_text()
    assert load_settings(run / "settings.toml").model.name == "facebook/dinov2-small"
    finish("verify", run)
    reloaded = subprocess.check_output([sys.executable, "-c", WITH_PLAIN_PEFT, run], text=True)
    assert float(reloaded) == pytest.approx(summary["accuracy"])


def test_help_loads_no_heavy_library():
    shown = watched("--help")
    assert "verify" in shown.stdout
    assert "loaded []" in shown.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "round=3"], "Did you mean rounds?"),
        (["absent.toml"], "no settings file absent.toml"),
        (["--set", "data.path=absent.csv"], "absent.csv"),
        (["--set", "silos=5000"], "too few for 5,000 silos"),
        (["--out", "used"], "not empty"),
        (["--out", "used/notes.txt"], "is a file"),
        (["--resume"], "--out"),
        (["--resume", "--out", "absent"], "holds no run to resume"),
    ],
)
def test_bad_input_is_refused_before_any_model_loads(arguments, message, tmp_path):
    notes = tmp_path / "used/notes.txt"
    notes.parent.mkdir()
    notes.write_text("mine")
    refused = watched("run", *arguments, cwd=tmp_path)
    assert refused.returncode == 1
    assert message in refused.stderr
    assert len(refused.stderr.splitlines()) == 1
    assert "transformers" not in refused.stdout
    assert set(tmp_path.rglob("*")) == {notes.parent, notes}


def test_a_killed_run_resumes_to_the_same_adapter_and_books(small_job, tmp_path):
    trials = list(kill_drill.drill(tmp_path, [*small_job, *kill_drill.JOB], kills=3))
    assert [same for _, same in trials] == [True] * 3


def test_a_live_run_keeps_its_folder_and_ctrl_c_leaves_it_resumable(small_options, tmp_path):
    endless = ["--set=rounds=100000", "--set=patience=0", "--set=participation.forced=true"]
    running = Command("run", *small_options, *endless, "--out", tmp_path)
    wait_for_round(tmp_path, running)
    assert "already holds a run" in Command("run", "--out", tmp_path).wait().output
    assert "Another run is writing" in Command("run", "--resume", "--out", tmp_path).wait().output

    os.kill(running.process.pid, signal.SIGINT)
    status, output = running.wait()
    assert status == 130, output
    assert f"fmfl run --resume --out {tmp_path}" in output
    assert "Traceback" not in output
    finish("verify", tmp_path)
    rounds = json.loads((tmp_path / "summary.json").read_text())["rounds_completed"] + 2
    finish("run", "--resume", "--out", tmp_path, f"--set=rounds={rounds}")
    assert json.loads((tmp_path / "summary.json").read_text())["rounds_completed"] == rounds
    finish("verify", tmp_path)


def test_init_writes_a_project_that_can_be_moved_and_run(small_options, tmp_path):
    project, rows = tmp_path / "project", patterns(60, side=8).train
    for number, (_, image) in enumerate(rows.read(rows.indices)):
        folder = project / ("north", "south", "west side")[number % 3] / f"class {number % 2}"
        folder.mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{number}.png")
    init = ["init", *sorted(project.iterdir()), "--out", project, *small_options]
    found = finish(*init)
    assert "3 silos (3 honest)" in found
    assert "The model learns 'label' from 'image'." in found
    assert "exists already" in Command(*init).wait().output

    file = project.rename(tmp_path / "moved") / "fmfl.toml"
    assert "\n# The most rounds to run.\nrounds = 3\n" in file.read_text()
    assert "\nlist_price = 20.0\n" in file.read_text() and "pays at most 20.00 credits" in found
    assert "west side" in finish("run", file, "--out", tmp_path / "run")
    assert "data.path" not in (tmp_path / "run/report.html").read_text()


def test_the_wheel_holds_one_package_that_runs_its_presets(small_options, tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"-d{tmp_path}"]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    site = tmp_path / "site"
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["fmfl_flower"]
    # Python looks in the working folder first, so this is the wheel's copy.
    command = [*FMFL, "run", "paper", *small_options, "--set=model.resolution=8", "--out=../run"]
    subprocess.run(command, cwd=site, check=True, capture_output=True)
    assert (tmp_path / "run/report.html").exists()
