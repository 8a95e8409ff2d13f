"""The sequential test keeps its level, under the assumptions that it states."""

from itertools import product
from statistics import NormalDist

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmfl_flower.mechanism.verified.cohort import fits, majority
from fmfl_flower.mechanism.verified.sequential import SequentialTest, timetable_evidence

DEFAULT = SequentialTest(level=0.001, delta=1.96, signals=10)
TOLERANCES = {"z": DEFAULT.z, "margin": np.log(2)}


@given(st.floats(0, 1e6), st.integers(1, 1000), st.floats(0, 5))
def test_a_bet_is_fair_against_a_silo_that_draws_all_the_strikes_allowed(evidence, trial, delta):
    test, chance = SequentialTest(level=0.001, delta=delta, signals=10), NormalDist().cdf(-delta)
    won, lost = (test.bet(evidence, trial=trial, strike=strike) for strike in (True, False))
    # The stake for later starts goes from 1/trial to 1/(trial + 1).
    assert chance * won + (1 - chance) * lost + 1 / (trial + 1) == pytest.approx(
        evidence + 1 / trial
    )


def test_it_takes_four_strikes_in_a_row():
    evidence, suspended = 0.0, []
    for trial in range(1, 5):
        evidence = DEFAULT.bet(evidence, trial=trial, strike=True)
        suspended.append(evidence / DEFAULT.signals >= DEFAULT.limit)
    assert suspended == [False, False, False, True]


@pytest.mark.parametrize("lasting", [0, 0.5, 0.99])
def test_the_level_holds_however_much_of_the_differences_between_silos_lasts(lasting):
    test, rng = SequentialTest(level=0.02, delta=1.96, signals=1), np.random.default_rng(0)
    traits = lasting**0.5 * rng.normal(size=20_000)
    evidence, suspended = np.zeros(traits.size), np.zeros(traits.size, bool)
    for trial in range(1, 201):
        figures = traits + (1 - lasting) ** 0.5 * rng.normal(size=traits.size)
        evidence = test.bet(evidence, trial=trial, strike=figures < -test.z)
        suspended |= evidence >= test.limit
    assert suspended.mean() <= test.level


def timetable(marks):
    absent = np.array([mark == "x" for mark in marks])
    return timetable_evidence(np.arange(absent.size), absent, earlier_arrivals=0)


@pytest.mark.parametrize(
    ("marks", "suspended"),
    [
        ("..xx" * 6, True),
        (".x" * 12, True),
        ("." * 20 + "..xxx" * 6, True),
        ("...." + "x" * 30 + "....", False),
        ("..xxx....xxx....", False),
        (".........x" * 5, False),
        (".xx.x...xxx.x..xx.xxx..x.x...xx.xx", False),
    ],
)
def test_only_a_timetable_of_absence_suspends(marks, suspended):
    assert (timetable(marks) / DEFAULT.signals >= DEFAULT.limit) == suspended


@pytest.mark.parametrize(("fails", "stays_down"), [(0.5, 0.5), (0.1, 0.1), (0.4, 0.7)])
def test_the_timetables_evidence_averages_at_most_one_over_all_that_chance_can_do(
    fails, stays_down
):
    mean = 0.0
    for rest in product(".x", repeat=8):
        marks, chance = (".", *rest), 1.0
        for before, after in zip(marks, rest, strict=False):
            down = stays_down if before == "x" else fails
            chance *= down if after == "x" else 1 - down
        mean += chance * timetable(marks)
    assert 0 < mean <= 1


def test_the_peers_are_the_majority_that_is_alike_and_two_equal_camps_have_none():
    alike = np.linspace(-0.1, 0.1, 6)
    peers = majority(np.r_[alike, -3, -2, 2, 3], members=10, **TOLERANCES)
    assert (peers.count, peers.centre) == (6, pytest.approx(0))
    assert majority(np.r_[alike, alike + 3], members=12, **TOLERANCES) is None


def test_norm_is_allowed_for_size_only_where_the_cohort_shows_that_it_matters():
    sizes, options = np.geomspace(20, 1000, 12), TOLERANCES | {"members": 12, "delta": 1.96}
    noise = np.exp(0.05 * np.random.default_rng(0).normal(size=12))
    [epochs], [steps] = (fits(noise * norms, sizes, **options) for norms in (sizes / 100, 3))
    assert np.exp(epochs.usual(20)[0]) == pytest.approx(0.2, rel=0.1)
    assert np.exp(steps.usual(20)[0]) == pytest.approx(3, rel=0.1)
    assert np.exp(steps.usual(10)) == pytest.approx([1.5, 3], rel=0.1)
