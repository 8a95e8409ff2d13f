"""The operator's folder: a compose project with its keys, roster, settings and runs."""

import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import tomli_w
from filelock import FileLock

from fmfl_flower.app import earlier
from fmfl_flower.deploy.credentials import Address, write_certificates
from fmfl_flower.deploy.docker import ASSETS, container_user, env_text, hand_over
from fmfl_flower.deploy.roster import Roster
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.files import replace_file
from fmfl_flower.ledger.keys import operator_key, operator_key_path
from fmfl_flower.settings import Settings
from fmfl_flower.training.corpus import load_corpus
from fmfl_flower.training.saving import CARD, find_adapter
from fmfl_flower.training.task import DEFAULT_MODELS

ROSTER = "settings/roster.json"
RUN_SETTINGS = "settings/run.toml"
TASK = "settings/task.json"
OPERATOR_KEY = "keys/operator.key"
MOUNTED = ("tls", "keys", "settings", "data", "models", "runs")
SIMULATION_ONLY = {"silos", "partition", "participation", "cheaters"}
GPU_HINT = (
    "# For a GPU, remove the mark from the next line.\n# COMPOSE_FILE=compose.yml:compose.gpu.yml\n"
)


class Federation:
    """An existing federation's folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder.expanduser().resolve()
        if not (self.folder / ROSTER).is_file():
            raise FmflError(f"{folder} holds no federation. `fmfl deploy create` makes one.")

    @property
    def roster(self) -> Roster:
        return Roster.read(self.folder / ROSTER)

    @property
    def lock(self) -> FileLock:
        """Hold this from reading the roster to saving it, or a revocation could be undone."""
        return FileLock(self.folder / ".lock")

    def save(self, roster: Roster) -> None:
        replace_file(self.folder / ROSTER, roster.model_dump_json(indent=2) + "\n")
        hand_over(self.folder / ROSTER)

    def revoke(self, name: str) -> None:
        with self.lock:
            self.save(self.roster.without_silo(name))


def create_federation(
    folder: Path, address: Address, settings: Settings, *, env: Mapping[str, object] | None = None
) -> Federation:
    """Make the folder. It takes copies of the files that the settings name; `env` goes in .env."""
    if not settings.validation.path:
        raise FmflError("The server needs data of its own to measure updates: give --validation.")
    with drafted(folder) as draft:
        task = load_corpus(settings.validation_data).task
        for name in MOUNTED:
            (draft / name).mkdir(mode=0o700)
        tree = settings.model_dump(mode="json", exclude_none=True, exclude=SIMULATION_ONLY)
        tree["data"] = settings.validation_data.model_dump(
            include={"task", "input_column", "target_column"}, exclude_none=True
        )
        model = earlier.model_settings(settings, task).name or DEFAULT_MODELS[task.kind]
        if Path(model, "adapter", CARD).is_file():
            raise FmflError(
                f"model.name is the export of an earlier run, {model}, and every silo's bundle "
                "would get a free copy. Name it in start_from instead."
            )
        tree["model"]["name"] = model
        if settings.start_from:
            # No bundle gets anything from this mount.
            adapter = find_adapter(Path(settings.start_from))[0].resolve()
            tree["start_from"] = _adopt(str(adapter), draft / "data")
        for table, key, mount in (
            ("validation", "path", "data"),
            ("model", "name", "models"),
            ("mechanism", "name", "settings"),
        ):
            tree[table][key] = _adopt(tree[table][key], draft / mount)
        (draft / RUN_SETTINGS).write_text(tomli_w.dumps(tree), encoding="utf-8")
        (draft / TASK).write_text(task.model_dump_json(), encoding="utf-8")

        write_certificates(draft / "tls", address.host)
        # The same key as on this host, so that `fmfl credit` and `fmfl extract` work on the runs.
        operator_key()
        shutil.copy(operator_key_path(), draft / OPERATOR_KEY)
        roster = Roster(id=secrets.token_hex(4), address=str(address))
        (draft / ROSTER).write_text(roster.model_dump_json(indent=2) + "\n")

        shutil.copy(ASSETS / "deploy/operator.yml", draft / "compose.yml")
        shutil.copy(ASSETS / "deploy/operator.gpu.yml", draft / "compose.gpu.yml")
        variables = {
            "COMPOSE_PROJECT_NAME": f"fmfl-{roster.id}",
            "FMFL_USER": container_user(),
            "FMFL_LISTEN": address.port,
        }
        (draft / ".env").write_text(
            env_text(variables | dict(env or {})) + ("" if env else GPU_HINT)
        )
        hand_over(*(draft / name for name in MOUNTED))
    return Federation(folder)


def require_vacant(folder: Path) -> Path:
    folder = folder.expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FmflError(f"{folder} is in the way. Choose a folder that is new or empty.")
    return folder


@contextmanager
def drafted(folder: Path) -> Iterator[Path]:
    """Yield a private folder that becomes `folder` when it is whole, and that git ignores."""
    folder = require_vacant(folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=f".{folder.name}-", dir=folder.parent))
    try:
        (draft / ".gitignore").write_text("*\n")
        yield draft
        if folder.exists():  # it may be a shell's working folder, so it is filled, not replaced
            folder.chmod(0o700)
            for path in draft.iterdir():
                path.rename(folder / path.name)
        else:
            draft.rename(folder)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _adopt(name: str, mount: Path) -> str:
    """Copy a file or folder to where the container sees it. A name on the hub stays as it is."""
    source = Path(name)
    if not source.is_absolute():
        return name
    if mount.is_relative_to(source):
        raise FmflError(f"The federation's folder cannot be inside {source}, which it copies.")
    (shutil.copytree if source.is_dir() else shutil.copyfile)(source, mount / source.name)
    return f"/{mount.name}/{source.name}"
