import csv
from pathlib import Path

import numpy as np
import pytest
from pytest import approx
from typer.testing import CliRunner

from fmfl_flower.cli import app
from fmfl_flower.errors import FmflError
from fmfl_flower.study import runner
from fmfl_flower.study.design import load_study
from fmfl_flower.study.linear import LinearHead
from fmfl_flower.study.tables import Row, markdown, spreadsheet
from fmfl_flower.training.jobs import Job
from fmfl_flower.training.settings import ModelSettings, TrainSettings

STUDIES = sorted((Path(__file__).parents[2] / "studies").glob("*.toml"))
STUDY = """
title = "Two by two"
measures = ["accuracy", "cheaters_left", "server_utility"]
seeds = [1, 2]

[settings]
silos = 4
rounds = 9
model.resolution = 28

[small]
rounds = 5
study = { linear_head = true, rows = 300 }

[grid.mechanism]
free = { mechanism.name = "fedavg", cheaters.lazy = 0.5 }
"=auction" = { mechanism = { name = "auction", winners = 2 } }
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "two.toml").write_text(STUDY)
    return tmp_path / "two.toml"


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    """Shared, so that the frozen model's features are computed once."""
    return tmp_path_factory.mktemp("studies")


def study(file, out, *options):
    arguments = ["study", str(file), "--out", str(out), *options]
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def results(folder):
    return list(csv.DictReader((folder / "results.csv").read_text("utf-8-sig").splitlines()))


def test_a_stopped_study_resumes_to_tables_and_figures(file, out, monkeypatch):
    real, started = runner.run_local, []

    def stop_in_the_third(settings, folder, **options):
        def on_round(entry):
            if (len(started), entry.round) == (3, 2):
                raise KeyboardInterrupt

        started.append(folder)
        return real(settings, folder, on_round=on_round, **options)

    monkeypatch.setattr(runner, "run_local", stop_in_the_third)
    assert study(file, out).exit_code == 130
    finished = study(file, out)
    assert finished.exit_code == 0
    assert len(started) == 5
    assert started[3] == started[2]

    rows = results(out / "two-small")
    assert [(row["mechanism"], row["seed"], row["cheaters_left"]) for row in rows] == [
        ("free", "1", "2"),
        ("free", "2", "2"),
        ("'=auction", "1", "0"),
        ("'=auction", "2", "0"),
    ]
    accuracies = [float(row["accuracy"]) for row in rows[:2]]
    assert min(accuracies) > 30
    spread = f"{np.mean(accuracies):.1f} ± {np.std(accuracies, ddof=1):.1f}"
    assert f"| free | {spread} | 2.00 ± 0.00 | – |" in finished.output
    assert (out / "two-small" / "accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_tampering_wins_contracts_only_without_the_chain(tmp_path, out):
    (file := tmp_path / "forgery.toml").write_text("""
        title = "Forgery"
        measures = ["cheaters_contracts"]
        seeds = [0, 1, 2]
        [settings]
        silos = 4
        rounds = 3
        model.resolution = 28
        mechanism = { name = "auction", select = "reputation", winners = 1, qualify = false }
        cheaters.sign_flip = 0.25
        study = { linear_head = true, rows = 300, tasks = 2, tampered = 0.25 }
        [grid.records]
        file = {}
        chain = { study.chain = true }
    """)
    study(file, out)
    won = {
        row["records"] for row in results(out / "forgery-small") if row["cheaters_contracts"] != "0"
    }
    assert won == {"file"}


@pytest.mark.parametrize("size", ["small", "full"])
@pytest.mark.parametrize("shipped", STUDIES, ids=lambda path: path.stem)
def test_every_shipped_study_is_a_grid_of_distinct_valid_runs(shipped, size):
    trials = load_study(shipped, size=size, seeds=[0]).trials
    assert len({trial.key for trial in trials}) == len(trials) > 1


def test_layers_of_settings(file, tmp_path):
    def first(**options):
        return load_study(file, **options).trials[0].settings

    assert (first(size="full").rounds, first().rounds) == (9, 5)
    assert first(overrides=["rounds=2"]).rounds == 2
    assert first(only=["=auction"]).mechanism.name == "auction"
    file.write_text(STUDY.replace("silos = 4", 'data.path = "some/set"'))
    assert first(data={"some/set": str(tmp_path)}).data.path == str(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("silos = 4", "silo = 4", {}, "free: .*silos"),
        ("winners = 2", "winners = 0", {}, "=auction: .*winners"),
        ('"accuracy"', '"acuracy"', {}, "not a measure.*accuracy"),
        ("rows = 300", "chain = true", {}, "study.tasks"),
        ("[grid.mechanism]", "[grid.empty]\n[grid.mechanism]", {}, "0 runs"),
        ("silos = 4", "seed = 4", {}, "seeds"),
        ("", "", {"only": ["fre"]}, "not in the grid.*free"),
        ("", "", {"data": {"no/such": "x"}}, "uses none of no/such"),
    ],
)
def test_a_faulty_study_is_refused_with_its_cause(file, old, new, options, message):
    file.write_text(STUDY.replace(old, new))
    with pytest.raises(FmflError, match=message):
        load_study(file, **options)


def test_labels_stay_text(file):
    rows = [Row({"@axis": "<b>|x"}, 1, Path("r"), dict.fromkeys(load_study(file).design.measures))]
    assert r"| \<b\>\|x | – |" in markdown(load_study(file), rows)
    assert "'@axis,seed" in spreadsheet(rows)


@pytest.mark.parametrize("optimiser", ["sgd", "adamw"])
def test_the_linear_head_takes_the_steps_that_torch_takes(optimiser, digits):
    import torch

    settings = TrainSettings(
        optimiser=optimiser, steps=3, batch_size=16, weight_decay=0.1, rate=0.1
    )
    trainer = LinearHead(ModelSettings(), settings, digits.task, width=64)
    shard = trainer.prepare(digits.train.select(range(16)))
    start, correction = np.random.default_rng(0).normal(0, 0.1, (2, 650)).astype(np.float32)
    [trained] = trainer.train([Job(start, shard, seed=0, proximal=0.5, correction=correction)])

    head = torch.tensor(start, requires_grad=True)
    kind = {"sgd": torch.optim.SGD, "adamw": torch.optim.AdamW}[optimiser]
    reference = kind([head], lr=0.1, weight_decay=0.1)
    for _ in range(3):
        reference.zero_grad()
        logits = torch.tensor(shard.values) @ head.view(65, 10)
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(shard.labels))
        drift = 0.25 * ((head - torch.tensor(start)) ** 2).sum() + head @ torch.tensor(correction)
        (loss + drift).backward()
        reference.step()
    assert trained.adapter == approx(head.detach().numpy(), abs=1e-4)
