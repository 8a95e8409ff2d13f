"""Which weights a model's name stands for: a commit on the hub, or the digest of a folder."""

import hashlib
from pathlib import Path

from fmfl_flower.errors import FmflError, gist
from fmfl_flower.training.settings import ModelSettings

DIGEST = "sha256:"


def pin_revision(settings: ModelSettings) -> ModelSettings:
    """Fill in the revision, and make a folder's path absolute. Refuse weights that have changed."""
    name, wanted = settings.name, settings.revision
    assert name is not None
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if name.startswith((".", "/", "~")) or (wanted or "").startswith(DIGEST):
            raise FmflError(f"model.name: there is no folder {name}.")
        return settings.model_copy(update={"revision": _commit(name, wanted)})
    found = weights_digest(folder)
    if wanted and wanted != found:
        raise FmflError(
            f"The weights in {name} are not those of this run: model.revision is {wanted}, and "
            f"their digest is {found}. Put the original weights back, or start a new run "
            "without model.revision."
        )
    return settings.model_copy(update={"name": str(folder.resolve()), "revision": found})


def hub_revision(settings: ModelSettings) -> str | None:
    """The `revision` to give transformers or PEFT. A folder has none."""
    return None if (settings.revision or "").startswith(DIGEST) else settings.revision


def weights_digest(folder: Path) -> str:
    total = hashlib.sha256()
    # macOS leaves a hidden `._name` beside each file that it copies to another file system.
    for path in sorted(folder.glob("[!.]*.safetensors")):
        with path.open("rb") as file:
            total.update(hashlib.file_digest(file, "sha256").digest())
    return DIGEST + total.hexdigest()


def _commit(name: str, revision: str | None) -> str:
    from huggingface_hub import hf_hub_download

    try:
        # The cache keeps each file in a folder named after its commit, so this works offline too.
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except Exception as error:
        at = f" at model.revision {revision!r}" if revision else ""
        raise FmflError(
            f"Cannot load the model {name!r}{at}: {gist(error)}. model.name must be a folder, or "
            "a transformers model on the hub."
        ) from error
