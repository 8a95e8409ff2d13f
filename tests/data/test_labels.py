"""Labels that would give wrong classes, and fields that would not reach the model."""

import csv
import io

import pyarrow as pa
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from fmfl_flower.errors import FmflError
from fmfl_flower.training.corpus import load_corpus
from fmfl_flower.training.data_settings import DataSettings
from tests.data.reading import contents, inputs, load, table


@pytest.mark.parametrize(
    ("north", "south"),
    [
        (("0", "1"), ("0.0", "1.0")),
        (("0", "1"), ("0,0", "1.00")),
        (("0", "1"), ("0E+00", "1.000000000000000000e+00")),
        (("false", "true"), ("FALSE", "True")),
        (("no way", "yes"), ("no\u00a0way", "\ufeffyes\u200b")),
    ],
)
def test_what_an_export_adds_to_a_label_makes_no_new_class(save, north, south):
    silos = {"north": save("n.csv", table(*north)), "south": save("s.csv", table(*south))}
    corpus = load_corpus(DataSettings(silos=silos))
    assert (corpus.task.classes, corpus.train.labels.tolist()) == (north, [0, 1, 0, 1])
    assert "read as the same" in str(corpus.inventory)
    assert load("s.csv", corpus.task).train.labels.tolist() == [0, 1]
    assert load("n.csv", load("s.csv").task).train.labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["Y", "N", "y"], r"'Y' and 'y' differ only in case.*a.csv, line 2; a.csv, line 4"),
        (["lost card", "lost_card"], "differ only in"),
        (["a", "\u200b"], "line 3: 'label' is empty"),
        ([0.25, 0.5, 3.75], "no task for regression"),
        ([f"{n},5" for n in range(12)] * 9, "no task for regression"),
        (["a", "b", "b; a"], "line 4: 'b; a' looks like several labels"),
        (["a|b", "b|c", "a|c"], "no task for multi-label"),
        (["a", "b", "c", "a b", "b c"], "no task for multi-label"),
        (["a", "['a', 'b']"], "line 3: 'label' must hold one value"),
        ([f"answer {n}" for n in range(50)], "too many to be classes"),
        ([f"class {n}" for n in range(5001)] * 2, "needs 2 to 5,000 classes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_labels_that_are_no_classes_stop_the_run(save, labels, message):
    with pytest.raises(FmflError, match=message):
        load(save("a.csv", table(*labels)))


@pytest.mark.parametrize(
    "labels",
    [
        [n / 2 for n in range(1, 11)],
        list(range(100, 4000, 100)),
        list("abcdefghijABCDEFGHIJ"),
        ["Food, drink", "Food", "A-", "A", "-1", "1"],
        ["orange", "juice", "orange juice", "[unknown]"],
    ],
)
def test_classes_that_only_resemble_those_are_read(save, labels):
    assert len(load(save("a.csv", table(*labels * 3))).task.classes) == len(labels)


def test_whole_measurements_are_regression_unless_the_task_is_named(save):
    path = save("a.csv", table(*range(18, 80), *range(18, 80)).replace("label", "target"))
    with pytest.raises(FmflError, match="no task for regression"):
        load(path)
    corpus = load_corpus(DataSettings(path=path, task="text-classification"))
    assert len(corpus.task.classes) == 62


def test_files_that_name_their_classes_differently_are_caught(save):
    save("d/north.csv", table("no", "yes"))
    save("d/south.csv", table("N", "Y"))
    assert "(no, yes) occur nowhere else (N, Y)" in str(load("d").inventory)
    save("d/south.csv", table(0, 1))
    with pytest.raises(FmflError, match="either numbers or words"):
        load("d")


@pytest.mark.parametrize(
    "pair", [("question", "sentence"), ("premise", "hypothesis"), ("text", "text_pair")]
)
def test_paired_texts_get_a_message(save, pair):
    path = save("a.jsonl", [dict.fromkeys(pair, "x") | {"label": n} for n in range(2)])
    with pytest.raises(FmflError, match="are a pair of texts"):
        load(path)
    assert f"Columns not used: {pair[1]!r}" in str(load(path, input_column=pair[0]).inventory)


def test_preference_pairs_get_a_message(save):
    with pytest.raises(FmflError, match="chosen and rejected"):
        load(save("a.jsonl", [{"prompt": "x", "chosen": "y", "rejected": "z"}]))


def test_a_quote_in_tab_separated_text_is_only_a_quote(save):
    texts = ['"Superb', "poor", '"Fine" they say', 'a 12" pizza, no"']
    lines = [f"{text}\t{number % 2}\n" for number, text in enumerate(texts)]
    assert inputs(load(save("a.tsv", "text\tlabel\n" + "".join(lines))).train) == texts


def test_a_field_that_first_appears_late_reaches_the_model(save):
    rows = [{"instruction": "Greet", "output": "x" * 600}] * 3000
    last = {"instruction": "Add", "input": "2 2", "System": "Be brief", "output": "4", "id": 7}
    corpus = load(save("a.jsonl", [*rows, last]))
    late, early = inputs(corpus.train.select([3000, 0]))
    assert [turn["content"] for turn in late] == ["Be brief", "Add\n\n2 2", "4"]
    assert [turn["role"] for turn in early] == ["user", "assistant"]
    assert corpus.provenance.files[0].unused_columns == ("id",)


TEXT = st.text('ab ,;"\t\n é', min_size=1, max_size=8).filter(str.strip)


@settings(suppress_health_check=list(HealthCheck))
@given(rows=st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4), form=st.sampled_from(",;jp"))
def test_prompts_and_responses_keep_every_character(save, rows, form):
    records = [{"prompt": prompt, "response": response} for prompt, response in rows]
    if form == "j":
        path = save("a.jsonl", records)
    elif form == "p":
        parquet.write_table(pa.Table.from_pylist(records), path := "a.parquet")
    else:
        csv.writer(text := io.StringIO(), delimiter=form).writerows([("prompt", "response"), *rows])
        path = save("a.csv", text.getvalue())
    assert [tuple(turn["content"] for turn in chat) for chat in inputs(load(path).train)] == rows


def test_parquet_labels_may_be_categories_or_floats():
    for labels in (pa.array(["0", "1"]).dictionary_encode(), [0.0, 1.0]):
        parquet.write_table(pa.table({"text": ["x", "y"], "label": labels}), "a.parquet")
        assert contents(load("a.parquet")) == [("x", "0"), ("y", "1")]
