"""No command replaces a file that it did not write."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from fmfl_flower.app.folder import choose_folder
from fmfl_flower.app.stash import Stash
from fmfl_flower.cli import main
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.book import Ledger
from fmfl_flower.ledger.store import Store
from fmfl_flower.study.design import load_study
from fmfl_flower.study.results import write_results
from fmfl_flower.study.tables import Row

ROOT = Path(__file__).parents[2]
THEIRS = "text,label\nmy only copy,1\n"


@pytest.mark.parametrize(
    ("name", "command"),
    [
        ("north.csv", "statement run elm --csv north.csv"),
        ("statement-elm.csv", "statement run --csv ."),
        ("north.json", "extract run elm --out north.json"),
        ("run/report.html", "report run"),
        ("index.html", "compare run --out index.html"),
        ("node.key.pub", "deploy keygen"),
    ],
)
def test_a_users_file_is_left_and_nothing_is_written(run, fmfl, monkeypatch, name, command):
    monkeypatch.chdir(run.parent)
    Path(name).write_text(THEIRS)
    before = set(Path().rglob("*"))
    with pytest.raises(FmflError, match=f"{name} .*exists"):
        fmfl(*command.split())
    assert Path(name).read_text() == THEIRS
    assert set(Path().rglob("*")) == before


def test_a_file_is_replaced_only_by_one_of_its_own_kind(run, fmfl, tmp_path):
    (tmp_path / "empty.csv").touch()
    for silo in ("elm", "birch"):
        fmfl("statement", run, silo, "--csv", tmp_path / "empty.csv")
        fmfl("extract", run, silo, "--out", tmp_path / "extract.json")
    assert "birch" in (tmp_path / "empty.csv").read_text("utf-8")
    assert "birch" in fmfl("statement", tmp_path / "extract.json")
    fmfl("report", run)
    with pytest.raises(FmflError, match="is not a comparison"):
        fmfl("compare", run, "--out", run / "report.html")
    with pytest.raises(FmflError, match="is not an extract"):
        fmfl("extract", run, "elm", "--out", (run / "summary.json").rename(tmp_path / "kept.json"))


def test_a_plug_in_run_leaves_the_projects_own_summary(tmp_path):
    (tmp_path / "summary.json").write_text('{"best": 0.93}')
    with pytest.raises(FmflError, match="is not a run's summary"):
        Ledger(tmp_path)
    assert (tmp_path / "summary.json").read_text() == '{"best": 0.93}'


@pytest.mark.parametrize("name", ["table.md", "results.csv", "accuracy.png"])
def test_a_study_replaces_only_its_own_results(tmp_path, name):
    (file := tmp_path / "study.toml").write_text(
        'title = "T"\nmeasures = ["accuracy"]\n[grid.mechanism]\nfree = {}\n'
    )
    study, rows = load_study(file, size="small"), [Row({"a": "b"}, 1, Path(), {"accuracy": 1.0})]
    for _ in range(2):
        write_results(study, rows, tmp_path)
    (tmp_path / name).write_text(THEIRS)
    with pytest.raises(FmflError, match=name):
        write_results(study, rows, tmp_path)
    assert (tmp_path / name).read_text() == THEIRS


def test_a_silos_export_leaves_a_file_of_the_same_name(tmp_path):
    (tmp_path / "receipts.jsonl").write_text('{"shop": "corner", "total": 12}\n')
    done = subprocess.run(["sh", ROOT / "deploy/silo", "export", tmp_path], capture_output=True)
    assert done.returncode == 1 and b"not from an earlier export" in done.stderr


def test_old_state_is_cleared_and_no_other_file(tmp_path):
    stash = Stash(tmp_path)
    for number in (1, 2):
        stash.save(number, {"group": {"part": np.zeros(1)}})
    (tmp_path / "state/mine.safetensors").touch()
    stash.keep_only(2)
    left = sorted(file.name for file in (tmp_path / "state").iterdir())
    assert left == ["mine.safetensors", "round-2.v1.safetensors"]


def test_there_is_no_resuming_a_mistyped_folder_or_an_emptied_ledger(run):
    with pytest.raises(FmflError, match="holds no run to resume"):
        choose_folder(run.with_name("rnu"), resume=True)
    (run / "ledger.sqlite").write_bytes(b"")
    with pytest.raises(FmflError, match=r"its ledger\.sqlite is empty"):
        choose_folder(run, resume=True)
    with pytest.raises(FmflError, match="is not empty and holds no run"):
        choose_folder(run, resume=False)
    with pytest.raises(FmflError, match="every silo would pay again"):
        Ledger(run, resume=True)


def test_a_run_that_died_as_it_began_can_be_started_again(tmp_path):
    Ledger(tmp_path).close()
    assert choose_folder(tmp_path, resume=False) == tmp_path


def test_the_ledger_asks_for_a_full_flush_of_the_drive(run):
    store = Store(run)
    assert store._db.execute("PRAGMA fullfsync").fetchone() == (1,)
    store.close()


def test_an_escape_in_an_error_does_not_reach_the_terminal(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["fmfl", "verify", "a\x1b]0;title\x07"])
    monkeypatch.setattr("gc.set_threshold", lambda _: None)
    with pytest.raises(SystemExit):
        main()
    assert r"a\x1b]0;title\x07" in capsys.readouterr().err
