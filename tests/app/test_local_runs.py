import json
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks.miniature import patterns
from fmfl_flower.app import client
from fmfl_flower.app.server import load_trainer
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.reading import read_entries
from fmfl_flower.ledger.summary import summarise
from fmfl_flower.settings import load_settings
from fmfl_flower.settings.sources import presets
from fmfl_flower.simulation import local
from fmfl_flower.simulation.cohort import assemble
from fmfl_flower.simulation.local import run_local

CORPUS = patterns(600, side=8)


def rounds_of(folder):
    return [entry for entry in read_entries(folder) if entry.kind == "round"]


@pytest.fixture(scope="module")
def trainer(small):
    return load_trainer(small(), CORPUS.task)


@pytest.fixture
def run(small, trainer, tmp_path):
    def run(*overrides, out="run", **options):
        given = {"corpus": CORPUS, "trainer": trainer, "artefacts": False} | options
        run_local(small(*overrides), tmp_path / out, **given)
        return rounds_of(tmp_path / out)

    return run


def test_the_seed_alone_decides_a_run_whatever_the_node_ids(run, monkeypatch):
    job = ["silos=5", "rounds=5", "sampled=0.6", "cheaters.noise=0.2"]
    first, other_seed = run(*job, out="first"), run(*job, "seed=1", out="other")
    grid = local.LocalGrid
    monkeypatch.setattr(local, "LocalGrid", lambda app, nodes, **k: grid(app, nodes[::-1], **k))
    assert run(*job, out="reversed") == first
    assert other_seed[-1].model_hash != first[-1].model_hash


def test_a_round_trains_all_silos_in_one_call(run, trainer, monkeypatch):
    calls, train = [], trainer.train
    monkeypatch.setattr(trainer, "train", lambda jobs: calls.append(len(jobs)) or train(jobs))
    run("silos=7", "mechanism.name=paper", "rounds=1")
    assert calls == [7]


@pytest.mark.parametrize(
    ("overrides", "claims", "scores_a_silo"),
    [
        (["participation.forced=true"], set(), 0),
        ([], set(), 1),
        (["mechanism.name=paper"], {"accuracy", "loss-gain"}, 2),
    ],
)
def test_silos_score_only_what_is_read_and_keep_their_loss_to_themselves(
    overrides, claims, scores_a_silo, run, trainer, monkeypatch
):
    scored, score = [], trainer.score
    monkeypatch.setattr(trainer, "score", lambda pairs: scored.extend(pairs) or score(pairs))
    [only] = run("rounds=1", *overrides)
    assert only.lines[0].claims.keys() == {"num-examples", *claims}
    assert len(scored) == 3 * scores_a_silo


def test_a_run_that_the_silos_end_reports_on_its_final_adapter(run):
    job = ["rounds=30", "participation.budget=25", "mechanism.p_max=20"]
    rounds = run(*job, "validation.test_every=1000")
    assert 1 < len(rounds) < 30
    assert [bool(entry.metrics) for entry in rounds] == [True, *[False] * (len(rounds) - 2), True]
    assert rounds[-1].metrics == run(*job, "validation.test_every=1", out="each")[-1].metrics
    assert len(run(*job, "participation.forced=true", "rounds=12", out="forced")) == 12


def test_each_silo_can_have_limits_of_its_own(run):
    own = "participation.silos={silo-1={budget=19}, silo-2={value=10}}"
    answers = [line.answer for line in run(own, "participation.budget=20")[0].lines]
    assert [answer.accept for answer in answers] == [False, False, True]
    assert "budget" in answers[0].reason and "worth less" in answers[1].reason
    with pytest.raises(FmflError, match=r"no silo 'silo1'\. Did you mean silo-1"):
        run("participation.silos.silo1.budget=5", out="misnamed")


def test_a_fault_in_a_simulated_silo_ends_the_run_and_blames_nobody(run, monkeypatch, tmp_path):
    train = client.train

    def faulty(message, *, site, **options):
        if site.name == "silo-2" and message.content["config"]["server-round"] == 2:
            raise KeyError("lost")
        return train(message, site=site, **options)

    monkeypatch.setattr(client, "train", faulty)
    with pytest.raises(FmflError, match="silo-2 failed: KeyError"):
        run("mechanism.name=fedavg")
    assert len(rounds_of(tmp_path / "run")) == 1


def test_a_longer_run_can_be_resumed_but_not_a_different_one(run, tmp_path):
    run = partial(run, "schedule=constant")  # else the rates depend on the run's length
    run(artefacts=True)
    saved = (tmp_path / "run/settings.toml").read_text()
    with pytest.raises(FmflError, match=r"rate_decay was 1\.0 and is now 0\.5"):
        run("rate_decay=0.5", resume=True)
    assert (tmp_path / "run/settings.toml").read_text() == saved
    extended, straight = run("rounds=5", resume=True, artefacts=True), run("rounds=5", out="five")
    assert [entry.model_hash for entry in extended] == [entry.model_hash for entry in straight]
    bills = [[silo.paid for silo in summarise(tmp_path / out).silos] for out in ("run", "five")]
    assert bills[0] == bills[1]


@pytest.mark.parametrize("preset", presets())
def test_every_preset_runs_and_is_told_only_the_types_that_it_is_to_know(
    preset, small_job, tmp_path
):
    settings = load_settings(preset, [*small_job, "silos=4", "model.resolution=8"])
    summary = run_local(settings, tmp_path, corpus=CORPUS, artefacts=False)
    assert summary.rounds_completed >= 1
    for enrolment in next(read_entries(tmp_path)).enrolments.values():
        assert enrolment.declared.keys() == set(settings.mechanism.kind.knows)


def test_validation_test_and_silo_rows_never_overlap(small):
    cohort = assemble(small("silos=20"), CORPUS)
    recorded = json.loads(cohort.split.to_json())
    parts = [recorded["validation"]["rows"], recorded["test"]["rows"]]
    parts += [member.rows for member in cohort.members]
    assert sorted(np.concatenate(parts)) == list(range(len(CORPUS.train)))
    assert list(map(len, parts[:2])) == [60, 120]


def test_a_sources_own_test_split_is_sampled_and_costs_the_silos_nothing(small):
    corpus = replace(CORPUS, test=patterns(300, side=8).train)
    split = assemble(small("validation.test_size=50", "validation.size=20"), corpus).split
    assert (split.test.source, len(split.test.rows), len(split.left)) == ("test", 50, 580)


def test_real_silos_keep_their_names_and_rows_however_small(small_job):
    silos = {"=1+1": np.arange(1), "north": np.arange(1, 300), "south": np.arange(300, 600)}
    corpus = replace(CORPUS, silos=silos)
    for seed in range(10):
        members = assemble(load_settings(None, [*small_job, f"seed={seed}"]), corpus).members
        assert [member.name for member in members] == list(silos)
        assert all(len(m.rows) and set(m.rows) <= set(silos[m.name]) for m in members)
    with pytest.raises(FmflError, match="the data names 3 silos, but 4"):
        assemble(load_settings(None, ["silos=4"]), corpus)


def test_other_cheaters_or_another_mechanism_meet_the_same_silos(small):
    plain = assemble(small(), CORPUS).members
    other = assemble(small("cheaters={noise=0.4}", "mechanism.name=paper"), CORPUS).members
    for one, another in zip(plain, other, strict=True):
        assert np.array_equal(one.rows, another.rows)
        assert one.types == another.types
        assert 1 <= one.types["link_cost"] <= 10
