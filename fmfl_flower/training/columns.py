"""Which task a table is for, which of its columns matter, and how to read them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from fmfl_flower.errors import FmflError
from fmfl_flower.training import pictures
from fmfl_flower.training.records import as_text, plain
from fmfl_flower.training.rows import Example, Indices
from fmfl_flower.training.settings import DataSettings
from fmfl_flower.training.sources import Table
from fmfl_flower.training.task import Kind

# In each, the first name wins outright. Any other must be the only one present.
LABELS = ("label", "labels", "class", "category", "intent", "target", "topic", "fine_label")
RESPONSES = ("response", "completion", "answer", "output", "reply")
CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question")
TEXTS = ("text", "sentence", "content", "body", "message", "ticket", "description", "review")
IMAGES = ("image", "img", "file", "file_name", "filename", "path")
CONTEXTS = ("input", "context")
ROLES = {"human": "user", "gpt": "assistant"}


def known_names(settings: DataSettings) -> set[str]:
    named = (settings.input_column, settings.target_column, settings.silo_column)
    usual = (*LABELS, *RESPONSES, *CHATS, *PROMPTS, *TEXTS, *IMAGES)
    return {*usual, *(plain(name) for name in named if name)}


@dataclass(frozen=True, eq=False)
class Columns:
    table: Table
    kind: Kind
    input: str
    target: str | None = None
    context: str | None = None
    """Text that belongs with the prompt, as in the Alpaca and Dolly layouts."""

    def examples(self, rows: list[int]) -> list[Example]:
        places, inputs = self.table.places(rows), self.table.cells(self.input, rows)
        read = self._image if self.kind == "image-classification" else self._text
        if self.kind == "instruction-tuning" and self.target is None:
            read = _messages
        values: list[Any] = [read(place, cell) for place, cell in zip(places, inputs, strict=True)]
        if self.context:
            contexts = map(as_text, self.table.cells(self.context, rows))
            values = [
                f"{text}\n\n{more}".strip() for text, more in zip(values, contexts, strict=True)
            ]
        if self.kind == "instruction-tuning" and self.target:
            answers = self.table.cells(self.target, rows)
            values = [
                [
                    {"role": "user", "content": prompt},
                    {"role": "assistant", "content": _filled(place, self.target, answer)},
                ]
                for place, prompt, answer in zip(places, values, answers, strict=True)
            ]
        return list(zip(places, values, strict=True))

    def _text(self, place: str, cell: Any) -> str:
        return _filled(place, self.input, cell)

    def _image(self, place: str, cell: Any) -> Any:
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return cell
        return (self.table.folder or Path()) / _filled(place, self.input, cell)


def _filled(place: str, column: str, cell: Any) -> str:
    if text := as_text(cell):
        return text.replace("\r\n", "\n")
    raise FmflError(f"{place}: {column!r} is empty. Fill it in or remove the row.")


def _messages(place: str, cell: Any) -> list[dict[str, str]]:
    try:
        turns = [
            (turn.get("role") or turn["from"], turn.get("content") or turn["value"])
            for turn in (json.loads(cell) if isinstance(cell, str) else cell)
        ]
        if turns:
            return [
                {"role": ROLES.get(role.lower(), role.lower()), "content": content.strip()}
                for role, content in turns
            ]
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise FmflError(f'{place}: a chat is a list of {{"role": ..., "content": "some text"}}.')


def categories(table: Table, column: str) -> tuple[list[str], Indices]:
    """A column's distinct values as text, and each row's place among them."""
    feature = table.data.features[column]
    if isinstance(feature, datasets.List | dict):
        raise FmflError(f"{table.name}: {column!r} must hold one value a row.")
    cells = table.data.data.column(column).combine_chunks()
    encoded = cells.dictionary_encode(null_encoding="encode")
    values, codes = encoded.dictionary.to_pylist(), np.asarray(encoded.indices, np.int64)
    if isinstance(feature, datasets.ClassLabel):
        values = [dict(enumerate(feature.names)).get(value) for value in values]
    names = [as_text(value) for value in values]
    if "" in names:
        row = int(np.isin(codes, [code for code, name in enumerate(names) if not name]).argmax())
        _filled(table.places([row])[0], column, None)
    return names, codes


def find_column(table: Table, name: str, *, setting: str) -> str:
    for column in table.columns:
        if plain(column) == plain(name):
            return column
    raise FmflError(f"{table.name} has no column {name!r} ({setting}). {_listing(table)}")


def find_columns(
    table: Table, settings: DataSettings, kind: Kind | None = None, *, labelled: bool = True
) -> Columns:
    """Follow the settings, then the usual names. Nothing is guessed between two candidates."""
    kind = kind or settings.task
    free = [name for name in table.columns if plain(name) != plain(settings.silo_column or "")]
    given = target = None
    if settings.input_column:
        given = find_column(table, settings.input_column, setting="data.input_column")
    if settings.target_column and labelled:
        target = find_column(table, settings.target_column, setting="data.target_column")
    free = [name for name in free if name not in (given, target)]

    if kind in (None, "instruction-tuning") and not target and labelled:
        chat = given or _pick(free, CHATS)
        if chat and _is_chat(table, chat):
            return Columns(table, "instruction-tuning", chat)
    if labelled and not target:
        label = None if kind == "instruction-tuning" else _pick(free, LABELS)
        response = _pick(free, RESPONSES) if kind in (None, "instruction-tuning") else None
        if label and response:
            raise FmflError(
                f"{table.name} has both {label!r} and {response!r}. "
                "Set data.target_column to the one to learn."
            )
        target = label or response
        if not target:
            raise FmflError(
                f"{table.name}: which column holds the label or response? "
                f"Set data.target_column. {_listing(table)}"
            )
        free.remove(target)
    tunes = kind == "instruction-tuning" or (not kind and plain(target or "") in RESPONSES)
    images = [name for name in free if _holds_images(table, name)]
    if tunes or kind == "text-classification":
        images = []
    usual = _pick(free, PROMPTS if tunes else TEXTS) or _pick(free, TEXTS if tunes else PROMPTS)
    source = given or _only(images) or _pick(images, IMAGES) or usual or _only(free)
    if not source:
        raise FmflError(
            f"{table.name}: which column holds the input? Set data.input_column. {_listing(table)}"
        )
    if tunes:
        context = _pick([name for name in free if name != source], CONTEXTS)
        return Columns(table, "instruction-tuning", source, target, context)
    found: Kind = "image-classification" if _holds_images(table, source) else "text-classification"
    if kind == "image-classification" != found:
        raise FmflError(f"{table.name}: {source!r} holds no images, and the task is {kind}.")
    return Columns(table, kind or found, source, target)


def _pick(columns: Sequence[str], names: Sequence[str]) -> str | None:
    best = [column for column in columns if plain(column) == names[0]]
    return _only(best or [column for column in columns if plain(column) in names])


def _only(columns: Sequence[str]) -> str | None:
    return columns[0] if len(columns) == 1 else None


def _is_chat(table: Table, column: str) -> bool:
    first = as_text(table.cells(column, [0])[0])
    return '"role"' in first or '"from"' in first


def _holds_images(table: Table, column: str) -> bool:
    first = table.cells(column, [0])[0]
    if isinstance(first, str):
        return table.folder is not None and first.lower().endswith(pictures.SUFFIXES)
    return isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first)


def _listing(table: Table) -> str:
    return f"Its columns are {', '.join(map(repr, table.columns))}."
