"""The federation of docker-compose.yml: three silos on scikit-learn's digits, one a free rider."""

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from PIL import Image
from sklearn.datasets import load_digits

from fmfl_flower.deploy.bundle import add_silo
from fmfl_flower.deploy.credentials import Address
from fmfl_flower.deploy.docker import ASSETS, hand_over
from fmfl_flower.deploy.folder import Federation, create_federation
from fmfl_flower.deploy.silo_settings import SETTINGS_FILE
from fmfl_flower.settings import Settings, load_settings

MODEL = "facebook/dinov2-small"
SETTINGS = ("rounds=8", f"model.name={MODEL}")
SILOS = {"silo-1": None, "silo-2": None, "silo-3": "no_update"}
BUDGET = 1000
# The server has the first share and each silo one more. The rest are for silos that join later.
SHARES = 6


def demo_settings(overrides: Sequence[str] = ()) -> Settings:
    return load_settings("verified", [*SETTINGS, *overrides])


def create_demo(folder: Path, overrides: Sequence[str] = (), *, gpu: bool = False) -> Federation:
    """Make the keys, bundles and data that docker-compose.yml mounts, and fetch the model."""
    folder = folder.expanduser().resolve()
    files = ["docker-compose.yml", *(["docker-compose.gpu.yml"] if gpu else [])]
    env = {
        "COMPOSE_FILE": os.pathsep.join(str(ASSETS / file) for file in files),
        "FMFL_FOLDER": folder,
        "FMFL_LISTEN": "127.0.0.1:",  # any free port
        "FMFL_THREADS": max(1, (os.cpu_count() or 1) // len(SILOS)),
    }
    with tempfile.TemporaryDirectory() as scratch:
        validation = Path(scratch, "validation")
        write_digits(validation, share=0)
        settings = demo_settings([*overrides, f"validation.path={validation}"])
        cached = _download(settings.model.name or MODEL)
        federation = create_federation(folder, Address("gateway", 8443), settings, env=env)
    if cached:
        shutil.copytree(
            cached, folder / "models" / cached.name, ignore=shutil.ignore_patterns("blobs")
        )
    for share, (name, behaviour) in enumerate(SILOS.items(), start=1):
        bundle = add_silo(federation, name)
        write_digits(bundle / "data", share=share)
        own = f"budget = {BUDGET}\n" + (f'behaviour = "{behaviour}"\n' if behaviour else "")
        file = bundle / "settings" / SETTINGS_FILE
        file.write_text(own + file.read_text(encoding="utf-8"), encoding="utf-8")
        hand_over(*(bundle / part for part in ("link", "settings", "data")))
    return federation


def write_digits(folder: Path, *, share: int) -> None:
    """Write one share of the digits as images, with a subfolder for each class."""
    digits = load_digits()
    for row in np.random.default_rng(0).permutation(len(digits.target))[share::SHARES]:
        path = folder / str(digits.target[row]) / f"{row}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.round(digits.images[row] * 255 / 16).astype(np.uint8)).save(path)


def _download(model: str) -> Path | None:
    """Return the model's folder in the hub's cache. The demo's containers cannot reach the hub."""
    if Path(model).is_absolute():
        return None
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.safetensors"])).parent.parent
