"""The arithmetic of bills by value, and the terms that set it."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from fmfl_flower.mechanism.settlement import Stake, Tariff
from fmfl_flower.mechanism.verified import Verified

amounts = st.integers(0, 10**13)
tariffs = st.builds(
    Tariff,
    list_price=amounts,
    operator_cost=amounts,
    kappa=st.floats(0.01, 20),
    decimals=st.integers(0, 4),
)
credits = st.floats(0, 100).map(lambda credit: round(credit, 6))
members = st.lists(st.tuples(st.floats(0, 1), credits), min_size=1, max_size=12)


def bills(tariff, members):
    """Return the net bills of members, each given as its progress and credit, and the totals."""
    stakes = {f"{n:02}": Stake(tariff.charge(p), credit) for n, (p, credit) in enumerate(members)}
    pool, portions = tariff.settle(stakes)
    return [stakes[n].charge - part.discount - part.refund for n, part in portions.items()], pool


def test_a_settlement_worked_out_by_hand():
    # With κ = ln 3 a contribution of 1 pays half its charge, and one of 2 a fifth.
    tariff = Tariff(list_price=1000, operator_cost=400, kappa=math.log(3), decimals=2)
    nets, pool = bills(tariff, [(1, 4), (1, 2), (0.5, 0)])
    # Two contributors have 4/3 and 2/3: the rates are 2/(1 + 3^(4/3)) and 2/(1 + 3^(2/3)).
    assert pool.prices == 375 + 649 + 500
    assert nets == [375 - 749, 649 - 375, 500]


@given(tariffs, members)
@settings(max_examples=200)
def test_no_bill_exceeds_the_list_price_and_bills_sum_to_the_cost_or_fall_short(tariff, members):
    nets, pool = bills(tariff, members)
    for net, (progress, _) in zip(nets, members, strict=True):
        assert net <= tariff.charge(progress) <= tariff.list_price
    assert sum(nets) == min(tariff.operator_cost, pool.prices)


@given(tariffs, st.floats(0, 1), st.lists(credits, min_size=2, max_size=12))
def test_for_the_same_model_more_credit_never_costs_more(tariff, progress, credits):
    nets, _ = bills(tariff, [(progress, credit) for credit in sorted(credits)])
    assert all(later <= net + 1 for n, net in enumerate(nets) for later in nets[n:])


@given(tariffs, st.floats(0, 1), st.integers(1, 30))
def test_like_members_pay_no_more_than_the_average_that_they_were_quoted(tariff, progress, count):
    nets, _ = bills(tariff, [(progress, 1.0)] * count)
    assert max(nets) <= tariff.average_bill(count) and max(nets) - min(nets) <= 1


@given(st.integers(3, 20), st.floats(0.7, 1))
def test_a_member_that_gives_far_more_than_the_rest_is_paid(others, progress):
    tariff = Verified(list_price=1000).tariff
    nets, _ = bills(tariff, [(progress, 10.0), *[(progress, 1.0)] * others])
    assert nets[0] < 0 < min(nets[1:])


@pytest.mark.parametrize(("currency", "minor"), [("EUR", 500_00), ("JPY", 500), ("KWD", 500_000)])
def test_amounts_count_in_the_currencys_own_minor_unit(currency, minor):
    assert Verified(list_price=500, currency=currency).tariff.list_price == minor


@pytest.mark.parametrize(
    ("terms", "complaint"),
    [
        ({"list_price": 9.5, "currency": "JPY"}, "JPY has 0 decimals"),
        ({"list_price": 100, "p_max": 5}, "p_max sets a price per round"),
        ({"operator_cost": -1}, "greater than or equal to 0"),
        ({"list_price": math.inf}, "finite"),
    ],
)
def test_terms_that_cannot_be_billed_are_refused(terms, complaint):
    with pytest.raises(ValidationError, match=complaint):
        Verified(**terms)
