"""The simulation as a Flower app, for `flwr run`."""

import sys
import time
from functools import lru_cache, partial
from pathlib import Path
from textwrap import indent

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp
from rich.console import Console

from fmfl_flower.app.client import planned_trainer
from fmfl_flower.app.display import print_summary
from fmfl_flower.app.folder import choose_folder
from fmfl_flower.app.resuming import as_recorded, stored_split
from fmfl_flower.app.server import load_trainer
from fmfl_flower.settings import Settings, settings_from_run_config
from fmfl_flower.simulation.cohort import assemble
from fmfl_flower.simulation.director import direct, roll_call
from fmfl_flower.simulation.silos import Silos, silo_app
from fmfl_flower.terminal import printable_lines

# Marks our lines among Flower's and Ray's.
MARK = "fmfl: "
GPU_UNUSED = (
    "This machine has a GPU, but Flower hides it from the silos, so they train on the CPU. Add "
    '--federation-config "client-resources-num-gpus=0.25" to use it'
)

server_app = ServerApp()


@server_app.main()
def main(grid: Grid, context: Context) -> None:
    config = context.run_config
    settings = settings_from_run_config(config)
    resume = config.get("resume") is True
    folder = choose_folder(str(config.get("out", "")), resume=resume)
    settings = as_recorded(settings, folder)
    server_has = _has_gpu()  # torch loads while Ray starts
    answers = _wait_for_all(grid)
    if settings.silos not in (None, len(answers)):
        _say(f"There is one silo for each of Flower's {len(answers)} nodes, not {settings.silos}")
    settings = _for_nodes(settings, len(answers))
    silos_have = any(answer["gpu"] for answer in answers)
    settings = on_silos_device(settings, server_has=server_has, silos_have=silos_have)
    cohort = assemble(settings, stored_split=stored_split(folder))
    _say(str(cohort))
    summary = direct(
        grid,
        cohort,
        load_trainer(settings, cohort.corpus.task),
        folder,
        resume=resume,
        on_note=_say,
    )
    print_summary(summary, folder, Console(file=sys.stdout, width=120))


def on_silos_device(settings: Settings, *, server_has: bool, silos_have: bool) -> Settings:
    """Keep the server off a GPU that the silos lack, or it would pick a resolution beyond them."""
    if silos_have or not server_has or settings.train.device == "cpu":
        return settings
    _say(GPU_UNUSED)
    return settings.model_copy(
        update={"train": settings.train.model_copy(update={"device": "cpu"})}
    )


def _wait_for_all(grid: Grid) -> list:
    """Return every node's answer to a roll call. Nodes are still registering as the app starts."""
    while True:
        answers = list(roll_call(grid).values())
        if answers and len(answers) == answers[0]["num-partitions"]:
            return answers
        time.sleep(0.1)


def _for_nodes(settings: Settings, nodes: int) -> Settings:
    return settings.model_copy(update={"silos": nodes})


def _say(line: str) -> None:
    print(indent(printable_lines(line), MARK), flush=True)


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def _silos_for(context: Context) -> Silos:
    return _silos(tuple(context.run_config.items()), int(context.node_config["num-partitions"]))


# A Ray actor serves many nodes for a whole run, so these load the data and the model once.
@lru_cache(maxsize=1)
def _silos(run_config: tuple, nodes: int) -> Silos:
    config = dict(run_config)
    settings = _for_nodes(settings_from_run_config(config), nodes)
    split = stored_split(Path(config["out"]).expanduser()) if config.get("resume") is True else None
    cohort = assemble(settings, stored_split=split)
    return Silos(cohort, partial(planned_trainer, device=settings.train.device))


client_app = silo_app(_silos_for, facts=lambda: {"gpu": _has_gpu()})
