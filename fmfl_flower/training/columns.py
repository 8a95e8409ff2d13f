"""Which task a table is for, which of its columns matter, and how to read them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Any

from fmfl_flower.errors import FmflError
from fmfl_flower.training.chats import Chat, last_speaker, read_tools, read_turns
from fmfl_flower.training.data_settings import DataSettings
from fmfl_flower.training.image_folders import LEVELS
from fmfl_flower.training.inventory import listed
from fmfl_flower.training.records import UNNAMED, as_text, plain
from fmfl_flower.training.rows import Example
from fmfl_flower.training.sources import holds_images, image_path
from fmfl_flower.training.tables import Table
from fmfl_flower.training.task import Kind

# In each, the first name wins outright. Any other must be the only one present.
LABELS = ("label", "labels", "class", "category", "intent", "target", "topic", "fine_label")
RESPONSES = ("response", "completion", "answer", "output", "reply")
CHATS = ("messages", "conversations", "conversation")
PROMPTS = ("prompt", "instruction", "question")
TEXTS = ("text", "sentence", "content", "body", "message", "ticket", "description", "review")
IMAGES = ("image", "img", "file", "file_name", "filename", "path")
CONTEXTS = ("input", "context")
SYSTEMS = ("system", "system_prompt", "system_message")
TOOLS = ("tools", "functions")
# Two columns whose relation the label describes, written with a space between them.
PAIRED = re.compile(
    r"(question|query) (sentence|passage|context|paragraph|document)|premise hypothesis"
    r"|claim evidence|(text|sentence|question|sent)(_?[1a])? \3_?(2|b|pair)"
)
TUNING: Kind = "instruction-tuning"
LONGEST_INPUT = 4_000_000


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
    system: str | None = None
    tools: str | None = None
    chat: bool = False
    """Whether the inputs are lists of messages already."""

    @property
    def inputs(self) -> list[str]:
        return [name for name in (self.input, self.context, self.system, self.tools) if name]

    @property
    def roles(self) -> str:
        inputs = " and ".join(map(repr, self.inputs))
        return f"{self.target!r} from {inputs}" if self.target else f"the chats in {inputs}"

    def examples(self, rows: list[int]) -> list[Example]:
        read: Any = self._image if self.kind == "image-classification" else self._text
        wanted: list[str | None] = [self.input]
        if self.kind == TUNING:
            read = self._conversation
            wanted += [self.target, self.context, self.system, self.tools]
        columns = [self.table.cells(name, rows) if name else [None] * len(rows) for name in wanted]
        return [
            (place, read(place, *cells))
            for place, *cells in zip(self.table.places(rows), *columns, strict=True)
        ]

    def _text(self, place: str, cell: Any) -> str:
        text = filled(place, self.input, cell).strip().replace("\r\n", "\n")
        _require_short(place, len(text))
        return text

    def _conversation(
        self, place: str, prompt: Any, response: Any, context: Any, system: Any, tools: Any
    ) -> Chat:
        if self.chat:
            chat = read_turns(place, prompt)
        else:
            asked, added = filled(place, self.input, prompt), as_text(context)
            content = f"{asked}\n\n{added}" if added.strip() else asked
            chat = Chat([{"role": "user", "content": content}])
        if self.target and last_speaker(response):
            answers = read_turns(place, response)
            chat = Chat(chat + answers, unused=chat.unused | answers.unused)
        elif self.target and (as_text(response).strip() or chat[-1]["role"] != "assistant"):
            chat.append({"role": "assistant", "content": filled(place, self.target, response)})
        opening = {"role": "system", "content": as_text(system)}
        if opening["content"].strip() and chat[:1] != [opening]:
            if chat[0]["role"] == "system":
                opening["content"] += "\n\n" + chat.pop(0)["content"]
            chat.insert(0, opening)
        chat.tools = read_tools(place, tools) if tools else None
        _require_short(place, sum(len(turn["content"]) for turn in chat))
        return chat

    def _image(self, place: str, cell: Any) -> Any:
        if isinstance(cell, dict):
            cell = cell.get("bytes") or cell.get("path")
        if isinstance(cell, bytes):
            return cell
        return image_path(self.table, filled(place, self.input, cell))


def filled(place: str, column: str, cell: Any) -> str:
    text = as_text(cell)
    if not text or text.isspace():
        raise FmflError(f"{place}: {column!r} is empty. Fill it in or remove the row.")
    return text


def _require_short(place: str, characters: int) -> None:
    """A tokenizer needs hundreds of bytes for each token, even for those that are then cut."""
    if characters > LONGEST_INPUT:
        raise FmflError(
            f"{place} has {characters:,} characters, and a row may have {LONGEST_INPUT:,}. "
            "Shorten or remove it."
        )


def find_column(table: Table, name: str, *, setting: str) -> str:
    for column in table.columns:
        if plain(column) == plain(name):
            return column
    raise FmflError(f"{table.name} has no column {name!r} ({setting}). {_listing(table)}")


def find_columns(
    table: Table, settings: DataSettings, kind: Kind | None = None, *, labelled: bool = True
) -> Columns:
    """Follow the settings, then the usual names. Nothing is guessed between two candidates."""
    if not len(table):
        raise FmflError(f"{table.name} has no rows.")
    kind = kind or settings.task
    source = target = None
    if settings.input_column:
        source = find_column(table, settings.input_column, setting="data.input_column")
    if settings.target_column:
        target = find_column(table, settings.target_column, setting="data.target_column")
    taken = {plain(name) for name in (source, target, settings.silo_column) if name}
    free = [c for c in table.columns if plain(c) not in taken and not c.startswith(UNNAMED)]
    system, tools = _pick(free, SYSTEMS), _pick(free, TOOLS)

    chat = source or _pick(free, CHATS) or _pick(free, PROMPTS)
    if kind in (None, TUNING) and chat and (speaker := last_speaker(table.first(chat))):
        # Beside a finished chat, a column such as `answer` is a note on it.
        response = None if speaker == "assistant" else _pick(free, RESPONSES)
        target = (target or response) if labelled else None
        if labelled and not target:
            _refuse_preferences(table, free)
        return Columns(table, TUNING, chat, target, None, system, tools, chat=True)
    if labelled and not target:
        target = _find_target(table, free, kind)
        free.remove(target)
    if not kind and plain(target or "") in RESPONSES:
        kind = TUNING
    if kind == TUNING:
        source = source or _find_input(table, [c for c in free if c not in (system, tools)], kind)
        context = _pick([name for name in free if name != source], CONTEXTS)
        return Columns(table, kind, source, target, context, system, tools)
    if not source:
        _refuse_pairs(table, free)
        source = _find_input(table, free, kind)
    found: Kind = "image-classification" if holds_images(table, source) else "text-classification"
    if kind and kind != found:
        raise FmflError(f"{table.name}: the column {source!r} is for {found}, not {kind}.")
    return Columns(table, found, source, target)


def lacks_targets(table: Table, like: Columns) -> bool:
    """Whether a table with the inputs of `like` has no answers, as a competition's test split."""
    names = {plain(column): column for column in table.columns}
    if like.target is None or plain(like.input) not in names:
        return False
    if (column := names.get(plain(like.target))) is None:
        return not names.keys() & {*LABELS, *RESPONSES}
    blanks = {"", "?", "-1", "-1.0"}

    def values(table: Table, column: str) -> set[str]:
        return {as_text(cell).strip() for cell in table.data.column(column).unique().to_pylist()}

    if not isinstance(table.first(column), str | int | float | None):
        return False
    found = values(table, column)
    return found <= blanks and not found <= values(like.table, like.target)


def _refuse_pairs(table: Table, free: list[str]) -> None:
    names = [name for name in free if len(name) < 20][:50]
    for first, second in permutations(names, 2):
        if PAIRED.fullmatch(f"{plain(first)} {plain(second)}"):
            raise FmflError(
                f"{table.name}: {first!r} and {second!r} are a pair of texts, and a classifier "
                "here reads one text. Join them in one column, or set data.input_column to use "
                "only one of them."
            )


def _refuse_preferences(table: Table, free: list[str]) -> None:
    if {"chosen", "rejected"} <= set(map(plain, free)) and not _pick(free, CHATS):
        raise FmflError(
            f"{table.name} holds pairs of chosen and rejected answers, and there is no task for "
            "such pairs. To learn the chosen ones, set data.target_column=chosen and "
            "data.task=instruction-tuning."
        )


def _find_target(table: Table, free: list[str], kind: Kind | None) -> str:
    label = None if kind == TUNING else _pick(free, LABELS)
    response = _pick(free, RESPONSES) if kind in (None, TUNING) else None
    if label and response and _pick(free, PROMPTS) and plain(label) != LABELS[0]:
        # Instructions often come sorted by a category, which is not what they teach.
        return response
    if target := _only([name for name in (label, response) if name]):
        return target
    _refuse_preferences(table, free)
    if kind in (None, TUNING) and (chat := _pick(free, CHATS)):
        read_turns(table.places([0])[0], table.first(chat))  # says what a chat must look like
    if table.columns[1:] == list(LEVELS):
        outer, inner = (listed(table.data.column(level).unique().to_pylist()) for level in LEVELS)
        raise FmflError(
            f"{table.name}: are the classes its folders ({outer}) or their subfolders ({inner})? "
            "Set data.target_column to folder or to subfolder."
        )
    flags = [name for name in free if as_text(table.first(name)) in ("0", "1")]
    several = " A row has one label here, not one in each column." * (len(flags) > 2)
    raise FmflError(
        f"{table.name}: which column holds the label or response to learn?{several} "
        f"Set data.target_column. {_listing(table)}"
    )


def _find_input(table: Table, free: list[str], kind: Kind | None) -> str:
    images = []
    if kind in (None, "image-classification"):
        images = [name for name in free if holds_images(table, name)]
    first, second = (PROMPTS, TEXTS) if kind == TUNING else (TEXTS, PROMPTS)
    named = _pick(images, IMAGES) or _only(images) or _pick(free, first) or _pick(free, second)
    lone = [name for name in free if len(free) == 1 and _is_prose(table, name)]
    if source := named or _only(lone):
        return source
    raise FmflError(
        f"{table.name}: which column holds the input? Set data.input_column. {_listing(table)}"
    )


def _pick(columns: Sequence[str], names: Sequence[str]) -> str | None:
    best = [column for column in columns if plain(column) == names[0]]
    return _only(best or [column for column in columns if plain(column) in names])


def _only(columns: Sequence[str]) -> str | None:
    return columns[0] if len(columns) == 1 else None


def _is_prose(table: Table, column: str) -> bool:
    """Whether it could be the input, and is no row number or date left when the text is missing."""
    words = as_text(table.first(column))
    return "id" not in plain(column).split("_") and any(map(str.isalpha, words))


def _listing(table: Table) -> str:
    return f"Its columns are {listed(list(map(repr, table.columns)), most=30)}."
