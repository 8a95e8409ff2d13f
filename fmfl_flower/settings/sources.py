"""Reads settings from a preset or a TOML file, then lays overrides on top."""

import os
import shlex
import tomllib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError

from fmfl_flower.errors import FmflError
from fmfl_flower.settings.faults import explain, nearest
from fmfl_flower.settings.model import Settings
from fmfl_flower.training.data_settings import DIGITS

Tree = dict[str, Any]

DEFAULT_PRESET = "verified"
MAX_FILE_BYTES = 1 << 20
# The run config's keys that are not settings.
RUN_OPTIONS = ("preset", "set", "out", "resume")
PATH_SETTINGS = {
    "start_from",
    "data.path",
    "data.test",
    "validation.path",
    "model.name",
    "reputation.store",
    "reputation.key_file",
}


def presets() -> dict[str, Path]:
    """Return the presets: a wheel has them inside the package, a checkout beside it."""
    package = Path(__file__).parent.parent
    folder = (
        package / "presets" if (package / "presets").is_dir() else package.parent / "strategies"
    )
    return {file.stem: file for file in sorted(folder.glob("*.toml"))}


def load_settings(source: str | Path | None = None, overrides: Sequence[str] = ()) -> Settings:
    """Return the settings of a preset or file, with `KEY=VALUE` overrides, all of them checked.

    A file's relative paths start from its folder; an override's, from the working folder.
    Overrides that name any cheaters replace the source's whole mix. A preset's cheaters are for
    its own data only: they are not planted in the user's.
    """
    file = _locate(str(source or DEFAULT_PRESET))
    base = anchored(read_toml(file), file.parent)
    if not base:
        raise FmflError(f"{file} holds no settings")
    changes = anchored(parse_overrides(overrides), Path.cwd())
    data = changes.get("data")
    own_data = isinstance(data, dict) and (
        data.keys() & {"silos", "silo_column"} or data.get("path", DIGITS) != DIGITS
    )
    if "cheaters" in changes or (own_data and file in presets().values()):
        base.pop("cheaters", None)
    models = base.get("model"), changes.get("model")
    if isinstance(models[0], dict) and isinstance(models[1], dict) and "name" in models[1]:
        models[0].pop("revision", None)  # it belongs to the source's model
    return validated(merged(_without_outdated_prices(base, changes), changes))


def _without_outdated_prices(base: Tree, changes: Tree) -> Tree:
    """A source's list price gives way to overrides that choose another way to pay."""
    ours, theirs = base.get("mechanism"), changes.get("mechanism")
    if not (isinstance(ours, dict) and isinstance(theirs, dict)):
        return base
    from fmfl_flower.mechanism.verified.terms import BY_VALUE, PER_ROUND

    name = ours.get("name", DEFAULT_PRESET)
    if theirs.get("name", name) == name and not theirs.keys() & PER_ROUND:
        return base
    return base | {"mechanism": {key: value for key, value in ours.items() if key not in BY_VALUE}}


def settings_from_run_config(run_config: Mapping[str, Any]) -> Settings:
    """Return the settings of a `flwr run`: whole as the text `toml`, or a `preset` and changes.

    An empty value leaves a setting as the preset has it.
    """
    if "toml" in run_config:
        return validated(tomllib.loads(run_config["toml"]))
    overrides = [
        f"{key}={value}"
        for key, value in run_config.items()
        if key not in RUN_OPTIONS and value != ""
    ]
    overrides += shlex.split(str(run_config.get("set", "")))
    return load_settings(run_config.get("preset"), overrides)


def validated(tree: Tree) -> Settings:
    try:
        settings = Settings.model_validate(_booleans_as_words(tree))
    except ValidationError as error:
        raise FmflError(explain(error, Settings)) from None
    terms = settings.mechanism.build().terms.model_dump(mode="json")
    return settings.model_copy(update={"mechanism": settings.mechanism.model_copy(update=terms)})


def to_toml(settings: Settings) -> str:
    return tomli_w.dumps(settings.model_dump(mode="json", exclude_none=True))


def parse_overrides(overrides: Sequence[str]) -> Tree:
    """Return `KEY=VALUE` pairs as nested tables. A bare value takes its setting's type."""
    tree: Tree = {}
    for override in overrides:
        key, equals, text = (part.strip() for part in override.partition("="))
        if not (key and equals):
            raise FmflError(f"{override!r} is not of the form KEY=VALUE, such as rounds=10")
        value: Any = text
        if text.startswith(("[", "{", '"', "'")):
            value = _parse(f"value = {text}", where=override)["value"]
        for part in reversed(key.split(".")):
            value = {part: value}
        tree = merged(tree, value)
    return tree


def merged(base: Tree, changes: Tree) -> Tree:
    result = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_tables else value
    return result


def anchored(tree: Tree, folder: Path, written: Callable[[Path], str] = str) -> Tree:
    """Return the settings with absolute paths, which mean the same to every process.

    What is not found from `folder` stays as it is: it may be a name on the hub.
    """

    def visit(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: visit(f"{name}.{key}".lstrip("."), inner) for key, inner in value.items()}
        if not isinstance(value, str) or value in ("", DIGITS):
            return value
        is_path = name in PATH_SETTINGS or name.startswith("data.silos.")
        if is_path or (name == "mechanism.name" and value.endswith(".py")):
            path = folder / os.path.expanduser(value)  # noqa: PTH111 (Path's raises on "~nobody")
            # A store or a key need not exist yet, and is never a name on the hub.
            if path.exists() or name.startswith("reputation."):
                return written(path.resolve())
        return value

    return visit("", tree)


def _locate(source: str) -> Path:
    if source in presets():
        return presets()[source]
    file = Path(source).expanduser()
    if file.is_file():
        return file.absolute()
    if file.suffix or len(file.parts) > 1:
        raise FmflError(f"there is no settings file {source}")
    raise FmflError(f"{source!r} is neither a file nor a preset. {nearest(source, presets())}")


def read_toml(file: Path) -> Tree:
    if file.suffix.lower() in (".csv", ".tsv", ".jsonl", ".parquet", ".xlsx", ".gz"):
        raise FmflError(f"{file} is data, not settings. Start with: fmfl init {file}")
    if file.stat().st_size > MAX_FILE_BYTES:
        raise FmflError(f"{file} is over 1 MB, too large for settings. Data goes in data.path")
    try:
        return _parse(file.read_text(encoding="utf-8-sig"), where=str(file))
    except UnicodeDecodeError:
        raise FmflError(f"{file} is not UTF-8 text. Save it as UTF-8") from None


def _parse(text: str, *, where: str) -> Tree:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise FmflError(
            f"{where} is not valid TOML: {error}. Text goes in straight quotes, and a path with "
            "backslashes in single ones"
        ) from None


def _booleans_as_words(value: Any) -> Any:
    """Stop `rounds = true` from passing as 1: pydantic takes the word only as a boolean."""
    if isinstance(value, dict):
        return {key: _booleans_as_words(inner) for key, inner in value.items()}
    return str(value).lower() if isinstance(value, bool) else value
