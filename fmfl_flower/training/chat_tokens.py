"""A chat as tokens, under its model's template, of which only the assistant's are learnt."""

from itertools import takewhile
from operator import eq
from typing import Any

from jinja2 import TemplateError

from fmfl_flower.errors import FmflError

# For a model that has no chat template. It is saved with the tokenizer, so inference uses it too.
PLAIN_CHAT = (
    "{% for m in messages %}{{ m['role'] | capitalize }}:{{ '\\n' + m['content'] }}"
    "{{ eos_token if m['role'] == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'Assistant:\\n' }}{% endif %}"
)


def ensure_chat_template(tokenizer: Any) -> None:
    tokenizer.chat_template = tokenizer.chat_template or PLAIN_CHAT


def tokenise_chat(
    tokenizer: Any, where: str, messages: Any, *, limit: int
) -> tuple[list[int], bool]:
    """Return its tokens, with ~t for a token t that is not learnt, and whether it was cut."""

    def render(turns: int, *, opening: bool = False) -> str:
        return tokenizer.apply_chat_template(
            messages[:turns], tokenize=False, add_generation_prompt=opening
        )

    def span(turn: int) -> tuple[int, int]:
        start = sum(takewhile(bool, map(eq, text, render(turn, opening=True))))
        if text.startswith(whole := render(turn + 1)):
            return start, len(whole)
        # Some templates write a turn differently once it is no longer the last.
        answer = messages[turn]["content"]
        return start, text.find(answer, start) + len(answer) + 1

    try:
        text = render(len(messages))
        spans = [span(at) for at in range(1, len(messages)) if messages[at]["role"] == "assistant"]
    except TemplateError as error:
        raise FmflError(f"{where}: the model's chat template refuses it: {error}") from None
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
    return tokens[start : start + limit], len(tokens) > limit
