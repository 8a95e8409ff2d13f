"""Docker and Compose, and the files that we hand to them."""

import os
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from fmfl_flower.errors import FmflError

PACKAGE = Path(__file__).parent.parent
# A wheel has the compose files and deploy/ inside the package, a checkout beside it.
ASSETS = PACKAGE / "assets" if (PACKAGE / "assets").is_dir() else PACKAGE.parent
UNPRIVILEGED = 10001


def docker(*arguments: str | Path, capture: bool = False) -> str:
    """Run a Docker command. It prints to the terminal, unless its output is captured."""
    return _run(["docker", *arguments], cwd=None, capture=capture)


def compose(project: Path, *arguments: str | Path, capture: bool = False) -> str:
    """Run Compose on the project that the folder's .env describes."""
    return _run([*_compose(), "--env-file", ".env", *arguments], cwd=project, capture=capture)


def require_docker() -> None:
    """Fail before any work is done if the engine or Compose is missing."""
    docker("version", capture=True)
    _compose()


def env_text(variables: Mapping[str, object]) -> str:
    """Return variables as the lines of a .env file, in which nothing is expanded."""
    quoted = {name: str(value).replace("'", "\\'") for name, value in variables.items()}
    return "".join(f"{name}='{value}'\n" for name, value in quoted.items())


def container_user() -> str:
    """Return the user that containers run as: the caller, unless that is root."""
    return f"{os.getuid()}:{os.getgid()}" if os.getuid() else f"{UNPRIVILEGED}:{UNPRIVILEGED}"


def hand_over(*paths: Path) -> None:
    """Give files to `container_user`, so that they need not be open to everyone."""
    if os.getuid() == 0:
        for path in paths:
            for each in (path, *path.rglob("*")):
                os.lchown(each, UNPRIVILEGED, UNPRIVILEGED)


@cache
def _compose() -> tuple[str, ...]:
    """Return Docker's plugin, or else the program that Debian and conda-forge ship."""
    with suppress(FmflError):
        docker("compose", "version", capture=True)
        return "docker", "compose"
    if shutil.which("docker-compose"):
        return ("docker-compose",)
    raise FmflError("Docker Compose is not installed.")


def _run(command: list[str | Path], *, cwd: Path | None, capture: bool) -> str:
    if not shutil.which(command[0]):
        raise FmflError("Docker is not installed, or `docker` is not on the PATH.")
    done = subprocess.run(
        command,
        cwd=cwd,
        env={"COMPOSE_PROGRESS": "quiet", **os.environ},
        stdin=subprocess.DEVNULL,
        capture_output=capture,
        text=True,
    )
    if done.returncode:
        cause = f":\n{done.stderr.strip()}" if capture else ", for the reason given above."
        raise FmflError(f"Docker failed{cause}")
    return done.stdout or ""
