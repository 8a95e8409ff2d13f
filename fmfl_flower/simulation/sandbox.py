"""A private local SuperLink for `flwr run`: its own port and home, and no process left behind.

Left alone, `flwr run` starts a daemon that outlives it, keeps the first caller's folder and
environment, and exits with 0 even when the app fails.
"""

import json
import os
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from huggingface_hub.constants import HF_HOME

from fmfl_flower.errors import FmflError
from fmfl_flower.privacy import NO_CALLS_HOME

START_TIMEOUT_SECONDS = 120
STOP_TIMEOUT_SECONDS = 5
# Flower's own SuperLink, tied to its parent as its workers are to it: a kill of ours ends them all.
SUPERLINK = """
import os
from flwr.supercore.app_utils import start_parent_process_monitor
from flwr.superlink.cli import flower_superlink
start_parent_process_monitor(os.getppid())
flower_superlink()
"""


@dataclass(frozen=True)
class Outcome:
    """How a Flower run ended, in the SuperLink's words."""

    succeeded: bool
    details: str
    log: str


@dataclass(frozen=True)
class Sandbox:
    """Flower's commands reach the private SuperLink when they run under `env`."""

    env: Mapping[str, str]

    def run(
        self, app: Path, *options: str, on_line: Callable[[str], object] = lambda line: None
    ) -> Outcome:
        """Run `flwr run APP --stream OPTIONS` to its end."""
        lines = []
        with subprocess.Popen(
            ["flwr", "run", str(app), "--stream", *options],
            env=self.env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        ) as stream:
            try:
                for line in stream.stdout or ():
                    lines.append(line)
                    on_line(line)
            except BaseException:
                stream.kill()
                raise
        log = "".join(lines)
        if stream.returncode:
            return Outcome(succeeded=False, details="Flower did not start the run", log=log)
        listing = subprocess.check_output(["flwr", "list", "--format", "json"], env=self.env)
        latest = max(json.loads(listing)["runs"], key=lambda run: run["pending-at"])
        return Outcome(latest["status"] == "finished:completed", latest["status-details"], log)


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def private_environment(home: Path) -> dict[str, str]:
    """Return an environment in which Flower and Ray keep to `home` and call nobody."""
    # Without this file Ray asks the cloud providers' metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    on_its_own = {"RAY_ADDRESS": "local", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    return {
        **({} if "RAY_ADDRESS" in os.environ else on_its_own),
        "FMFL_HOME": str(Path.home() / ".fmfl"),
        **os.environ,
        **NO_CALLS_HOME,
        "HOME": str(home),
        "HF_HOME": HF_HOME,
        "PYTHONUSERBASE": site.getuserbase(),
        "PYTHONUNBUFFERED": "1",
        "PATH": os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")]),
        "FLWR_HOME": str(home / ".flwr"),
        "FLWR_LOCAL_SUPERLINK_HTTP_API_PORT": str(free_port()),
    }


@contextmanager
def sandbox(folder: Path | None = None) -> Iterator[Sandbox]:
    """Keep a SuperLink up for simulations. Their relative paths start from `folder`."""
    with tempfile.TemporaryDirectory(prefix="fmfl-") as scratch:
        env = private_environment(Path(scratch))
        port = env["FLWR_LOCAL_SUPERLINK_HTTP_API_PORT"]
        log = Path(scratch, "superlink.log")
        control = f"--control-api-address=127.0.0.1:{free_port()}"
        addresses = ["--host=127.0.0.1", f"--port={port}", control]
        with log.open("w") as sink:
            link = psutil.Popen(
                [sys.executable, "-c", SUPERLINK, "--insecure", "--simulation", *addresses],
                env=env,
                cwd=folder,
                stdout=sink,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # Ctrl-C must not scatter the tree before it is listed
            )
        try:
            if not _listens(link, int(port)):
                raise FmflError(f"Flower's SuperLink did not start:\n{log.read_text()}")
            yield Sandbox(env)
        finally:
            end_tree(link)


def end_tree(root: psutil.Process) -> None:
    """End a process that we started, and all that it started."""
    with suppress(psutil.NoSuchProcess):
        tree = [root, *root.children(recursive=True)]
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(tree, timeout=STOP_TIMEOUT_SECONDS)


def _listens(link: psutil.Popen, port: int) -> bool:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while link.poll() is None and time.monotonic() < deadline:
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True
        time.sleep(0.1)
    return False
