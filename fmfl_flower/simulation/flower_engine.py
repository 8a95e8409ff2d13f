"""`fmfl run --engine flower`: the same simulation, submitted with `flwr run` to Flower's engine."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import tomli_w

from fmfl_flower.app.folder import choose_folder
from fmfl_flower.app.resuming import as_recorded, stored_split
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.summary import Summary, summarise
from fmfl_flower.settings import Settings, to_toml
from fmfl_flower.simulation import flower_apps
from fmfl_flower.simulation.cohort import assemble
from fmfl_flower.simulation.sandbox import sandbox

SILOS_PER_GPU = 4


def run_on_flower(
    settings: Settings,
    out: str | Path,
    *,
    resume: bool = False,
    on_note: Callable[[str], None] = lambda note: None,
) -> Summary:
    """Run a simulation into `out`, on a Ray of its own or on the cluster at $RAY_ADDRESS."""
    folder = choose_folder(out, resume=resume)
    settings = as_recorded(settings, folder)
    # Loading the data here reports a fault in it before Ray takes its time to start.
    silos = len(assemble(settings, stored_split=stored_split(folder)).members)

    def relay(line: str) -> None:
        if line.startswith(flower_apps.MARK):
            on_note(line.removeprefix(flower_apps.MARK).rstrip())

    with tempfile.TemporaryDirectory(prefix="fmfl-") as scratch, sandbox() as flower:
        app = Path(scratch, "fmfl-run")
        app.mkdir()
        # The settings travel in the run config, so that a cluster's other machines get them.
        config = {"toml": to_toml(settings), "out": str(folder), "resume": resume}
        (app / "pyproject.toml").write_text(tomli_w.dumps(_project(config)), encoding="utf-8")
        outcome = flower.run(app, "--federation-config", _resources(settings, silos), on_line=relay)
    if not outcome.succeeded:
        raise FmflError(outcome.details or f"Flower's run failed:\n{outcome.log[-2000:]}")
    return summarise(folder)


def _project(config: dict) -> dict:
    module = flower_apps.__name__
    components = {"serverapp": f"{module}:server_app", "clientapp": f"{module}:client_app"}
    app = {"publisher": "fmfl", "components": components, "config": config}
    about = {"description": "One simulation", "license": "Apache-2.0"}
    project = {"name": "fmfl-run", "version": "1.0.0", **about}
    return {"project": project, "tool": {"flwr": {"app": app}}}


def _resources(settings: Settings, silos: int) -> str:
    """Return a share of the machine for each silo. Flower's default would hide the GPU."""
    import torch

    cores = 1 if "RAY_ADDRESS" in os.environ else max(1, torch.get_num_threads() // silos)
    gpus = (
        1 / SILOS_PER_GPU if torch.cuda.is_available() and settings.train.device != "cpu" else 0.0
    )
    return (
        f"num-supernodes={silos} client-resources-num-cpus={cores} client-resources-num-gpus={gpus}"
    )
