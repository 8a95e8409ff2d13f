"""Chats: what is read, and which tokens are learnt under templates of the usual kinds."""

import json
import re
from itertools import groupby

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from fmfl_flower.errors import FmflError
from fmfl_flower.training.chat_tokens import ensure_chat_template, prompt_tokens, tokenise_chat
from fmfl_flower.training.chats import Chat
from tests.data.reading import inputs, load

OPENING = "{% if add_generation_prompt %}<assistant>{% endif %}"
EACH = "{% for m in messages %}<{{ m.role }}>BODY<end>{% endfor %}"
SIMPLE = EACH.replace("BODY", "{{ m.content }}")
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}"
TOOLS = "{% if tools %}<tools>{{ tools | tojson }}{% endif %}"
FORGETFUL = (
    "{% if m.role == 'assistant' and loop.last and '</think>' not in m.content %}<think></think>"
    "{% endif %}{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
)
TEMPLATES = {
    "none": None,
    "ignores tools": SIMPLE + OPENING,
    "has no opening": SIMPLE,
    "always opens": SIMPLE + "<assistant>",
    "opens with thought": SIMPLE + OPENING.replace("<assistant>", "<assistant><think>"),
    "closes the whole": SIMPLE + OPENING.replace("{% endif", "{% else %}<end>{% endif"),
    "trims": EACH.replace("BODY", "{{ m.content | trim }}") + OPENING,
    "takes parts": EACH.replace("BODY", "{{ m.content[0].text }}") + OPENING,
    "drops system": SIMPLE.replace("messages", "messages if m.role != 'system'") + OPENING,
    "refuses other roles": "{% for m in messages if m.role not in ('user', 'assistant') %}"
    "{{ raise_exception('No such role') }}{% endfor %}" + SIMPLE + OPENING,
    "moves system last": "{% set last = (messages | selectattr('role', 'eq', 'user') | list)[-1] %}"
    "{% for m in messages if m.role != 'system' %}<{{ m.role }}>"
    "{{ messages[0].content if m is sameas last and messages[0].role == 'system' }}"
    "{{ m.content }}<end>{% endfor %}" + OPENING,
    "calls tools": TOOLS + EACH.replace("BODY", "{{ m.content }}" + CALLS) + OPENING,
    "forgets reasoning": TOOLS + EACH.replace("BODY", FORGETFUL + CALLS) + OPENING,
    "takes arguments as text": EACH.replace("BODY", "{{ m.content }}" + CALLS).replace(
        "c.function | tojson", "c.function.name + c.function.arguments"
    )
    + OPENING,
}
TOOL = {"type": "function", "function": {"name": "weigh", "description": "NO0"}}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def call(value):
    return {"type": "function", "function": {"name": "weigh", "arguments": {"box": value}}}


def byte_tokenizer(template, *, bos=True):
    symbols = ["<begin>", "<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    model = Tokenizer(models.BPE({symbol: n for n, symbol in enumerate(symbols)}, []))
    model.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    model.decoder = decoders.ByteLevel()
    if bos:
        model.post_processor = processors.TemplateProcessing("<begin> $A", None, [("<begin>", 0)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=model, bos_token="<begin>", eos_token="<end>", chat_template=template
    )
    ensure_chat_template(tokenizer)
    return tokenizer


@pytest.fixture(scope="module", params=TEMPLATES)
def tokenizer(request):
    return byte_tokenizer(TEMPLATES[request.param])


def read(tokenizer, chat, limit=10_000):
    """Return the whole text, and the stretches that are learnt."""
    tokens, _ = tokenise_chat(tokenizer, "here", chat, limit=limit)
    learnt = [tokenizer.decode(list(run)) for yes, run in groupby(tokens, lambda t: t >= 0) if yes]
    return tokenizer.decode([token if token >= 0 else ~token for token in tokens]), learnt


@st.composite
def chats(draw):
    """Words to learn begin with YES, and all others with NO."""
    blanks = st.sampled_from(["", " ", "\n"])
    turns = [{"role": "system", "content": "NO1"}] * draw(st.booleans())
    count = draw(st.integers(1, 3))
    for n in range(count):
        turns.append(user(f"{draw(blanks)}NO2{n} same{draw(blanks)}"))
        word, weight = (
            ("NO", {"weight": 0}) if n < count - 1 and draw(st.booleans()) else ("YES", {})
        )
        if draw(st.booleans()):
            turns.append(assistant("", tool_calls=[call(f"{word}3{n}")], **weight))
            turns.append({"role": "tool", "content": draw(st.sampled_from(["", f"NO4{n}"]))})
        thought = "<think>" + "hm " * 30 + "</think>" if draw(st.booleans()) else ""
        turns.append(assistant(f"{thought}{draw(blanks)}same {word}5{n}{draw(blanks)}", **weight))
    return Chat(turns, tools=[TOOL] if draw(st.booleans()) else None)


@settings(max_examples=20, suppress_health_check=list(HealthCheck))
@given(chat=chats())
def test_all_is_read_and_only_the_assistant_is_learnt_under_any_template(tokenizer, chat):
    text, learnt = read(tokenizer, chat)
    for word in re.findall(r"(?:YES|NO)\d+", json.dumps([chat, chat.tools])):
        assert word in text
        assert (word in "".join(learnt)) == word.startswith("YES")
    assert all(stretch.endswith("<end>") for stretch in learnt)
    assert not re.search("(?i)user|assistant|<tool>|tool_response", "".join(learnt))


def test_an_answer_is_learnt_to_the_character():
    chat = [user("a"), assistant("<b>1\n"), user("b"), assistant("    2")]
    for name in ("none", "opens with thought", "has no opening"):
        assert read(byte_tokenizer(TEMPLATES[name]), chat)[1] == ["<b>1\n<end>", "    2<end>"]


def test_a_real_template_gets_the_tools_and_is_prompted_as_it_was_trained():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    result = {"role": "tool", "content": "3 kg"}
    turns = [user("Box 7?"), assistant("", tool_calls=[call(7)]), result, assistant("Three.")]
    chat = Chat(turns, tools=[TOOL])
    text, learnt = read(tokenizer, chat)
    assert learnt == [
        '<tool_call>\n{"name": "weigh", "arguments": {"box": 7}}\n</tool_call><|im_end|>\n',
        "Three.<|im_end|>\n",
    ]
    assert json.dumps(TOOL) in text
    assert tokenizer.decode(prompt_tokens(tokenizer, "here", chat)) + learnt[1] == text


@pytest.mark.parametrize("bos", [True, False])
def test_a_base_model_begins_as_its_tokenizer_does_even_if_the_prompt_is_cut(bos):
    for limit in (1000, 40):
        text, learnt = read(byte_tokenizer(None, bos=bos), [user("x" * 99), assistant("y")], limit)
        assert (text.startswith("<begin>"), learnt) == (bos, ["y<end>"])


@pytest.mark.parametrize(
    ("template", "turn", "message"),
    [
        (TEMPLATES["drops system"], {"role": "system", "content": "s"}, "drops its 'system' turn"),
        (TEMPLATES["refuses other roles"], {"role": "judge", "content": "j"}, "No such role"),
        (
            TEMPLATES["calls tools"].replace("m.tool_calls or []", "(m.tool_calls or [])[:1]"),
            assistant("", tool_calls=[call(1), call(2)]),
            "one tool call a turn",
        ),
    ],
)
def test_a_template_that_would_lose_a_turn_stops_the_run(template, turn, message):
    with pytest.raises(FmflError, match=f"here: .*{message}"):
        read(byte_tokenizer(template), [user("a"), turn, assistant("b")])


@pytest.mark.parametrize("layout", ["openai", "legacy", "sharegpt", "parquet"])
def test_the_usual_layouts_of_tool_calls_give_one_chat(save, layout):
    function = {"name": "weigh", "arguments": '{"box": 7}'}
    calling = assistant(None, tool_calls=[{"type": "function", "function": function}])
    turns = [user([{"type": "text", "text": "Box?"}]), calling, {"role": "tool", "content": "3"}]
    row = {"messages": turns, "tools": [TOOL]}
    if layout == "legacy":
        turns[1:] = assistant(None, function_call=function), {"role": "function", "content": 3}
        row = {"messages": turns, "functions": [TOOL["function"]]}
    if layout == "sharegpt":
        said = {"human": "Box?", "function_call": json.dumps(function), "observation": "3"}
        turns = [{"from": speaker, "value": value} for speaker, value in said.items()]
        row = {"conversations": turns, "tools": json.dumps([TOOL["function"]])}
    path = save("a.jsonl", [row])
    if layout == "parquet":
        turns[0] = user("Box?")
        parquet.write_table(pa.Table.from_pylist([row]), path := "a.parquet")
    (chat,) = inputs(load(path).train)
    result = {"role": "tool", "content": "3"}
    assert chat == [user("Box?"), assistant("", tool_calls=[call(7)]), result]
    assert chat.tools == [TOOL]


def test_weights_are_kept_and_other_fields_are_named(save):
    turns = [user(" a\n"), assistant("b", weight=0), user("c"), assistant("d", weight=1, stars=5)]
    corpus = load(save("a.jsonl", [{"system": "s", "messages": turns}]))
    system = {"role": "system", "content": "s"}
    assert inputs(corpus.train) == [[system, *turns[:3], assistant("d")]]
    assert "Fields of turns not used: 'stars'." in str(corpus.inventory)


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        (assistant("b", weight=0.5), "turn 2: a weight is 0 or 1"),
        (assistant(None), "turn 2 is empty"),
        (user([{"type": "image_url"}]), "part of type 'image_url'"),
        (assistant("", tool_calls=[{"name": "f", "arguments": "{x"}]), "arguments in JSON"),
        ("b", "a chat is a list of"),
    ],
)
def test_a_faulty_turn_is_named(save, turn, message):
    with pytest.raises(FmflError, match=f"a.jsonl, line 1.*{message}"):
        inputs(load(save("a.jsonl", [{"messages": [user("a"), turn]}])).train)
