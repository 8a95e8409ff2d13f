"""A chat as tokens, under its model's template, of which only the assistant's are learnt.

A template may write a turn differently once another follows it, so the lengths of a chat's
beginnings do not say where its turns lie. Instead the chat is rendered once more with marks around
the turns' texts. An answer is then sought only in the gap between the other speakers' marks.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fmfl_flower.errors import FmflError
from fmfl_flower.training.chat_template import (
    NO_WORDS_BESIDE_CALLS,
    REFUSALS,
    TAG,
    ChatTemplate,
    shared_length,
    shared_start,
)
from fmfl_flower.training.chats import REASONING, Turn

# For a model that has no chat template. It is saved with the tokenizer, so inference uses it too.
PLAIN_CHAT = (
    "{% for m in messages %}{{ m['role'] | capitalize }}:{{ '\\n' + m['content'] }}"
    "{{ eos_token if m['role'] == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)
# Unicode reserves these two characters for a program's own use. The turn's number lies between.
MARK = re.compile("\ufdd0(\\d+)\ufdd1")

Span = tuple[int, int]


def ensure_chat_template(tokenizer: Any) -> None:
    if not tokenizer.chat_template:
        adds_bos = tokenizer("a")["input_ids"][:1] == [tokenizer.bos_token_id]
        tokenizer.chat_template = "{{ bos_token }}" * adds_bos + PLAIN_CHAT


def tokenise_chat(
    tokenizer: Any, where: str, messages: Any, *, limit: int
) -> tuple[list[int], bool]:
    """Return its tokens, with ~t for a token t that is not learnt, and whether it was cut."""
    template = _template(tokenizer)
    try:
        turns, tools = template.fitted(messages, getattr(messages, "tools", None))
        text = template.render(turns, tools)
        spans = _Layout(template, where, turns, tools, text).answers()
    except FmflError:
        raise
    except REFUSALS as error:
        raise _refused(where, error) from None
    encoded = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    tokens = [
        token if any(end > start and begin < stop for start, stop in spans) else ~token
        for token, (begin, end) in zip(encoded["input_ids"], encoded["offset_mapping"], strict=True)
    ]
    first = next((place for place, token in enumerate(tokens) if token >= 0), None)
    if first is None:
        raise FmflError(f"{where}: it has no answer by the assistant to learn from.")
    # A long prompt loses its beginning, so that up to half of the room is left for the answer.
    start = max(0, min(len(tokens) - limit, first - limit // 2))
    kept = tokens[start : start + limit]
    if start < first and ~tokens[0] == tokenizer.bos_token_id:
        kept[0] = tokens[0]
    return kept, len(tokens) > limit


def prompt_tokens(tokenizer: Any, where: str, messages: Any) -> list[int]:
    """Return the tokens after which the model writes the chat's last answer."""
    answered = len(messages) > 1 and messages[-1]["role"] == "assistant"
    template = _template(tokenizer)
    try:
        asked = messages[:-1] if answered else messages
        turns, tools = template.fitted(asked, getattr(messages, "tools", None))
        text = template.render(turns, tools, opening=True)
    except REFUSALS as error:
        raise _refused(where, error) from None
    return tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _refused(where: str, error: Exception) -> FmflError:
    return FmflError(f"{where}: the model's chat template refuses it: {error}")


def _template(tokenizer: Any) -> ChatTemplate:
    return _probed(tokenizer, str(tokenizer.chat_template))


@lru_cache(maxsize=4)
def _probed(tokenizer: Any, source: str) -> ChatTemplate:
    return ChatTemplate(tokenizer)


@dataclass
class _Layout:
    """Where each turn lies in `text`."""

    template: ChatTemplate
    where: str
    turns: list[Turn]
    tools: Any
    text: str

    def __post_init__(self) -> None:
        self.marked = [_marked(turn, number) for number, turn in enumerate(self.turns)]
        unmarked, places = _unmarked(self.template.render(self.marked, self.tools))
        if unmarked != self.text:
            places = self._moved(places, unmarked)
        self.places = places
        for number, turn in enumerate(self.turns):
            if self.marked[number] is turn or number in places:
                continue
            if "tool_calls" not in turn:
                raise FmflError(
                    f"{self.where}: the model's chat template drops its {turn['role']!r} turn. "
                    "Use the roles system, user, assistant and tool, with system only first."
                )
            self.template.warn(NO_WORDS_BESIDE_CALLS)
        if any(_reasoning(turn) not in self.text for turn in self.turns):
            self.template.warn("leaves out the reasoning of some turns, so that is not learnt")
        self.others = [n for n in places if self.turns[n]["role"] != "assistant"]

    def answers(self) -> list[Span]:
        numbers = [n for n, turn in enumerate(self.turns) if n and turn["role"] == "assistant"]
        spans: dict[int, Span] = {}
        for number in numbers:
            spans[number] = self._answer(number, earliest=spans.get(number - 1, (0, 0))[1])
        return [span for n, span in spans.items() if self.turns[n].get("weight", 1)]

    def _answer(self, number: int, *, earliest: int) -> Span:
        # The gap runs from the end of the latest earlier turn to the start of the next one.
        before = [n for n in self.others if n < number]
        anchor = max(before, key=lambda n: self.places[n][-1], default=None)
        floor = 0 if anchor is None else self.places[anchor][-1]
        ceiling = min(
            (at for n in self.others for at in self.places[n] if at > floor), default=len(self.text)
        )
        gap = self.text[floor:ceiling]

        def tail(turns: int, *, opening: bool = False) -> str:
            """Return the gap as it is when the chat stops early."""
            text = self.template.render(self.marked[:turns], self.tools, opening=opening)
            unmarked, places = _unmarked(text)
            return unmarked[places[anchor][-1] :] if anchor in places else unmarked

        opened = tail(number, opening=True)
        start = floor + len(shared_start(opened, gap))
        if (header := self.template.header) and header in gap:
            start = max(start, floor + gap.index(header) + len(header))
        if start < earliest:
            # The answer follows another, which was written differently while it was the last.
            opening = opened[len(shared_start(tail(number), opened)) :].lstrip()
            start = _after_blanks(self.text, earliest)
            start += len(shared_start(opening, self.text[start:ceiling]))
        said = next((at for at in self.places.get(number, ()) if start < at <= ceiling), None)
        if "tool_calls" not in self.turns[number]:
            if said is None:
                raise self._lost()
            return start, self._closed(said)
        if number == len(self.turns) - 1:
            return start, ceiling
        if gap.startswith(whole := tail(number + 1)):
            return start, floor + len(whole)
        closers = [*TAG.findall(whole)[-1:], *self.template.endings]
        ends = [at + len(c) for c in closers if c.strip() and (at := gap.rfind(c)) >= start - floor]
        if not ends:
            raise self._lost()
        return start, floor + max(ends)

    def _closed(self, said: int) -> int:
        """Return the end of an answer whose own words end at `said`."""
        for ending in self.template.endings:
            for at in range(_after_blanks(self.text, said), said - 1, -1):
                if self.text.startswith(ending, at):
                    return at + len(ending)
        return said

    def _moved(self, places: dict[int, list[int]], unmarked: str) -> dict[int, list[int]]:
        """Correct the places where the marks changed what the template wrote around them."""
        head = shared_length(unmarked, self.text)
        foot = len(unmarked) - shared_length(unmarked[head:][::-1], self.text[head:][::-1])
        shift = len(self.text) - len(unmarked)
        if any(head < at < foot for each in places.values() for at in each):
            raise self._lost()
        return {n: [at if at <= head else at + shift for at in each] for n, each in places.items()}

    def _lost(self) -> FmflError:
        return FmflError(
            f"{self.where}: under the model's chat template, the assistant's words cannot be told "
            "from the others'. Simplify this chat, or choose another model."
        )


def _after_blanks(text: str, at: int) -> int:
    return len(text) - len(text[at:].lstrip())


def _reasoning(turn: Turn) -> str:
    thought, closed, _ = (turn["content"] or "").partition("</think>")
    inline = thought.rpartition("<think>")[2] if closed else ""
    return str(next((turn[name] for name in REASONING if name in turn), inline)).strip()


def _marked(turn: Turn, number: int) -> Turn:
    """Mark the end of a turn's text, and its start too unless it is the assistant's."""
    content, mark = turn["content"] or "", f"\ufdd0{number}\ufdd1"
    if not (content.strip() or turn["role"] == "tool") or (turn["role"], number) == ("system", 0):
        return turn
    # Templates trim a text's ends and look for these tags there, so the marks go inside them.
    end = len(content.rstrip().removesuffix("</tool_response>").rstrip())
    if turn["role"] == "assistant":
        return turn | {"content": f"{content[:end]}{mark}{content[end:]}"}
    start = min(end, len(content) - len(content.lstrip().removeprefix("<tool_response>").lstrip()))
    return turn | {"content": f"{content[:start]}{mark}{content[start:end]}{mark}{content[end:]}"}


def _unmarked(text: str) -> tuple[str, dict[int, list[int]]]:
    """Return the text without its marks, and where each turn's marks stood in it."""
    pieces = MARK.split(text)
    places: dict[int, list[int]] = {}
    at = 0
    for piece, number in zip(pieces[::2], pieces[1::2], strict=False):
        at += len(piece)
        places.setdefault(int(number), []).append(at)
    return "".join(pieces[::2]), places
