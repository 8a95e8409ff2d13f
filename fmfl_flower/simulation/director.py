"""The server's side of a simulation, the same on either engine."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fmfl_flower.app.resuming import SPLIT
from fmfl_flower.app.server import Server, ServerData
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.records import Round
from fmfl_flower.ledger.summary import Summary
from fmfl_flower.simulation import trained_rows
from fmfl_flower.simulation.cohort import Cohort
from fmfl_flower.simulation.silos import QUERY

if TYPE_CHECKING:
    from fmfl_flower.training.trainer import Trainer


def direct(
    grid: Grid,
    cohort: Cohort,
    trainer: "Trainer",
    out: Path,
    *,
    resume: bool,
    artefacts: bool = True,
    on_note: Callable[[str], None],
    on_round: Callable[[Round], None] | None = None,
) -> Summary:
    """Enrol the cohort, whose silos are the grid's nodes, and run the federation."""
    answers = roll_call(grid)
    names = {node: cohort.members[answers[node]["partition-id"]].name for node in answers}
    known = cohort.settings.mechanism.kind.knows
    held = np.concatenate([member.rows for member in cohort.members])
    keys = cohort.corpus.train.fingerprints.loose[held]
    learnt = trained_rows.to_json(keys, cohort.settings.start_from)
    data = ServerData(
        task=cohort.corpus.task,
        validation=cohort.split.validation.rows,
        test=cohort.split.test.rows,
        digests=cohort.digests,
        notes=cohort.split.notes,
        files={SPLIT: cohort.split.to_json(), trained_rows.TRAINED_ROWS: learnt},
        pooled=cohort.corpus.train.select(np.sort(held)),
    )
    return Server(
        grid=grid,
        settings=cohort.settings,
        out=out,
        trainer=trainer,
        data=data,
        names=lambda grid: names,
        enrolments={member.name: member.enrolment(known) for member in cohort.members},
        resume=resume,
        seed=cohort.settings.seed,
        artefacts=artefacts,
        on_note=on_note,
        on_round=on_round,
        silo_memory=SiloMemory(grid, names),
    ).run()


def roll_call(grid: Grid) -> dict[int, Any]:
    return ask(grid, "roll_call", {node: {} for node in grid.get_node_ids()})


class SiloMemory:
    """What the simulated silos remember: forecasts, and a cheater's past."""

    def __init__(self, grid: Grid, names: Mapping[int, str]) -> None:
        self._grid = grid
        self._names = names

    def save(self) -> dict[str, bytes]:
        answers = ask(self._grid, "save", {node: {} for node in self._names})
        for node, name in self._names.items():
            if "fault" in answers[node]:
                raise FmflError(f"the simulation of {name} failed: {answers[node]['fault']}")
        return {name: answers[node]["state"] for node, name in self._names.items()}

    def restore(self, states: Mapping[str, bytes]) -> None:
        ask(self._grid, "restore", {node: {"state": states[n]} for node, n in self._names.items()})


def ask(grid: Grid, query: str, questions: Mapping[int, dict[str, Any]]) -> dict[int, Any]:
    messages = [
        Message(
            RecordDict({QUERY: ConfigRecord(question)}),
            dst_node_id=node,
            message_type=f"query.{query}",
        )
        for node, question in questions.items()
    ]
    answers = {}
    for reply in grid.send_and_receive(messages):
        if reply.has_error():
            raise FmflError(f"a simulated silo failed: {reply.error.reason}")
        answers[reply.metadata.src_node_id] = reply.content[QUERY]
    return answers
