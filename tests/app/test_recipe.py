"""Whole runs under the tuned recipe: how they end, what they report, and where they start from."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score, roc_auc_score
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.miniature import TINY, patterns, random_vit
from benchmarks.training_models import random_data, save_random_model
from fmfl_flower.app import client, convergence
from fmfl_flower.app.metrics import loss_at_own_priors
from fmfl_flower.app.recipe import rate_scale, with_recipe
from fmfl_flower.app.wire import unpack
from fmfl_flower.errors import FmflError
from fmfl_flower.federation.notices import Cargo
from fmfl_flower.ledger.reading import read_accounts
from fmfl_flower.settings import load_settings
from fmfl_flower.simulation.local import run_local
from fmfl_flower.strategy.mod import notice_in
from fmfl_flower.training import prediction
from fmfl_flower.training.corpus import Corpus
from fmfl_flower.training.export import export, merge
from fmfl_flower.training.jobs import steps_a_round
from fmfl_flower.training.rows import Rows

CORPUS = patterns(600, side=8)


@pytest.fixture
def run(small, tmp_path):
    def run(*overrides, out="run", corpus=CORPUS, **options):
        settings = small("participation.forced=true", "train.steps=10", *overrides)
        return run_local(settings, tmp_path / out, corpus=corpus, **options)

    return run


def logits_on(part, folder, corpus=CORPUS):
    """The saved adapter's logits on the run's test or validation rows, and their labels."""
    rows = corpus.train.select(json.loads((folder / "split.json").read_text())[part]["rows"])
    merged = merge(folder)
    return prediction.merged_logits(merged, merged.encode(rows)).numpy(), rows.labels


def test_work_follows_size_and_rates_fall_except_under_the_papers_recipe():
    tuned, paper = (with_recipe(load_settings(name), CORPUS.task) for name in ("verified", "paper"))
    assert [steps_a_round(rows, tuned.train) for rows in (10, 1000, 10_000)] == [5, 20, 200]
    assert [steps_a_round(rows, paper.train) for rows in (10, 1000, 10_000)] == [10, 10, 10]
    assert [rate_scale(tuned, number) for number in (1, 13, 19, 24)] == [1, 1, 1 / 2, 1 / 12]
    assert rate_scale(paper, 24) == 1
    assert (paper.server.optimiser, paper.train.head_rate, paper.keep) == ("mean", None, "last")


def test_a_run_that_stops_improving_ends_early_and_keeps_its_best_model(run, tmp_path):
    shuffled = np.random.default_rng(0).permutation(CORPUS.train.labels)
    noise, lines = replace(CORPUS, train=replace(CORPUS.train, labels=shuffled)), []
    job = ["rounds=40", "patience=3", "backtrack=false", "mechanism.name=fedavg"]
    summary = run(*job, "train.head_rate=0.05", corpus=noise, on_note=lines.append)
    assert summary.stopped_because == "the model did not improve for 3 rounds"
    rounds = [line for line in lines if line.startswith("Round")]
    assert all(line.endswith(" left") for line in rounds)
    losses = [float(line.split("validation loss ")[1].split()[0]) for line in rounds]
    assert summary.measured_in_round < len(losses) < 40
    logits, labels = logits_on("validation", tmp_path / "run", noise)
    loss = np.mean(np.logaddexp.reduce(logits, axis=1) - logits[range(len(labels)), labels])
    assert loss == pytest.approx(losses[summary.measured_in_round - 1], abs=1e-3)


def test_a_rate_that_is_too_high_is_halved_or_else_named_as_the_cause(run):
    job = ["rounds=10", "train.head_rate=8", "mechanism.name=fedavg"]
    guarded, diverged = run(*job), run(*job, "train.rate=1", "backtrack=false", out="diverged")
    assert guarded.accuracy > 0.6
    assert any("rates were halved" in note for note in guarded.notes)
    assert diverged.stopped_because == "training diverged"
    assert any("lower train.rate" in note for note in diverged.notes)
    absurd = run("train.optimiser=sgd", "train.rate=100", "recipe=paper", out="absurd")
    assert any("lower train.rate" in note for note in absurd.notes)


@given(st.lists(st.floats(-8, 8), min_size=4, max_size=4))
def test_a_change_in_how_common_the_classes_are_is_no_setback(shifts):
    rng = np.random.default_rng(0)
    labels = rng.choice(4, 200, p=[0.7, 0.1, 0.1, 0.1])
    logits = 2 * np.eye(4)[labels] + rng.normal(size=(200, 4))
    usual = loss_at_own_priors(logits, labels)
    assert loss_at_own_priors(logits + shifts, labels) == pytest.approx(usual, abs=0.01)
    assert loss_at_own_priors(rng.permutation(logits) + shifts, labels) > 2 * usual


def test_only_a_loss_that_still_falls_is_called_still_improving():
    assert "still improving" in convergence.remarks([4, 3, 2, 1], halvings=0)[0]
    assert convergence.remarks([4, 1.02, 1.01, 1], halvings=0) == []


def test_each_silo_is_compared_with_a_model_of_its_own_data(run):
    labels = CORPUS.train.labels
    silos = {"two classes": np.flatnonzero(labels < 2), "the rest": np.flatnonzero(labels >= 2)}
    job = ["silos=2", "rounds=12", "compare.alone=true", "compare.pooled=true"]
    summary = run(*job, corpus=replace(CORPUS, silos=silos))
    alone = {silo.name: silo.alone for silo in summary.silos}
    assert alone == pytest.approx({"two classes": 0.2, "the rest": 0.75}, abs=0.07)
    assert min(summary.accuracy, summary.pooled["accuracy"]) > 0.85
    assert summary.untuned["accuracy"] == pytest.approx(0.1, abs=0.05)


def test_a_rare_class_is_found_and_judged_by_a_fair_measure(run, tmp_path):
    train = replace(CORPUS.train, labels=(CORPUS.train.labels == 0).astype(np.int64))
    corpus = Corpus(CORPUS.task.model_copy(update={"classes": ("no", "yes")}), train, None, None)
    summary = run("rounds=8", corpus=corpus)
    logits, labels = logits_on("test", tmp_path / "run", corpus)
    assert summary.headline == "f1_macro"
    assert summary.metrics["f1_macro"] == f1_score(labels, logits.argmax(axis=1), average="macro")
    assert summary.metrics["auc"] == pytest.approx(roc_auc_score(labels, np.diff(logits)))
    assert summary.metrics["recall"]["yes"] > 0.8


def test_instruction_tuning_reports_its_answers_before_and_after(run, tmp_path):
    kind, shape = "instruction-tuning", {"hidden_size": 16, "intermediate_size": 32}
    shape |= {"num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 60}
    model = save_random_model(tmp_path / "llama", kind, "llama", **shape)
    task, chats, _ = random_data(kind, 90, size=8, classes=0)
    summary = run(f"model.name={model}", corpus=Corpus(task, Rows.of(chats), None, None))
    assert summary.untuned.keys() == summary.metrics.keys() - {"recall"} == {"loss", "exact_match"}
    exchanges = {(chat[0]["content"], chat[1]["content"]) for chat in chats}
    samples = read_accounts(tmp_path / "run").closing.outcome.samples
    assert len(samples) == 3
    assert {(sample.prompt, sample.expected) for sample in samples} <= exchanges


@pytest.mark.parametrize("source", ["first", "first/adapter", "merged"])
def test_a_run_starts_from_an_earlier_model_and_gives_it_to_no_newcomer(
    source, run, tmp_path, monkeypatch
):
    first = run("rounds=8", out="first")
    export(tmp_path / "first", tmp_path / "merged")
    sent, train = [], client.train

    def watched(message, **options):
        sent.append((notice_in(message).cargo, unpack(message.content["arrays"])))
        return train(message, **options)

    monkeypatch.setattr(client, "train", watched)
    job = [f"start_from={tmp_path / source}", "silos=6", "rounds=6", "cheaters.late=0.2"]
    rounds = []
    second = run(*job, "validation.test_every=1", on_round=rounds.append)
    assert second.earlier["accuracy"] == rounds[0].metrics["accuracy"] > first.accuracy - 0.1 > 0.7
    free = [adapter for cargo, adapter in sent if cargo is Cargo.START]
    sold = [adapter for cargo, adapter in sent if cargo is Cargo.CURRENT]
    assert len(free) >= 6
    head = slice(-330, None)  # the classifier's weights and biases
    assert max(np.abs(a[head]).max() for a in free) < min(np.abs(a[head]).max() for a in sold) / 10


def test_no_later_run_is_tested_on_rows_that_an_earlier_model_learnt(run, tmp_path):
    def held_back(out):
        split = json.loads((tmp_path / out / "split.json").read_text())
        return {*split["test"]["rows"], *split["validation"]["rows"]}

    def first_rows(count):
        return replace(CORPUS, train=CORPUS.train.select(range(count)))

    run("rounds=1", out="first", corpus=first_rows(400))
    run("rounds=1", "seed=1", f"start_from={tmp_path / 'first/adapter'}", out="second")
    run("rounds=1", "seed=2", f"start_from={tmp_path / 'second'}", out="third")
    assert held_back("third") <= held_back("second") <= held_back("first") | {*range(400, 600)}
    moved = shutil.copytree(tmp_path / "first/adapter", tmp_path / "moved")
    assert "may have trained" in " ".join(run("rounds=1", f"start_from={moved}").notes)


def test_an_earlier_head_follows_its_classes_by_name(run, tmp_path):
    first = run("rounds=8", out="first")
    reversed_rows = replace(CORPUS.train, labels=9 - CORPUS.train.labels)
    task = CORPUS.task.model_copy(update={"classes": ("new", *CORPUS.task.classes[::-1][1:])})
    second = run(f"start_from={tmp_path / 'first'}", corpus=Corpus(task, reversed_rows, None, None))
    assert second.earlier["accuracy"] == pytest.approx(0.9 * first.accuracy, abs=0.1)
    assert "The earlier model did not know these classes: new." in second.notes


def test_a_resume_on_other_data_or_weights_is_refused_by_name(run, small, tmp_path):
    model = shutil.copytree(small().model.name, tmp_path / "model")
    job = [f"model.name={model}", "rounds=4"]
    run(job[0])
    order = np.argsort(CORPUS.train.labels)
    with pytest.raises(FmflError, match="has changed since the run began: the training data"):
        run(*job, resume=True, corpus=replace(CORPUS, train=CORPUS.train.select(order)))
    weights = (model / "model.safetensors").read_bytes()
    random_vit(model, TINY | {"num_hidden_layers": 1})
    with pytest.raises(FmflError, match="are not those of this run"):
        run(*job, resume=True)
    assert read_accounts(tmp_path / "run").opening.settings["libraries"]["torch"]
    (model / "model.safetensors").write_bytes(weights)
    shutil.copy(f"{small().model.name}/config.json", model)
    assert run(*job, resume=True).rounds_completed == 4


def test_metrics_reach_tensorboard_only_when_asked(run, tmp_path):
    run(out="plain")
    assert not (tmp_path / "plain/tracking").exists()
    summary = run("track=tensorboard", "keep=last")
    events = EventAccumulator(str(tmp_path / "run/tracking/fmfl")).Reload()
    assert [event.step for event in events.Scalars("validation/loss")] == [1, 2, 3]
    assert events.Scalars("test/accuracy")[-1].value == pytest.approx(summary.accuracy)
    with pytest.raises(FmflError, match="pip install wandb"):
        run("track=wandb", out="absent")
