"""The one image, built from this installation's own code and dependency versions."""

import os
import shutil
import subprocess
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

from fmfl_flower.deploy.docker import ASSETS, PACKAGE, docker, require_docker
from fmfl_flower.errors import FmflError
from fmfl_flower.settings.sources import presets

LOCAL_BASE = "fmfl-base:local"


def image_tag() -> str:
    return os.environ.get("FMFL_IMAGE") or "fmfl-flower:latest"


def is_present(tag: str) -> bool:
    return bool(docker("images", "--quiet", tag, capture=True))


def ensure_image(base: str | None = None) -> None:
    require_docker()
    if not is_present(image_tag()):
        build_image(base)


def build_image(base: str | None = None) -> str:
    """Build the image and return its tag. The base `local` is made here, with no registry."""
    require_docker()
    tag, has_local_base = image_tag(), is_present(LOCAL_BASE)
    if base == "local" or (base is None and has_local_base):
        base = LOCAL_BASE
        if not has_local_base:
            _make_local_base()
    with tempfile.TemporaryDirectory() as context:
        write_context(Path(context))
        chosen = ("--build-arg", f"BASE={base}") if base else ()
        try:
            # The host's network, so that the build reaches the package mirrors that the host does.
            docker("build", "--network", "host", "--tag", tag, *chosen, context)
        except FmflError as error:
            advice = "" if base else " If no registry can be reached, add --base local."
            raise FmflError(f"{error}{advice}") from None
    return tag


def write_context(folder: Path) -> None:
    """Lay out all that `docker build` needs. Nothing else on the host can end up in the image."""
    package = folder / "fmfl" / PACKAGE.name
    leave_out = shutil.ignore_patterns("__pycache__", "assets", "presets")
    shutil.copytree(PACKAGE, package, ignore=leave_out)
    (package / "presets").mkdir()
    for preset in presets().values():
        shutil.copy(preset, package / "presets")
    shutil.copy(ASSETS / "deploy/gateway.conf", package.parent)
    for name in ("Dockerfile", "local-base.sh"):
        shutil.copy(ASSETS / "deploy" / name, folder)
    pins = _pins()
    (folder / "torch.txt").write_text(pins["torch"])
    (folder / "requirements.txt").write_text("".join(pins.values()))


def _pins() -> dict[str, str]:
    """Return the installed version of each dependency. Without extras, Flower brings no Ray."""
    requirements = map(Requirement, metadata.requires("fmfl-flower") or ())
    names = sorted(each.name for each in requirements if each.marker is None)
    return {name: f"{name}=={Version(metadata.version(name)).public}\n" for name in names}


def _make_local_base() -> None:
    if os.getuid() or not shutil.which("debootstrap"):
        raise FmflError("A local base is made by root on Debian: apt-get install debootstrap.")
    if subprocess.call(["sh", ASSETS / "deploy/local-base.sh", LOCAL_BASE]):
        raise FmflError("The local base could not be made, for the reason given above.")
