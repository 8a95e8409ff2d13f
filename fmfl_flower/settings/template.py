"""A settings file that explains itself, made from the settings' own descriptions."""

from collections.abc import Mapping
from itertools import groupby
from textwrap import wrap
from typing import Any

import tomli_w
from pydantic.fields import FieldInfo

from fmfl_flower.settings.faults import fields_of
from fmfl_flower.settings.model import Settings

WIDTH = 98


def commented_toml(
    chosen: Mapping[str, Any], *, terms: Mapping[str, FieldInfo], heading: str
) -> str:
    """Return every setting with its description. Only those in `chosen` are not commented out.

    `terms` are the fields of the chosen mechanism.
    """
    blocks = [_comment(heading)]
    fields = sorted(fields_of(Settings), key=lambda item: "." in item[0])
    for table, members in groupby(fields, key=lambda item: item[0].rpartition(".")[0]):
        values = chosen.get(table, {}) if table else chosen
        described = {name.rpartition(".")[2]: field for name, field in members}
        if table == "mechanism":  # its terms are its own, and not among the fields
            described |= {key: terms[key] for key in values if key in terms}
        blocks += [f"[{table}]"] * bool(table)
        blocks += [_setting(key, field, values) for key, field in described.items()]
    return "\n\n".join(blocks) + "\n"


def toml_value(value: Any) -> str:
    """Return a value as TOML on one line."""
    if isinstance(value, Mapping):
        pairs = ", ".join(f"{toml_value(key)} = {toml_value(item)}" for key, item in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    return tomli_w.dumps({"key": value}).removeprefix("key = ").strip()


def _setting(key: str, field: FieldInfo, chosen: Mapping[str, Any]) -> str:
    if key in chosen:
        line = f"{key} = {toml_value(chosen[key])}"
    else:
        default = field.get_default(call_default_factory=True)
        line = f"# {key} = {'' if default is None else toml_value(default)}".rstrip()
    return f"{_comment(field.description or '')}\n{line}"


def _comment(text: str) -> str:
    return "\n".join(f"# {line}" for part in text.splitlines() for line in wrap(part, WIDTH))
