"""Runs a study's trials, one after another, and skips those that are finished."""

import math
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout

from fmfl_flower.app.recipe import with_recipe, with_work
from fmfl_flower.app.server import load_trainer
from fmfl_flower.errors import FmflError
from fmfl_flower.frozen import Frozen
from fmfl_flower.ledger.files import replace_file
from fmfl_flower.ledger.store import holds_run
from fmfl_flower.reputation import ReputationSettings
from fmfl_flower.reputation.records import History
from fmfl_flower.simulation.local import run_local
from fmfl_flower.study.design import Procedure, Study, Trial
from fmfl_flower.study.features import WIDTH, frozen_features
from fmfl_flower.study.linear import LinearHead
from fmfl_flower.study.measures import MEASURES, Books
from fmfl_flower.study.tables import Row
from fmfl_flower.study.testchain import local_chain
from fmfl_flower.training.corpus import Corpus, load_corpus

FINISHED = "finished.json"


class Finished(Frozen):
    """Marks a trial as whole. Its measures are read from its last task's ledger."""

    version: Literal[1] = 1
    adapter_bytes: int


class Workshop:
    """Keeps the latest data and model loaded, since neighbouring trials mostly share them."""

    def __init__(self, feature_cache: Path) -> None:
        self._feature_cache = feature_cache
        self._held: dict[str, tuple[object, Any]] = {}

    def equip(self, trial: Trial) -> tuple[Corpus, Any]:
        settings, rows = trial.settings, trial.procedure.rows
        if trial.procedure.linear_head:
            corpus = self._latest(
                "corpus",
                (settings.data, settings.model, rows),
                lambda: frozen_features(settings, rows=rows, cache=self._feature_cache),
            )
            train = with_work(settings).train
            return corpus, LinearHead(settings.model, train, corpus.task, width=WIDTH)
        corpus = self._latest("corpus", settings.data, lambda: load_corpus(settings.data))
        needs = (settings.model, with_recipe(settings, corpus.task).train, corpus.task)
        return corpus, self._latest("trainer", needs, lambda: load_trainer(settings, corpus.task))

    def _latest(self, slot: str, needs: object, load: Callable[[], Any]) -> Any:
        if slot not in self._held or self._held[slot][0] != needs:
            self._held.pop(slot, None)  # frees its memory before the next one loads
            self._held[slot] = (needs, load())
        return self._held[slot][1]


def run_study(
    study: Study, out: Path, workshop: Workshop, on_trial: Callable[[str], None] = lambda _: None
) -> list[Row]:
    """Run what is left of a study under `out`, and return the measures of all its trials."""
    rows = []
    try:
        with FileLock(out / ".lock", blocking=False):
            for number, trial in enumerate(study.trials, start=1):
                folder = out / "runs" / trial.key
                if not (folder / FINISHED).exists():
                    on_trial(f"{number}/{len(study.trials)}: {trial}")
                    _run_trial(trial, folder, workshop)
                finished = Finished.model_validate_json((folder / FINISHED).read_bytes())
                last = folder / f"task-{trial.procedure.tasks}"
                books = Books.read(last, adapter_bytes=finished.adapter_bytes)
                measures = {name: MEASURES[name].of(books) for name in study.design.measures}
                rows.append(Row(trial.labels, trial.settings.seed, last.relative_to(out), measures))
    except Timeout:
        raise FmflError(f"another study is running in {out}") from None
    return rows


def _run_trial(trial: Trial, folder: Path, workshop: Workshop) -> None:
    corpus, trainer = workshop.equip(trial)
    settings, procedure = trial.settings, trial.procedure
    # A long run goes on from its last round. A short one, or a series of tasks, starts again.
    resumable = procedure.tasks == 1 and not procedure.linear_head
    if folder.exists() and not resumable:
        shutil.rmtree(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if procedure.tasks > 1:
            store = folder / "reputation.json"
            reputation = ReputationSettings(store=store)
            if procedure.chain:
                reputation = stack.enter_context(local_chain()).settings(store)
            settings = settings.model_copy(update={"reputation": reputation})
        for task in range(1, procedure.tasks + 1):
            if task > 1 and procedure.tampered:
                _tamper(store, procedure)
            run_local(
                settings,
                folder / f"task-{task}",
                resume=holds_run(folder / f"task-{task}"),
                corpus=corpus,
                trainer=trainer,
                artefacts=not procedure.linear_head,
            )
    finished = Finished(adapter_bytes=trainer.initial_adapter(0).nbytes)
    replace_file(folder / FINISHED, finished.model_dump_json())


def _tamper(store: Path, procedure: Procedure) -> None:
    """Move every stored score of the last task's worst silos toward 1, as they would like to."""
    history = History.read(store)
    latest = history.tasks[-1]
    count = math.ceil(round(procedure.tampered * len(latest), 9))
    forgers = sorted(latest, key=latest.__getitem__)[:count]
    for record in history.records:
        for name in record.scores.keys() & forgers:
            record.scores[name] += procedure.degree * (1 - record.scores[name])
    history.write(store)
