"""The ServerApp of a deployment."""

import logging
from pathlib import Path
from typing import Any

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fmfl_flower.app.resuming import as_recorded
from fmfl_flower.app.scoring import examples_a_round, validation_size
from fmfl_flower.app.server import Server, ServerData, load_trainer
from fmfl_flower.deploy.grid import PromptGrid, await_silos
from fmfl_flower.deploy.link import ROSTER
from fmfl_flower.deploy.roster import Roster
from fmfl_flower.deploy.runs import enrol, on_record, standings_before
from fmfl_flower.deploy.validation import draw_rows
from fmfl_flower.settings import settings_from_run_config
from fmfl_flower.terminal import printable

app = ServerApp()


@app.main()
def main(flower_grid: Grid, context: Context) -> None:
    from fmfl_flower.training.corpus import load_corpus

    logging.getLogger("flwr").setLevel(logging.WARNING)
    config: Any = context.run_config
    grid: Any = PromptGrid(flower_grid)
    out = Path(config["out"])
    settings = as_recorded(settings_from_run_config(config), out)
    standings = standings_before(out)
    enrolments = enrol(Roster.read(ROSTER), standings) | on_record(out)

    def names(grid: Grid) -> dict[int, str]:
        connected = await_silos(grid, (), patience=0)
        for name, enrolment in enrol(Roster.read(ROSTER), standings).items():
            enrolments.setdefault(name, enrolment)  # it was added in mid-run
        return connected

    corpus = load_corpus(settings.validation_data)
    task = corpus.task
    rows = sum(each.size or len(corpus.train) for each in enrolments.values())
    examples = examples_a_round(settings, silos=len(enrolments), rows=rows)
    size = validation_size(settings, task, examples=examples)
    test_size = settings.validation.test_size
    drawn = draw_rows(corpus, out, size=size, test_size=test_size, seed=settings.seed)
    print(corpus.without_test().inventory, *map(printable, drawn.notes), sep="\n", flush=True)
    trainer = load_trainer(settings, task)

    members = Roster.read(ROSTER).silos
    print(f"Waiting for {', '.join(members)}", flush=True)
    await_silos(grid, members, patience=config["wait"])
    data = ServerData(
        task=task,
        validation=drawn.validation,
        test=drawn.test,
        digests={"the validation data": corpus.digest},
        notes=drawn.notes,
        files=drawn.files,
    )
    Server(
        grid=grid,
        settings=settings,
        out=out,
        trainer=trainer,
        data=data,
        names=names,
        enrolments=enrolments,
        resume=config["resume"],
        seed=None,
        standing_orders=False,
        timeout=config["timeout"],
        on_note=lambda note: print(printable(note), flush=True),
    ).run()
