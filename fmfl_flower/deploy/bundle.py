"""Adding a silo: its place in the roster, and the folder that it starts from on its own host."""

import json
import shutil
import tomllib
from pathlib import Path
from string import Template
from typing import Any

from fmfl_flower.deploy.credentials import write_node_key
from fmfl_flower.deploy.docker import ASSETS, env_text
from fmfl_flower.deploy.folder import (
    GPU_HINT,
    OPERATOR_KEY,
    RUN_SETTINGS,
    TASK,
    Federation,
    drafted,
)
from fmfl_flower.deploy.image import write_context
from fmfl_flower.deploy.roster import Membership, Roster
from fmfl_flower.deploy.silo_settings import OPERATOR_KEY_FILE, SETTINGS_FILE
from fmfl_flower.ledger.keys import load_or_create_key, public_hex
from fmfl_flower.ledger.records import Enrolment
from fmfl_flower.settings.mechanism import MechanismSettings
from fmfl_flower.terminal import printable

DATA_HINT = "# Where the data is, if not in ./data.\n# FMFL_DATA=/srv/data\n"


def add_silo(
    federation: Federation,
    name: str,
    *,
    public_key: str | None = None,
    enrolment: Enrolment | None = None,
    out: Path | None = None,
) -> Path:
    """Enrol a silo and return its bundle. Given the silo's own `public_key`, it holds no secret."""
    out = out or federation.folder / "bundles" / name
    with federation.lock:
        roster = federation.roster
        roster.require_vacant(name)
        with drafted(out) as draft:
            key = public_key or write_node_key(draft / "link/node.key")
            member = Membership(node_key=key, enrolment=enrolment or Enrolment())
            roster = roster.with_silo(name, member)
            _fill(draft, federation.folder, roster, name)
        federation.save(roster)
    return out


def _fill(bundle: Path, source: Path, roster: Roster, name: str) -> None:
    for folder in ("link", "settings", "data", "models"):
        (bundle / folder).mkdir(mode=0o700, exist_ok=True)
    shutil.copy(source / "tls/ca.crt", bundle / "link")
    shutil.copy(source / TASK, bundle / "settings")
    signing_key = public_hex(load_or_create_key(source / OPERATOR_KEY))
    (bundle / "settings" / OPERATOR_KEY_FILE).write_text(signing_key + "\n")

    run = tomllib.loads((source / RUN_SETTINGS).read_text(encoding="utf-8"))
    model = run["model"]["name"]
    if Path(model).is_relative_to("/models"):  # not on the hub, so the silo needs a copy
        shutil.copytree(source / model[1:], bundle / model[1:])
    template = Template((ASSETS / "deploy/silo.toml").read_text(encoding="utf-8"))
    settings = template.substitute(
        models=json.dumps([model], ensure_ascii=False),
        prices=printable(_prices(run.get("mechanism", {}), members=len(roster.silos))),
    )
    (bundle / "settings" / SETTINGS_FILE).write_text(settings, encoding="utf-8")

    shutil.copy(ASSETS / "deploy/silo.yml", bundle / "compose.yml")
    shutil.copy(ASSETS / "deploy/silo.gpu.yml", bundle / "compose.gpu.yml")
    shutil.copy(ASSETS / "deploy/silo", bundle)
    (bundle / "silo").chmod(0o755)
    variables = {"COMPOSE_PROJECT_NAME": f"fmfl-{roster.id}-{name}", "FMFL_ADDRESS": roster.address}
    (bundle / ".env").write_text(env_text(variables) + DATA_HINT + GPU_HINT)
    write_context(bundle / "image")


def _prices(table: dict[str, Any], *, members: int) -> str:
    mechanism = MechanismSettings(**table)
    # A mechanism of the operator's own lies at a path that only the server's container has.
    quote = "" if mechanism.name.endswith(".py") else mechanism.quote(members)
    return quote or "Each round has a price of its own, which the round's offer states."
