"""The usual layouts of a conversation, brought into the one that chat templates take."""

import json
from collections.abc import Iterable
from typing import Any

from fmfl_flower.errors import FmflError
from fmfl_flower.training.records import as_text

Turn = dict[str, Any]

ROLES = {
    "human": "user",
    "developer": "system",
    **dict.fromkeys(("gpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response"), "tool"),
}
REASONING = ("reasoning_content", "reasoning", "thinking")
PASSED_ON = ("name", "tool_call_id", *REASONING)
READ = {"role", "from", "content", "value", "tool_calls", "function_call", "weight", *PASSED_ON}


class Chat(list[Turn]):
    """Turns, with the tools that the assistant may call."""

    def __init__(
        self, turns: Iterable[Turn], *, tools: list[Any] | None = None, unused: Iterable[str] = ()
    ) -> None:
        super().__init__(turns)
        self.tools = tools
        self.unused = frozenset(unused)
        """The fields of its turns that were not read."""


def last_speaker(cell: Any) -> str | None:
    """Return the role of a chat's last turn, or None if the cell holds no chat."""
    try:
        turns = json.loads(cell) if isinstance(cell, str) and "[" in cell[:9] else cell
        if not isinstance(turns, list):
            return None
        speakers = [_speaker(turn) for turn in turns if isinstance(turn, dict)]
    except (ValueError, KeyError, AttributeError, RecursionError):
        return None
    return ROLES.get(speakers[-1], speakers[-1]) if speakers else None


def read_turns(place: str, cell: Any) -> Chat:
    try:
        given = _unpacked(cell)
        if isinstance(given, list) and given:
            turns = [_turn(f"{place}, turn {at}", turn) for at, turn in enumerate(given, 1)]
            kept = (turn for turn in turns if turn["role"] != "system" or turn["content"].strip())
            return Chat(kept, unused={field for turn in given for field in turn} - READ)
    except FmflError:
        raise
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    raise FmflError(f'{place}: a chat is a list of {{"role": ..., "content": "some text"}}.')


def read_tools(place: str, cell: Any) -> list[Any] | None:
    try:
        tools = _unpacked(cell or "[]")
        return [_as_function(_unpacked(tool)) for tool in tools or ()] or None
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise FmflError(f"{place}: the tools must be a JSON list of functions.") from None


def _unpacked(cell: Any) -> Any:
    return json.loads(cell) if isinstance(cell, str) else _without_nulls(cell)


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object the fields of all the others, filled with null."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value


def _speaker(turn: dict[str, Any]) -> str:
    return (turn.get("role") or turn["from"]).strip().lower()


def _turn(place: str, given: dict[str, Any]) -> Turn:
    speaker = _speaker(given)
    role = ROLES.get(speaker, speaker)
    content = given.get("content", given.get("value"))
    calls = given.get("tool_calls") or given.get("function_call")
    if speaker == "function_call":
        content, calls = None, content
    turn: Turn = {"role": role, "content": _content(place, role, content)}
    turn |= {field: given[field] for field in PASSED_ON if given.get(field)}
    if calls:
        turn["tool_calls"] = _calls(place, calls)
    if (weight := given.get("weight")) not in (None, 0, 1):
        raise FmflError(f"{place}: a weight is 0 or 1, not {weight!r}.")
    if weight == 0:
        turn["weight"] = 0
    if not (turn["content"].strip() or calls or role in ("system", "tool")):
        raise FmflError(f"{place} is empty. Fill it in or remove it.")
    return turn


def _content(place: str, role: str, content: Any) -> str:
    if not (isinstance(content, list) and content):
        return as_text(content)
    kinds = {part.get("type") if isinstance(part, dict) else None for part in content}
    if kinds <= {"text", "input_text", "output_text"}:
        return "".join(part["text"] for part in content)
    if role == "tool" or kinds == {None}:
        return as_text(content)
    other = min(str(kind) for kind in kinds - {"text"})
    raise FmflError(f"{place} holds a part of type {other!r}. Only text and tool_calls are read.")


def _calls(place: str, cell: Any) -> list[dict[str, Any]]:
    try:
        given = json.loads(cell) if isinstance(cell, str) else cell
        calls = [_as_function(call) for call in (given if isinstance(given, list) else [given])]
        for call in calls:
            # OpenAI's files hold the arguments as JSON text, and templates take an object.
            arguments = call["function"].get("arguments") or {}
            parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
            call["function"] = {"name": call["function"]["name"], "arguments": parsed}
    except (ValueError, TypeError, KeyError, AttributeError):
        raise FmflError(f"{place}: a tool call needs a name, and arguments in JSON.") from None
    return calls


def _as_function(item: dict[str, Any]) -> dict[str, Any]:
    if "function" in item:
        return {"type": "function"} | item
    named = {key: value for key, value in item.items() if key not in ("type", "id")}
    return {"type": "function", "function": named} | ({"id": item["id"]} if "id" in item else {})
