"""The local engine: the real strategy and ClientApp in one process, all silos in one batch."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fmfl_flower.app.folder import choose_folder
from fmfl_flower.app.resuming import as_recorded, stored_split
from fmfl_flower.app.server import load_trainer
from fmfl_flower.ledger.records import Round
from fmfl_flower.ledger.summary import Summary
from fmfl_flower.settings import Settings
from fmfl_flower.simulation.cohort import assemble
from fmfl_flower.simulation.director import direct
from fmfl_flower.simulation.grid import LocalGrid
from fmfl_flower.simulation.lockstep import Lockstep
from fmfl_flower.simulation.silos import Silos, silo_app

if TYPE_CHECKING:
    from fmfl_flower.training.corpus import Corpus
    from fmfl_flower.training.trainer import Trainer


def run_local(
    settings: Settings,
    out: str | Path,
    *,
    resume: bool = False,
    on_round: Callable[[Round], None] | None = None,
    on_note: Callable[[str], None] = lambda note: None,
    corpus: "Corpus | None" = None,
    trainer: "Trainer | None" = None,
    artefacts: bool = True,
) -> Summary:
    """Run a simulation into the folder `out`.

    A `corpus` or a `trainer` takes the place of the one that the settings name; anything with a
    `Trainer`'s methods will do. Without `artefacts` only the books and the settings are written:
    no adapter, no report, and nothing to resume from.
    """
    folder = choose_folder(out, resume=resume)
    settings = as_recorded(settings, folder)
    cohort = assemble(settings, corpus, stored_split=stored_split(folder))
    on_note(str(cohort))
    loaded = trainer or load_trainer(settings, cohort.corpus.task)
    lockstep = Lockstep(loaded)
    silos = Silos(cohort, lambda plan: loaded, lockstep)
    for member in cohort.members:
        silos.site(member, loaded)  # a corrupt row is reported before anything is written
    grid = LocalGrid(
        silo_app(lambda context: silos),
        [{"partition-id": index} for index in range(len(cohort.members))],
        map_messages=lockstep.map,
    )
    return direct(
        grid,
        cohort,
        loaded,
        folder,
        resume=resume,
        artefacts=artefacts,
        on_note=on_note,
        on_round=on_round,
    )
