"""A model's chat template: what it can express, found by trying it, and a chat fitted to that."""

import json
import logging
import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from os.path import commonprefix
from typing import Any

from jinja2 import TemplateError

from fmfl_flower.training.chats import REASONING, Turn

log = logging.getLogger(__name__)

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+]")
# A template is a program, and fails in any of these ways on a chat that it did not expect.
REFUSALS = (TemplateError, TypeError, ValueError, AttributeError, LookupError)
NO_WORDS_BESIDE_CALLS = "leaves out what the assistant says beside a tool call"

# The probes. Each holds a word that no template writes by itself.
SYSTEM = {"role": "system", "content": "Zsystem"}
ASKED = {"role": "user", "content": "Zasked"}
ANSWER = {"role": "assistant", "content": "Zanswer"}
AGAIN = {"role": "user", "content": "Zagain"}
CALL_ID = "Zcall0001"
RESULT = {"role": "tool", "content": "Zresult", "name": "Zname", "tool_call_id": CALL_ID}
PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}}
TOOL = {"name": "Ztool", "description": "A tool.", "parameters": PARAMETERS}


def shared_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071 (these are no paths)


def shared_start(first: str, second: str) -> str:
    """Return what two texts begin with, short of a tag in which they part."""
    shared = first[: shared_length(first, second)]
    return shared if shared == first else re.sub(r"<[^<>\s]*$", "", shared)


@dataclass(frozen=True)
class CallStyle:
    """How a template wants a turn that calls a tool."""

    arguments_as_text: bool
    no_content: str | None

    def applied(self, turn: Turn) -> Turn:
        calls = turn["tool_calls"]
        if self.arguments_as_text:
            functions = [call["function"] for call in calls]
            calls = [
                call | {"function": function | {"arguments": _json(function["arguments"])}}
                for call, function in zip(calls, functions, strict=True)
            ]
        return turn | {"tool_calls": calls, "content": turn["content"] or self.no_content}


@dataclass(eq=False)
class ChatTemplate:
    tokenizer: Any
    _warned: set[str] = field(default_factory=set)
    _shown: dict[tuple[CallStyle, int, str], bool] = field(default_factory=dict)

    def render(self, turns: list[Turn], tools: Any = None, *, opening: bool = False) -> str:
        """With `opening`, the text ends where the assistant begins to write."""
        if self._takes_parts:
            turns = [t | {"content": [{"type": "text", "text": t["content"] or ""}]} for t in turns]
        return self.tokenizer.apply_chat_template(
            turns, tools=tools, tokenize=False, add_generation_prompt=opening
        )

    def fitted(self, turns: list[Turn], tools: Any) -> tuple[list[Turn], Any]:
        """Return the turns and tools, with what the template would drop written into the text."""
        if any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            if style := self._call_style:
                turns = [self._styled(t, style) if "tool_calls" in t else t for t in turns]
            else:
                self.warn("has no place for tool calls, so they are written into the turns' text")
                turns = _calls_as_text(turns)
        if tools and not self._takes_tools:
            self.warn("has no place for a list of tools, so it is written into the system prompt")
            turns, tools = _tools_as_text(turns, tools), None
        if turns[0]["role"] == "system" and turns[1:] and not self._takes_system:
            self.warn("has no place for a system prompt, so it opens the user's first turn")
            system, first, *rest = turns
            opened = first | {"content": f"{system['content']}\n\n{first['content']}"}
            turns = [opened] if first["role"] == "user" else [system | {"role": "user"}, first]
            turns += rest
        return [self._with_reasoning(turn) for turn in turns], tools

    def warn(self, what: str) -> None:
        if what not in self._warned:
            self._warned.add(what)
            log.warning("The model's chat template %s.", what)

    @cached_property
    def header(self) -> str:
        """What stands between a user's words and the answer, if the template has no opening."""
        if self._probe([ASKED], opening=True) != self._probe([ASKED]):
            return ""
        return self._between([ASKED, ANSWER], ASKED, ANSWER).lstrip().rstrip(" ")

    @cached_property
    def endings(self) -> list[str]:
        """The texts with which the template closes an answer, longest first."""
        last = self._between([ASKED, ANSWER], ANSWER, None)
        inner = self._between([ASKED, ANSWER, AGAIN], ANSWER, AGAIN)
        closed, tag = shared_start(last, inner), re.match(rf"\s*({TAG.pattern})\n?", inner)
        # Some templates open the assistant's next turn unasked.
        if tag and "assistant" in last.removeprefix(tag[0]):
            return [tag[0]]
        if tag and last.strip() and not closed.strip():
            closed = tag[0]
        return sorted({last, closed}, key=len, reverse=True)

    def _between(self, turns: list[Turn], first: Turn, second: Turn | None) -> str:
        after = self._probe(turns).partition(first["content"])[2]
        return after.partition(second["content"])[0] if second else after

    def _probe(self, turns: list[Turn], tools: Any = None, *, opening: bool = False) -> str:
        try:
            return self.render(turns, tools, opening=opening)
        except REFUSALS:
            return ""

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether it reads only lists of parts, as those of some vision models do."""
        parts = ASKED | {"content": [{"type": "text", "text": ASKED["content"]}]}

        def shows(turn: Turn) -> bool:
            try:
                return "Zasked" in self.tokenizer.apply_chat_template([turn], tokenize=False)
            except REFUSALS:
                return False

        return not shows(ASKED) and shows(parts)

    @cached_property
    def _takes_system(self) -> bool:
        return "Zsystem" in self._probe([SYSTEM, ASKED, ANSWER])

    @cached_property
    def _takes_tools(self) -> bool:
        return "Ztool" in self._probe([ASKED, ANSWER], [{"type": "function", "function": TOOL}])

    @cached_property
    def _call_style(self) -> CallStyle | None:
        styles = (CallStyle(*each) for each in product((False, True), ("", None)))
        return next((style for style in styles if self._shows_calls(style, 1, "")), None)

    def _shows_calls(self, style: CallStyle, count: int, content: str) -> bool:
        if (style, count, content) not in self._shown:
            values = [f"Zvalue{number}" for number in range(count)]
            functions = ({"name": "Zname", "arguments": {"x": value}} for value in values)
            calls = [{"type": "function", "id": CALL_ID, "function": each} for each in functions]
            turn = style.applied(ANSWER | {"content": content, "tool_calls": calls})
            text = self._probe([ASKED, turn, *[RESULT] * count, ANSWER])
            words = ("Zname", "Zresult", "Zanswer", *values)
            self._shown[style, count, content] = all(word in text for word in words)
        return self._shown[style, count, content]

    def _styled(self, turn: Turn, style: CallStyle) -> Turn:
        if not self._shows_calls(style, min(2, len(turn["tool_calls"])), ""):
            raise TemplateError("it takes one tool call a turn. Give each call a turn of its own.")
        if turn["content"] and not self._shows_calls(style, 1, "Zaside"):
            self.warn(NO_WORDS_BESIDE_CALLS)
            turn = turn | {"content": ""}
        return style.applied(turn)

    @cached_property
    def _reasoning_field(self) -> str | None:
        probes = {name: [ASKED, ANSWER | {name: "Zthought"}] for name in REASONING}
        return next((name for name in probes if "Zthought" in self._probe(probes[name])), None)

    def _with_reasoning(self, turn: Turn) -> Turn:
        thought = next((turn[name] for name in REASONING if name in turn), None)
        if thought is None:
            return turn
        if self._reasoning_field is None:
            return turn
        rest = {key: value for key, value in turn.items() if key not in REASONING}
        return rest | {self._reasoning_field: thought}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _calls_as_text(turns: list[Turn]) -> list[Turn]:
    """Write calls and results as Qwen and Hermes do, with the results as one turn of the user's."""
    written: list[Turn] = []
    for before, turn in zip([None, *turns], turns, strict=False):
        if turn["role"] == "tool":
            result = f"<tool_response>\n{turn['content']}\n</tool_response>"
            if before and before["role"] == "tool":
                result = f"{written.pop()['content']}\n{result}"
            turn = {"role": "user", "content": result}
        elif calls := turn.get("tool_calls"):
            parts = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in calls]
            turn = {key: value for key, value in turn.items() if key != "tool_calls"}
            turn["content"] = "\n".join(filter(None, [turn["content"], *parts]))
        written.append(turn)
    return written


def _tools_as_text(turns: list[Turn], tools: list[Any]) -> list[Turn]:
    listing = "\n".join(["<tools>", *map(_json, tools), "</tools>"])
    if turns[0]["role"] != "system":
        return [{"role": "system", "content": listing}, *turns]
    return [turns[0] | {"content": f"{turns[0]['content']}\n\n{listing}"}, *turns[1:]]
