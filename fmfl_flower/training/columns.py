"""Which task a table is for, which of its columns matter, and how to read them."""

import json
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import datasets
import numpy as np

from fmfl_flower.errors import FmflError
from fmfl_flower.training import pictures
from fmfl_flower.training.data_settings import DataSettings
from fmfl_flower.training.records import as_text, plain
from fmfl_flower.training.rows import Example, Indices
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
TUNING: Kind = "instruction-tuning"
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
    chat: bool = False
    """Whether the cells are lists of messages already."""

    @property
    def roles(self) -> str:
        inputs = " and ".join(repr(name) for name in (self.input, self.context) if name)
        return f"{self.target!r} from {inputs}" if self.target else f"the chats in {inputs}"

    def examples(self, rows: list[int]) -> list[Example]:
        readers: dict[Kind, Callable[..., Any]] = {
            "image-classification": self._image,
            "text-classification": self._text,
            TUNING: self._conversation,
        }
        wanted = (self.input, self.target, self.context) if self.kind == TUNING else (self.input,)
        columns = [self.table.cells(name, rows) if name else [None] * len(rows) for name in wanted]
        return [
            (place, readers[self.kind](place, *cells))
            for place, *cells in zip(self.table.places(rows), *columns, strict=True)
        ]

    def _text(self, place: str, cell: Any) -> str:
        return _filled(place, self.input, cell)

    def _conversation(self, place: str, prompt: Any, response: Any, context: Any) -> list[dict]:
        if self.chat:
            return _messages(place, prompt) + (_messages(place, response) if self.target else [])
        asked = f"{self._text(place, prompt)}\n\n{as_text(context)}".strip()
        turns = [{"role": "user", "content": asked}]
        if self.target:
            turns.append({"role": "assistant", "content": _filled(place, self.target, response)})
        return turns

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
    if _is_nested(table, column):
        raise FmflError(f"{table.name}: {column!r} must hold one value a row.")
    cells = table.data.data.column(column).combine_chunks()
    encoded = cells.dictionary_encode(null_encoding="encode")
    values, codes = encoded.dictionary.to_pylist(), np.asarray(encoded.indices, np.int64)
    if isinstance(feature, datasets.ClassLabel):
        values = [dict(enumerate(feature.names)).get(value) for value in values]
    # macOS spells é in two code points, and other systems in one.
    names = [unicodedata.normalize("NFC", as_text(value)) for value in values]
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
    source = target = None
    if settings.input_column:
        source = find_column(table, settings.input_column, setting="data.input_column")
    if settings.target_column:
        target = find_column(table, settings.target_column, setting="data.target_column")
    taken = {plain(name) for name in (source, target, settings.silo_column) if name}
    free = [name for name in table.columns if plain(name) not in taken]

    chat = source or _pick(free, CHATS) or _pick(free, PROMPTS)
    if kind in (None, TUNING) and chat and _is_chat(table, chat):
        target = target or _pick(free, RESPONSES)
        return Columns(table, TUNING, chat, target if labelled else None, chat=True)
    if labelled and not target:
        target = _find_target(table, free, kind)
        free.remove(target)
    if not kind and plain(target or "") in RESPONSES:
        kind = TUNING
    source = source or _find_input(table, free, kind)
    if kind == TUNING:
        context = _pick([name for name in free if name != source], CONTEXTS)
        return Columns(table, kind, source, target, context)
    found: Kind = "image-classification" if _holds_images(table, source) else "text-classification"
    if kind and kind != found:
        raise FmflError(f"{table.name}: the column {source!r} is for {found}, not {kind}.")
    return Columns(table, found, source, target)


def _find_target(table: Table, free: list[str], kind: Kind | None) -> str:
    label = None if kind == TUNING else _pick(free, LABELS)
    response = _pick(free, RESPONSES) if kind in (None, TUNING) else None
    if label and response and _pick(free, PROMPTS) and plain(label) != LABELS[0]:
        # Instructions often come sorted by a category, which is not what they teach.
        return response
    if target := _only([name for name in (label, response) if name]):
        return target
    raise FmflError(
        f"{table.name}: which column holds the label or response to learn? "
        f"Set data.target_column. {_listing(table)}"
    )


def _find_input(table: Table, free: list[str], kind: Kind | None) -> str:
    images = []
    if kind in (None, "image-classification"):
        images = [name for name in free if _holds_images(table, name)]
    first, second = (PROMPTS, TEXTS) if kind == TUNING else (TEXTS, PROMPTS)
    named = _pick(images, IMAGES) or _only(images) or _pick(free, first) or _pick(free, second)
    if source := named or _only(
        [name for name in free if len(free) == 1 and _is_prose(table, name)]
    ):
        return source
    raise FmflError(
        f"{table.name}: which column holds the input? Set data.input_column. {_listing(table)}"
    )


def _pick(columns: Sequence[str], names: Sequence[str]) -> str | None:
    best = [column for column in columns if plain(column) == names[0]]
    return _only(best or [column for column in columns if plain(column) in names])


def _only(columns: Sequence[str]) -> str | None:
    return columns[0] if len(columns) == 1 else None


def _first(table: Table, column: str) -> Any:
    """The column's first cell, unpacked if it is JSON."""
    cell = table.cells(column, [0])[0]
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        return cell


def _is_prose(table: Table, column: str) -> bool:
    """Whether it could be the input, and is no row number or date left when the text is missing."""
    words = as_text(table.cells(column, [0])[0])
    return "id" not in plain(column).split("_") and any(map(str.isalpha, words))


def _is_nested(table: Table, column: str) -> bool:
    return isinstance(_first(table, column), list | dict)


def _is_chat(table: Table, column: str) -> bool:
    first = _first(table, column)
    return isinstance(first, list) and any(isinstance(turn, dict) for turn in first)


def _holds_images(table: Table, column: str) -> bool:
    first = table.cells(column, [0])[0]
    if isinstance(first, str):
        return table.folder is not None and first.lower().endswith(pictures.SUFFIXES)
    return isinstance(first, bytes) or (isinstance(first, dict) and "bytes" in first)


def _listing(table: Table) -> str:
    return f"Its columns are {', '.join(map(repr, table.columns))}."
