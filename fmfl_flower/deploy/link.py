"""The SuperLink's container: Flower's SuperLink, with its registered keys kept to the roster."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
import tomli_w
from flwr.proto.control_pb2 import (
    ListNodesRequest,
    ListRunsRequest,
    RegisterNodeRequest,
    StopRunRequest,
    UnregisterNodeRequest,
)
from flwr.supercore.control import ControlHttpClient

from fmfl_flower.deploy.credentials import as_flower_stores_it
from fmfl_flower.deploy.roster import Roster

ROSTER = Path("/settings/roster.json")
RUNS = Path("/runs")
# The gateway stays shut until this exists, so a key revoked while we were down never gets in.
READY = Path("/gate/open")
AUTHORITY = "/tls/ca.crt"
CONTROL_ADDRESS = "127.0.0.1:8443"
SUPERLINK = (
    "flower-superlink",
    "--host=0.0.0.0",
    "--port=8443",
    "--database=/state/link.sqlite",
    f"--ssl-ca-certfile={AUTHORITY}",
    "--ssl-certfile=/tls/link.crt",
    "--ssl-keyfile=/tls/link.key",
    "--enable-supernode-auth",
    "--disable-runtime-dependency-installation",
)


def control_client() -> ControlHttpClient:
    return ControlHttpClient.from_server_address(CONTROL_ADDRESS, False, AUTHORITY, [])


def unfinished_runs(control: ControlHttpClient) -> list[int]:
    runs = control.ListRuns(ListRunsRequest()).run_dict
    return [run_id for run_id, run in runs.items() if run.status.status != "finished"]


def register(control: ControlHttpClient, roster: Roster) -> None:
    """Make the SuperLink accept the roster's keys and no others."""
    members = {as_flower_stores_it(silo.node_key): name for name, silo in roster.silos.items()}
    known = control.ListNodes(ListNodesRequest()).nodes_info
    for node in known:
        if node.public_key not in members and node.status != "unregistered":
            control.UnregisterNode(UnregisterNodeRequest(node_id=node.node_id))
    for key in members.keys() - {node.public_key for node in known}:
        control.RegisterNode(RegisterNodeRequest(public_key=key, name=members[key]))


def main() -> None:
    """Any failure here ends the container, so a revocation is never quietly left undone."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    READY.unlink(missing_ok=True)
    _point_flwr_here()
    link = subprocess.Popen(SUPERLINK)
    try:
        with control_client() as control:
            _supervise(link, control)
    finally:
        READY.unlink(missing_ok=True)
        link.terminate()
        link.wait()


def _supervise(link: subprocess.Popen[bytes], control: ControlHttpClient) -> None:
    followed = None
    while link.poll() is None:
        try:
            if (roster := Roster.read(ROSTER)) != followed:
                register(control, roster)
            if not READY.exists():
                # These died with the last container, but Flower would go on serving their messages.
                for run_id in unfinished_runs(control):
                    control.StopRun(StopRunRequest(run_id=run_id))
                READY.touch()
            followed = roster
        except httpx.ConnectError:
            pass  # it is still starting
        time.sleep(0.5)
    sys.exit(link.returncode)


def _point_flwr_here() -> None:
    """Let `docker compose exec superlink flwr ...` find this SuperLink."""
    home = Path(os.environ["FLWR_HOME"])
    home.mkdir(exist_ok=True)
    here = {"address": CONTROL_ADDRESS, "root-certificates": AUTHORITY}
    (home / "config.toml").write_text(
        tomli_w.dumps({"superlink": {"default": "here", "here": here}})
    )


if __name__ == "__main__":
    main()
