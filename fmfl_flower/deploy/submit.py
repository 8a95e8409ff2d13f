"""Starts a run and follows it. It runs in the SuperLink's container, the only way to control it."""

import os
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import httpx
import tomli_w
from pydantic import Field

from fmfl_flower.app.folder import SETTINGS
from fmfl_flower.deploy.link import READY, RUNS, control_client, unfinished_runs
from fmfl_flower.errors import FmflError
from fmfl_flower.frozen import Frozen
from fmfl_flower.settings import load_settings, to_toml
from fmfl_flower.simulation.sandbox import Sandbox

RUN_SETTINGS = Path("/settings/run.toml")
START_TIMEOUT_SECONDS = 300
FLOWERS_CHATTER = re.compile(r"\S*INFO |Using SuperLink|Successfully ")


class Job(Frozen):
    run: str = Field(description="The name of the run's folder.")
    overrides: tuple[str, ...] = Field(default=(), description="Changes to settings, KEY=VALUE.")
    resume: bool = Field(default=False, description="Go on from the last whole round.")
    timeout: float = Field(default=3600, gt=0, description="Seconds that a round may take.")
    wait: float = Field(default=120, ge=0, description="Seconds to wait for all silos to connect.")


def write_app(folder: Path, job: Job) -> None:
    """Write the Flower app. It holds no code, only the names of what every image already has."""
    out = RUNS / job.run
    source = out / SETTINGS if job.resume and (out / SETTINGS).exists() else RUN_SETTINGS
    app = {
        "publisher": "fmfl",
        "components": {
            "serverapp": "fmfl_flower.deploy.server:app",
            "clientapp": "fmfl_flower.deploy.relay:app",
        },
        "config": {
            "toml": to_toml(load_settings(source, job.overrides)),
            "out": str(out),
            **job.model_dump(include={"resume", "timeout", "wait"}),
        },
    }
    project = {
        "name": "fmfl-job",
        "version": "1.0.0",
        "description": "A run",
        "license": "Apache-2.0",
    }
    document = {"project": project, "tool": {"flwr": {"app": app}}}
    (folder / "pyproject.toml").write_text(tomli_w.dumps(document))


def submit(job: Job) -> None:
    if _runs_going():
        raise FmflError("A run is going. `fmfl deploy down` stops it; --resume takes it up.")
    with tempfile.TemporaryDirectory() as scratch:
        app = Path(scratch, "fmfl-job")
        app.mkdir()
        write_app(app, job)
        outcome = Sandbox(os.environ).run(app, on_line=_pass_on)
    if not outcome.succeeded:
        raise FmflError(f"The run did not complete: {outcome.details}")


def _pass_on(line: str) -> None:
    if not FLOWERS_CHATTER.match(line):
        print(line, end="")


def _runs_going() -> list[int]:
    """Wait for the SuperLink, and ask it. Until it answers, READY may be the last container's."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    with control_client() as control:
        while time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                unfinished_runs(control)
                if READY.exists():
                    return unfinished_runs(control)
            time.sleep(0.5)
    raise FmflError("The SuperLink did not start: see `docker compose logs superlink`.")


if __name__ == "__main__":
    try:
        submit(Job.model_validate_json(sys.argv[1]))
    except FmflError as error:
        sys.exit(str(error))
