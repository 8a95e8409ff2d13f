import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmfl_flower.errors import FmflError
from fmfl_flower.settings import load_settings
from fmfl_flower.simulation.cohort import assemble
from fmfl_flower.simulation.split import divide
from fmfl_flower.training.corpus import Corpus
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.task import TaskSpec

TASK = TaskSpec(kind="text-classification", classes=("common", "rare"))


def rows(numbers, labels=None):
    labels = [number % 2 for number in numbers] if labels is None else labels
    return Rows.of([f"text {number}" for number in numbers], labels)


def cohort_of(corpus, *overrides, **stored):
    settings = load_settings(None, ["cheaters={}", "validation.size=128", *overrides])
    return assemble(settings, corpus, **stored)


def texts(chosen):
    return {text for block in chosen.blocks() for _, text in block}


def parts(cohort):
    trained = cohort.corpus.train.select(np.concatenate([m.rows for m in cohort.members]))
    return texts(trained), texts(cohort.split.validation.rows), texts(cohort.split.test.rows)


@given(seed=st.integers(0, 999), distinct=st.integers(20, 900), own_test=st.booleans())
def test_no_text_is_in_two_of_training_validation_and_test(seed, distinct, own_test):
    rng = np.random.default_rng(seed)
    train = rows(rng.integers(distinct, size=300), rng.integers(2, size=300))
    test = rows(rng.integers(2 * distinct, size=60)) if own_test else None
    silos = dict(zip("abc", np.split(np.arange(300), [3, 40]), strict=True))
    cohort = cohort_of(Corpus(TASK, train, test, silos), f"seed={seed}")
    trained, validation, tested = parts(cohort)
    assert validation and tested
    assert not (trained & validation or trained & tested or validation & tested)
    split = cohort.split
    taken = [
        sample.indices for sample in (split.validation, split.test) if sample.source == "train"
    ]
    assert sorted(np.concatenate([split.left, split.copies, *taken])) == list(range(300))
    assert all(len(member.rows) >= len(silos[member.name]) / 2 for member in cohort.members)


def test_test_rows_that_training_holds_are_left_out_and_counted():
    cohort = cohort_of(Corpus(TASK, rows(range(500)), rows(range(490, 600)), None))
    assert parts(cohort)[2] == texts(rows(range(500, 600)))
    assert "also holds 10 of the 110 test rows. They are left out" in str(cohort)
    inside = cohort_of(Corpus(TASK, rows(range(500)), rows(range(100)), None))
    assert inside.split.test.source == "train"
    assert "cut from the training data instead" in str(inside)


def test_one_file_for_validation_and_test_is_shared_between_them(tmp_path):
    numbers = range(480, 600)
    file = tmp_path / "held.csv"
    file.write_text("text,label\n" + "".join(f"text {n},{TASK.classes[n % 2]}\n" for n in numbers))
    corpus = Corpus(TASK, rows(range(500)), rows(numbers), None)
    cohort = cohort_of(corpus, f"validation.path={file}")
    trained, validation, tested = parts(cohort)
    assert (len(trained), len(validation), len(tested)) == (500, 50, 50)
    assert len(trained | validation | tested) == 600
    assert list(cohort.digests) == ["the training data", "the test data", "the validation data"]


@pytest.mark.parametrize("seed", range(5))
def test_a_rare_class_is_judged_by_enough_rows_and_its_small_silo_keeps_most(seed):
    labels = np.zeros(4000, int)
    labels[:80] = labels[1000:1020] = 1
    silos = {"small": np.arange(200), "large": np.arange(200, 4000)}
    cohort = cohort_of(Corpus(TASK, rows(range(4000), labels), None, silos), f"seed={seed}")
    assert len(cohort.split.validation.indices) == 128
    assert cohort.split.validation.rows.labels.sum() >= 15
    assert 18 <= cohort.split.test.rows.labels.sum() <= 22
    assert labels[cohort.members[1].rows].sum() >= 48
    assert not cohort.split.notes


def test_a_class_too_rare_to_judge_by_is_named():
    cohort = cohort_of(Corpus(TASK, rows(range(1000), np.arange(1000) < 25), None, None))
    assert "too few to judge by: 'rare' (4)" in str(cohort)


def test_a_few_texts_over_and_over_are_refused():
    with pytest.raises(FmflError, match="2 different rows are too few"):
        cohort_of(Corpus(TASK, rows([0, 1] * 200), None, None))


def test_a_stored_split_gives_every_silo_the_rows_that_it_had():
    corpus = Corpus(TASK, rows([*range(400), *range(100)]), None, None)
    first = cohort_of(corpus)
    stored = first.split.to_json()
    again = cohort_of(corpus, "validation.size=7", stored_split=stored)
    assert again.split.to_json() == stored
    assert [m.rows.tolist() for m in again.members] == [m.rows.tolist() for m in first.members]

    samples = {"validation": {"from": "train", "rows": [0]}, "test": {"from": "train", "rows": [9]}}
    old = cohort_of(corpus, stored_split=json.dumps({"version": 1, **samples}))
    assert set(range(500)) - set(old.split.left) == {0, 9}
    with pytest.raises(FmflError, match="no longer has"):
        cohort_of(Corpus(TASK, rows(range(50)), None, None), stored_split=stored)
    with pytest.raises(FmflError, match="damaged"):
        cohort_of(corpus, stored_split=stored[:40])


def test_an_operators_data_is_divided_without_overlap():
    numbers = np.arange(1200) % 1000
    corpus = Corpus(TASK, rows(numbers, numbers < 40), None, None)
    validation, test, notes = divide(corpus, size=128, test_size=999, rng=np.random.default_rng(0))
    assert not texts(validation) & texts(test)
    assert (len(validation), validation.labels.sum(), notes) == (128, 20, [])
    assert test.labels.sum() >= 20
