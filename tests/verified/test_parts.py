"""The default mechanism's parts, on answers known by hand."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from fmfl_flower.federation.models import Layout
from fmfl_flower.federation.validation import Validation, ValidationReferee
from fmfl_flower.mechanism.participation import Forecast, Participation, utility
from fmfl_flower.mechanism.verified import Verified, standing
from fmfl_flower.mechanism.verified.benefit import marginal_benefits
from fmfl_flower.mechanism.verified.dossier import Dossier
from fmfl_flower.mechanism.verified.pricing import cost_share, price
from fmfl_flower.mechanism.verified.sketches import LENGTH, cosine, sketch


def test_the_price_is_halfway_up_where_kappa_times_contribution_is_log_three():
    assert price(math.log(3) / 0.5, p_min=2, p_max=10, kappa=0.5, share=1) == pytest.approx(7)
    assert price(0, p_min=2, p_max=10, kappa=0.5, share=1) == 11


@given(st.floats(-1e300, 1e300), st.floats(0, 1e300), st.floats(1e-3, 100))
def test_more_contribution_never_costs_more_and_stays_within_bounds(low, more, kappa):
    terms = {"p_min": 1, "p_max": 20, "kappa": kappa, "share": 2}
    assert 3 <= price(low + more, **terms) <= price(low, **terms) <= 22


def test_the_cost_share_is_rounded_down_capped_and_never_negative():
    assert cost_share(unrecovered=100, buyers=3, cap=2) == 0.33
    assert cost_share(unrecovered=10_000, buyers=3, cap=2) == 2
    assert cost_share(unrecovered=-5, buyers=3, cap=2) == 0


def test_price_bounds_in_the_wrong_order_are_refused():
    with pytest.raises(ValidationError, match="above p_max"):
        Verified(p_min=5, p_max=4)


def test_equations_12_and_13_by_hand():
    silo = Participation(compute_cost=0.002, link_cost=3)
    assert silo.cost(size=1000, effort=1, figures={}) == 5
    assert utility(value=100, gain=0.1, cost=5, price=4) == 1


@given(st.floats(1e-3, 1e3))
def test_the_forecast_does_not_depend_on_the_scale_of_the_loss(scale):
    forecast = Forecast()
    for number, loss in enumerate([2.0, 1.0, 1.5], 1):
        forecast.observe(scale * loss, number)
    assert forecast.gain == pytest.approx(0.9 * (0.9 * 0.05 + 0.1 * 0.5))


@pytest.mark.parametrize("gradient", [None, lambda model: model["w"] - [4, 0]])
def test_benefit_is_the_slope_at_the_mean_update(gradient):
    model = {"w": np.zeros(2)}
    validation = Validation(loss=lambda m: np.sum((m["w"] - [4, 0]) ** 2) / 2, gradient=gradient)
    referee = ValidationReferee(validation, model, Layout(model), present=lambda m: m)
    # The mean is (1, 0), where the loss falls by 3 for each unit along the first axis.
    benefits = marginal_benefits(referee, [np.array([2.0, 0]), np.array([0.0, 0])])
    assert benefits == pytest.approx([3, -3])


def test_a_sketch_keeps_cosines_at_a_fixed_length():
    first, other = np.random.default_rng(0).normal(1, 1, (2, 300_000)).astype(np.float32)
    assert sketch(first, 1).shape == (LENGTH,)
    assert cosine(sketch(first, 1), sketch(other, 1)) == pytest.approx(0.5, abs=0.08)


def test_the_way_back_takes_passes_in_a_row_and_doubles_with_each_relapse():
    dossier, out = Dossier(), []
    for results in ("ynyy", "yyyy"):
        standing.suspend(dossier, "short", 1)
        for result in results:
            standing.note_retry(dossier, passed=result == "y", round_number=2)
            out.append(dossier.suspension is not None)
    assert out == [True, True, True, False] * 2
