"""Turns a refused setting into a line that names it and says what would do."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

EXPECTED = {
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "string": "text in quotes",
    "tuple": 'a list such as ["a", "b"]',
    "dict": "a table of keys and values",
    "model": "a table of settings",
}


def explain(error: ValidationError, model: type[BaseModel], *, table: str = "") -> str:
    """Return one line for each fault that `model` found in the settings under `table`."""
    prefix = f"{table}." if table else ""
    known = [prefix + name for name, _ in fields_of(model)]
    return "\n".join(dict.fromkeys(_line(fault, prefix, known) for fault in error.errors()))


def fields_of(model: type[BaseModel]) -> Iterator[tuple[str, FieldInfo]]:
    """Yield every setting under its dotted name."""
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from ((f"{name}.{key}", inner) for key, inner in fields_of(field.annotation))
        else:
            yield name, field


def nearest(word: str, choices: Iterable[str]) -> str:
    choices = list(choices)
    if close := get_close_matches(word.lower(), choices, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(choices)}."


def _line(fault: ErrorDetails, prefix: str, known: list[str]) -> str:
    key = prefix + ".".join(part for part in fault["loc"] if isinstance(part, str))
    kind, given = fault["type"], fault["input"]
    if kind == "extra_forbidden":
        while isinstance(given, dict) and given:  # a misspelt table: name its first key too
            first, given = next(iter(given.items()))
            key = f"{key}.{first}"
        # The right name in the wrong table is nearer than any respelling.
        moved = [name for name in known if name.split(".")[-1] == key.split(".")[-1]]
        return f"{key} is not a setting. {nearest(key, moved or known)}"
    if kind == "value_error":
        reason = str(fault["ctx"]["error"])
        return f"{key}: {reason}" if key else reason
    if expected := EXPECTED.get(kind.split("_")[0]):
        if not kind.endswith(("_type", "_parsing", "_from_float")):
            return f"{key}: {fault['msg']}, not {given!r}"
        return f"{key} must be {expected}, not {given!r}"
    return f"{key}: {fault['msg']}" + ("" if kind == "missing" else f", not {given!r}")
