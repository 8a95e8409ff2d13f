"""Tells a silo's administrator what is in order. Each part runs in the container concerned."""

import os
import sys
import time
from collections.abc import Callable, Iterable
from email.utils import parsedate_to_datetime
from functools import partial
from pathlib import Path
from ssl import create_default_context

import httpx
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.common.constant import (
    HEARTBEAT_DEFAULT_INTERVAL,
    SYSTEM_TIME_TOLERANCE,
    TIMESTAMP_TOLERANCE,
)
from flwr.proto.fleet_pb2 import ActivateNodeRequest, DeactivateNodeRequest
from flwr.proto.node_pb2 import Node
from flwr.proto.run_pb2 import GetRunRequest
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from fmfl_flower.deploy.silo_settings import SiloSettings
from fmfl_flower.deploy.trainer import Folders
from fmfl_flower.errors import FmflError, gist
from fmfl_flower.federation.member import Purse
from fmfl_flower.mechanism.terms import to_major
from fmfl_flower.terminal import printable_lines
from fmfl_flower.training.task import TaskSpec

TASK_FILE = "task.json"
Check = Callable[[], str]


def settings(folders: Folders) -> str:
    return f"it may train {', '.join(SiloSettings.read(folders.settings).models) or 'no model'}"


def budget(folders: Folders) -> str:
    limit = SiloSettings.read(folders.settings).budget
    if not limit:
        raise FmflError("none is set in settings/silo.toml, so the silo will accept no price")
    return f"{to_major(Purse.load(folders.state).committed):,.2f} of {limit:,.2f} is committed"


def data(folders: Folders) -> str:
    from fmfl_flower.training.corpus import load_corpus

    source = SiloSettings.read(folders.settings).data.inside(folders.data)
    task = _task(folders)
    corpus = load_corpus(source, task=task).without_test()
    return f"{len(corpus.train):,} examples for {task.kind}\n{corpus.inventory}"


def model(folders: Folders) -> str:
    """Load each allowed model, which also downloads it ahead of the first round."""
    import torch

    from fmfl_flower.training.backbone import load_model

    names = SiloSettings.read(folders.settings).models
    if not names:
        raise FmflError("settings/silo.toml lists no models, so the silo will refuse every round")
    for name in names:
        try:
            load_model(name, _task(folders), torch.bfloat16)
        except FmflError as error:
            cause = gist(error.__cause__ or error)
            raise FmflError(
                f"{name} does not load: {cause}. Let the trainer reach the hub, or put a copy "
                "in models/"
            ) from None
    return f"{', '.join(names)} can be loaded"


def gpu(folders: Folders) -> str:
    import torch

    wanted = SiloSettings.read(folders.settings).device
    if wanted == "cpu":
        return "not used, as the settings say"
    if torch.cuda.is_available():
        return torch.cuda.get_device_name(wanted)
    if wanted:
        raise FmflError(f"the settings ask for {wanted}, but the container has none: see .env")
    return "none, so it will train on the CPU"


def connection(address: str, link: Path) -> str:
    _knock(address, link)
    return f"{address} answers with this federation's certificate"


def clock(address: str, link: Path) -> str:
    theirs = parsedate_to_datetime(_knock(address, link).headers["date"]).timestamp()
    return judge_clock(ahead=time.time() - theirs - 0.5)  # the header drops fractions of a second


def judge_clock(*, ahead: float) -> str:
    gap = f"{abs(ahead):.0f} s {'ahead of' if ahead > 0 else 'behind'} the operator's"
    if not -TIMESTAMP_TOLERANCE < ahead < SYSTEM_TIME_TOLERANCE - 1:
        raise FmflError(f"it is {gap}, so signed requests will fail. Turn on time synchronisation")
    return gap


def node_key(address: str, link: Path, node_id: int | None) -> str:
    key = serialization.load_ssh_private_key((link / "node.key").read_bytes(), None)
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise FmflError("link/node.key is not an ECDSA key")
    signer = NodeAuthHttpInterceptor(key, key.public_key())
    with FleetHttpClient.from_server_address(
        address, False, str(link / "ca.crt"), [signer]
    ) as fleet:
        try:
            if node_id is None:
                request = ActivateNodeRequest(
                    public_key=public_key_to_bytes(key.public_key()),
                    heartbeat_interval=HEARTBEAT_DEFAULT_INTERVAL,
                )
                node_id = fleet.ActivateNode(request).node_id
                fleet.DeactivateNode(DeactivateNodeRequest(node_id=node_id))
            else:
                # There is no such run, but the key is checked first.
                fleet.GetRun(GetRunRequest(node=Node(node_id=node_id)))
        except httpx.HTTPStatusError as error:
            if error.response.is_server_error:
                raise FmflError("the gateway is up, but the SuperLink behind it is not") from None
            if node_id is None or error.response.status_code == httpx.codes.UNAUTHORIZED:
                raise FmflError(
                    "refused: it is unregistered, revoked, or in use elsewhere"
                ) from None
    return "the SuperLink accepts it"


def report(checks: Iterable[tuple[str, Check]]) -> bool:
    """Print a line for each check, and return whether all passed."""
    passed = True
    for name, check in checks:
        try:
            print(f"ok    {name}: {check()}")
        except (ValueError, TypeError, OSError, httpx.HTTPError) as error:
            print(printable_lines(f"FAIL  {name}: {error}"))
            passed = False
    return passed


def _task(folders: Folders) -> TaskSpec:
    return TaskSpec.model_validate_json((folders.settings / TASK_FILE).read_bytes())


def _knock(address: str, link: Path) -> httpx.Response:
    try:
        return httpx.get(
            f"https://{address}/", verify=create_default_context(cafile=link / "ca.crt")
        )
    except httpx.TransportError as error:
        raise FmflError(f"cannot reach {address}: {error}") from None


def main(part: str, node_id: str = "") -> bool:
    if part == "link":
        where = os.environ["FMFL_ADDRESS"], Path("/link")
        return report([("connection", partial(connection, *where))]) and report(
            [
                ("clock", partial(clock, *where)),
                ("key", partial(node_key, *where, int(node_id) if node_id else None)),
            ]
        )
    folders = Folders()
    if not report([("settings", partial(settings, folders))]):
        return False
    if part == "settings":
        report([("budget", partial(budget, folders))])  # a silo may join first and set one later
        return True
    return report(
        [
            ("budget", partial(budget, folders)),
            ("data", partial(data, folders)),
            ("model", partial(model, folders)),
            ("GPU", partial(gpu, folders)),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
