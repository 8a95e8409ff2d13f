import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from fmfl_flower.ledger.records import Event
from fmfl_flower.mechanism.game import solve
from fmfl_flower.mechanism.verified.pricing import price

HALF = np.log(3)  # at κ = 1 this contribution takes off half of the spread


def test_bounds_worked_out_by_hand():
    found = solve(
        surpluses=np.array([10.0, 7.0, 1.0]),
        contributions=np.array([0, HALF, 0]),
        kappa=1,
        ceiling=100,
        server_cost=2,
    )
    assert (found.p_min, found.p_max, found.utility) == approx((4, 10, 15))
    assert found.joins.tolist() == [True, True, False]


@given(
    st.lists(st.tuples(st.floats(-5, 40), st.floats(0, 12)), min_size=1, max_size=8),
    st.floats(0, 3),
    st.floats(0, 0.8),
    st.floats(0, 2),
)
def test_no_bounds_on_a_fine_grid_do_better(silos, floor, discount, share):
    surpluses, contributions = np.array(silos).T
    terms = {"kappa": 0.5, "share": share}
    found = solve(
        surpluses=surpluses,
        contributions=contributions,
        floor=floor,
        ceiling=30,
        discount=discount,
        **terms,
    )

    def revenue(p_min, p_max):
        prices = [price(phi, p_min=p_min, p_max=p_max, **terms) for phi in contributions]
        return sum(p * (p <= most + 1e-8) for p, most in zip(prices, surpluses, strict=True))

    p_min, p_max = np.meshgrid(np.linspace(floor, 30, 300), np.linspace(0, 30, 300))
    allowed = p_min <= (1 - discount) * p_max
    assert revenue(p_min[allowed], p_max[allowed]).max() <= found.utility + 1e-5
    assert revenue(found.p_min, found.p_max) == approx(found.utility, abs=1e-6)
    assert floor - 1e-8 <= found.p_min <= (1 - discount) * found.p_max + 1e-8
    assert found.p_max <= 30


def test_solved_bounds_earn_more_than_fixed_ones_and_follow_the_gains_down(simulate):
    common = ["rounds=16", "participation.value=[1500, 3000]", "cheaters.lazy=0"]
    solved, fixed = simulate("stackelberg", *common), simulate("verified", *common)
    assert sum(one.revenue for one in solved.rounds) > 2 * sum(one.revenue for one in fixed.rounds)
    offers = [line.offer for line in solved.lines(lambda behaviour: True) if line.offer]
    ceilings = [offer.figures["p_max"] for offer in offers]
    assert ceilings[-1] < max(ceilings) <= 100
    assert sum(line.event is Event.SERVED for line in solved.rounds[-1].lines) >= 4
