"""The printed equations on values worked out by hand, and each reading of what they leave open."""

import math

import numpy as np
import pytest
from pytest import approx

from fmfl_flower.mechanism.evidence import Evidence, Silo, Update
from fmfl_flower.mechanism.paper import Paper, equations
from fmfl_flower.mechanism.participation import Participation, utility
from fmfl_flower.mechanism.protocol import Action

RNG = np.random.default_rng(0)
TYPES = {"value": 100.0, "compute_cost": 0.002, "link_cost": 3.0}
SILOS = {name: Silo(name=name, size=1000, declared=TYPES) for name in "abc"}


def test_7_base_accuracy():
    # 0.75 − 1.96 · √(2.302585 / 4) = 0.75 − 1.487079
    theta = equations.base_accuracy([0.6, 0.7, 0.8, 0.9], round_number=10, delta=1.96)
    assert theta == approx(-0.737079, abs=1e-6)
    assert equations.base_accuracy([0.6, 0.8], round_number=1, delta=1.96) == approx(0.7)


def test_8_confidence():
    # 1.5 · 0.5 · e^−0.6
    ratio = equations.capability(accuracy=0.9, base=0.6)
    assert equations.confidence(capability=ratio, cosine=0.5, gap=3, decay=0.2) == approx(0.411609)


@pytest.mark.parametrize(
    ("capability", "gammas", "expected"),
    # 30/5 · 0.5 · 1/1.2
    [(1.5, (1, 1, 1), 2.5), (1.5, (2, 1, 1), 5), (1.5, (1, 1, 2), 5), (0.9, (1, 1, 1), 0)],
)
def test_9_contribution(capability, gammas, expected):
    found = equations.contribution(
        benefit=30, cost=5, capability=capability, gap=1, decay=0.2, gammas=gammas
    )
    assert found == approx(expected)


@pytest.mark.parametrize(("phi", "expected"), [(0, 7), (2 * math.log(3), 9), (1e9, 11), (-1e9, 3)])
def test_10_price_rises_with_contribution(phi, expected):
    assert equations.price(phi, server_cost=12, cohort=4, spread=8, kappa=0.5) == approx(expected)


def test_11_is_minus_the_true_slope_of_10():
    phi, terms = 2 * math.log(3), {"spread": 8, "kappa": 0.5}
    # −0.5 · 8 · (1/3) / (4/3)²
    assert equations.printed_slope(phi, **terms) == approx(-0.75)
    low, high = (equations.price(phi + h, server_cost=0, cohort=1, **terms) for h in (-1e-5, 1e-5))
    assert (high - low) / 2e-5 == approx(0.75)


def test_12_and_13_break_even():
    cost = Participation(compute_cost=0.002, link_cost=3).cost(size=1000, effort=1, figures={})
    assert utility(value=100, gain=0.12, cost=cost, price=4) == approx(3)
    assert utility(value=100, gain=0.12, cost=cost, price=7) == approx(0)


def test_what_the_equations_leave_undefined():
    assert equations.capability(accuracy=0.5, base=-0.17) == approx(50)
    assert equations.price(0, server_cost=12, cohort=0, spread=8, kappa=0.5) == 4
    assert equations.contribution(benefit=1, cost=0, capability=2, gap=1, decay=0.2) == 0


def update(direction, accuracy=0.8, gain=0.3):
    claims = {"accuracy": accuracy, "loss-gain": gain}
    return Update(vector=np.array([float(direction)]), norm=1.0, claims=claims)


def play(paper, number, updates):
    """Play a round, and return what was done with silo c and whether it ends suspended."""
    admissions = paper.screen(number, list(SILOS.values()), RNG)
    live, audits = (
        {name: one for name, one in updates.items() if admissions[name].action is action}
        for action in (Action.SERVE, Action.AUDIT)
    )
    assessed = paper.review(Evidence(round=number, silos=SILOS, live=live, audits=audits), RNG)
    return admissions["c"].action.value, assessed["c"].suspended


def test_the_ladder_and_the_way_back():
    paper = Paper(delta=0, prescreening=False, retry_every=2)
    against = {"a": update(1), "b": update(1), "c": update(-1)}
    assert [play(paper, number, against) for number in range(1, 8)] == [
        ("serve", False),
        ("bar", False),
        ("serve", False),
        ("bar", True),
        ("bar", True),
        ("audit", True),
        ("bar", True),
    ]
    improved = against | {"c": update(1, accuracy=0.9)}
    assert play(paper, 8, improved) == ("audit", False)
    assert [play(paper, number, improved) for number in (9, 10)] == [("serve", False)] * 2


@pytest.mark.parametrize(("prescreening", "action"), [(True, "bar"), (False, "serve")])
def test_an_accuracy_under_the_base_is_rejected(prescreening, action):
    paper = Paper(delta=0.1, prescreening=prescreening)
    updates = {"a": update(1), "b": update(1), "c": update(1, accuracy=0.5)}
    play(paper, 1, updates)
    assert play(paper, 2, updates) == (action, False)


def test_a_round_is_priced_from_the_claims_and_the_last_payments():
    paper = Paper(delta=0)
    play(paper, 1, {"a": update(1, 0.9), "b": update(1, 0.3), "c": update(1, 0.6)})
    bought = {
        name: {"contribution": phi, "server_cost": 0, "cohort": 2, "spread": 16}
        for name, phi in (("a", 0), ("b", 1e9))
    }
    paper.review(Evidence(round=2, silos=SILOS, live={"a": update(1, 0.9)}, bought=bought), RNG)
    paper.settle(np.zeros(1), 300)
    figures = paper.quote(4, [SILOS["a"]], RNG)["a"].figures
    assert figures == approx({"contribution": 2.5, "server_cost": 3, "cohort": 1, "spread": 8})
    # 3 + 8 / (1 + e^−1.25)
    assert paper.price(figures) == 922


def test_an_empty_cohort_keeps_the_base_and_absurd_claims_stay_finite():
    paper = Paper(delta=0)
    play(paper, 1, dict.fromkeys("abc", update(1, accuracy=1e308, gain=1e308)))
    play(paper, 2, {})
    assert paper.state.base == 1
    assert paper.price(paper.quote(3, [SILOS["a"]], RNG)["a"].figures) == 900
