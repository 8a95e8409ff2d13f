"""Bills follow what each member's data is worth. `benchmarks.valuation` has the full figures."""

import math
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import spearmanr

from benchmarks.valuation.consortium import copying, draw, unequal
from benchmarks.valuation.federate import Cheat, Federated
from benchmarks.valuation.truth import shapley, shapley_values
from fmfl_flower import IncentiveStrategy
from fmfl_flower.mechanism.verified.lessons import Syllabus

CLASSES = 10


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rng, file = np.random.default_rng(0), tmp_path_factory.mktemp("features") / "blobs.npz"
    labels = rng.integers(CLASSES, size=9000)
    features = rng.normal(size=(CLASSES, 64))[labels] / 3 + rng.normal(size=(len(labels), 64))
    np.savez(file, features=features, labels=labels)
    return str(file)


@pytest.fixture(scope="module")
def alike(data):
    return draw(data, [400] * 6, np.random.default_rng(0))


@pytest.fixture(scope="module")
def honest(alike):
    return run(alike)


def run(consortium, **options):
    return Federated(consortium, rounds=10, **options).run()


def test_the_truth_is_the_shapley_value():
    # The first player holds a left glove, and each of the others a right one.
    assert shapley(np.array([0, 0, 0, 1, 0, 1, 0, 1])) == pytest.approx([2 / 3, 1 / 6, 1 / 6])


def test_bills_rank_members_as_shapley_values_do_even_if_two_inflate_their_size(data, tmp_path):
    consortium = unequal(data, seed=0)
    truth = shapley_values(consortium, tmp_path)
    assert spearmanr(-run(consortium).bills, truth).statistic >= 0.9
    assert spearmanr(-run(consortium, claims={0: 1500, 1: 1500}).bills, truth).statistic >= 0.8


def test_like_members_pay_alike_and_each_share_has_its_error(honest):
    assert np.ptp(honest.bills) < 0.1
    assert all(0 < silo.share_error < silo.share / 10 for silo in honest.silos)


@pytest.mark.parametrize("held_back", ["steps", "data"])
def test_the_more_a_member_holds_back_between_tests_the_more_it_pays(alike, honest, held_back):
    cheats = [Cheat(**{held_back: share}, disguised=True) for share in (0.3, 0.1)]
    some, more = (run(alike, cheats={0: cheat}).bills[0] for cheat in cheats)
    assert honest.bills[0] < some < more


def test_padding_or_a_false_size_gains_nothing_worth_having(alike, honest):
    padded = alike.with_member(0, alike.members[0][np.arange(2000) % 400])
    for cheating in (run(padded), run(alike, claims={0: 2000})):
        assert cheating.bills[0] > honest.bills[0] - 0.02


def test_a_copier_pays_more_than_the_member_that_it_copied(alike):
    own, source = alike.members[:2]
    bills = run(alike.with_member(0, copying(own, source[np.arange(320) % 80], 0.8))).bills
    assert bills[0] > bills[1]


def test_a_giant_is_paid_and_gains_nothing_by_splitting(data):
    consortium = draw(data, [100] * 5 + [2500], np.random.default_rng(0))
    *others, giant = consortium.members
    halves = replace(consortium, members=(*others, giant[::2], giant[1::2]))
    assert run(consortium).bills[-1] < min(0, run(halves).bills[-2:].sum())


def test_valuing_costs_passes_in_step_with_the_members(data, monkeypatch):
    def counting(inner, validation, mechanism, **options):
        def predict(model):
            passes[-1] += 1
            return validation.predict(model)

        return IncentiveStrategy(inner, replace(validation, predict=predict), mechanism, **options)

    monkeypatch.setattr("benchmarks.valuation.federate.IncentiveStrategy", counting)
    passes = []
    for members in (4, 16):
        passes.append(0)
        run(draw(data, [200] * members, np.random.default_rng(0)))
    assert passes[0] < passes[1] < 5 * passes[0]


@given(seed=st.integers(0, 2**16), factor=st.floats(0.01, 100), members=st.integers(1, 6))
@settings(max_examples=25)
def test_scaling_a_lesson_changes_no_members_worth(seed, factor, members):
    rng = np.random.default_rng(seed)
    labels = np.arange(60) % 4
    syllabus = Syllabus(labels)
    changes = np.eye(4)[labels] + rng.normal(size=(members, 60, 4)) * rng.uniform(0.1, 3)
    lessons = np.array([syllabus.lesson(change) for change in changes])
    scaled = np.vstack([factor * lessons[:1], lessons[1:]])
    given = {"sizes": rng.uniform(1, 100, members), "counted": np.ones(members, bool)}
    before, after = (syllabus.worth(each, each, **given).value for each in (lessons, scaled))
    assert after == pytest.approx(before, rel=1e-3) and math.isclose(before.mean(), 1)
