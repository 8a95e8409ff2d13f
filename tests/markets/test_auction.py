import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from fmfl_flower.mechanism.auction import Auction, CompleteAuction
from fmfl_flower.mechanism.auction.contracts import cost, efficient_contract, screening_contract
from fmfl_flower.mechanism.evidence import Evidence, Silo, Update

efficiencies = st.floats(0, 1)
worths = st.floats(0.1, 100)


def quotes(mechanism, reports, round_number=3):
    silos = [Silo(name=str(n), declared={"efficiency": r}) for n, r in enumerate(reports)]
    return mechanism.quote(round_number, silos, np.random.default_rng(0))


def gain(mechanism, truth, reports):
    """Return what silo 0 gains."""
    won = quotes(mechanism, reports).get("0")
    if won is None:
        return 0
    return mechanism.reward(won.figures) - cost(output=won.figures["output"], efficiency=truth)


@pytest.mark.parametrize(
    ("efficiency", "rival", "output", "reward"),
    [
        (0, 0, 0.16667, 0.02778),
        (0.5, 0, 0.66667, 0.28704),
        (1, 0, 1.5, 0.99074),
        (0.8, 0, 1.12667, 0.64170),
        (0.8, 0.5, 1.12667, 0.57689),
    ],
)
def test_known_contracts(efficiency, rival, output, reward):
    found = screening_contract(efficiency, worth=1, rival=rival)
    assert found == approx((output, reward), abs=1e-5)


@pytest.mark.parametrize(
    ("contract", "expected"), [(efficient_contract, 1 / 2), (screening_contract, 13 / 36)]
)
def test_the_servers_expected_utility(contract, expected):
    offers = [contract(efficiency, worth=2) for efficiency in (np.arange(1000) + 0.5) / 1000]
    assert np.mean([2 * output - reward for output, reward in offers]) == approx(4 * expected)


@given(efficiencies, worths)
def test_output_is_distorted_downward_except_at_the_top(efficiency, worth):
    screened, efficient = (
        contract(efficiency, worth=worth) for contract in (screening_contract, efficient_contract)
    )
    assert screened.output / efficient.output == approx((1 + 2 * efficiency) / 3)
    top = screening_contract(1, worth=worth).output
    assert top == approx(efficient_contract(1, worth=worth).output)


@pytest.mark.parametrize("select", ["type", "reputation"])
@given(efficiencies, st.lists(efficiencies, max_size=6), st.integers(1, 4), worths)
def test_the_truth_is_the_best_report_and_never_a_loss(select, truth, others, winners, worth):
    auction = Auction(select=select, winners=winners, worth=worth)
    honest = gain(auction, truth, [truth, *others])
    assert honest >= -1e-9
    for lie in [-5, *np.linspace(0, 1, 11), *(other + 1e-3 for other in others), 5]:
        assert gain(auction, truth, [lie, *others]) <= honest + 1e-9


def test_overbidding_to_win_loses_money():
    assert gain(Auction(winners=1, worth=1), 0.4, [0.51, 0.5]) == approx(-0.02574, abs=1e-5)


@pytest.mark.parametrize("kind", [Auction, CompleteAuction])
@given(st.lists(efficiencies, min_size=1, max_size=6), worths, st.floats(0, 0.5))
def test_a_winner_breaks_even_when_the_stated_risk_comes_true(kind, reports, worth, risk):
    auction = kind(winners=2, worth=worth, risk=risk)
    for name, quote in quotes(auction, reports).items():
        spent = cost(output=quote.figures["output"], efficiency=reports[int(name)])
        assert (1 - risk) * -auction.on_delivery(quote.figures) / 100 >= spent - 1e-9
        assert 0 < quote.effort <= 1 + 1e-12


def test_before_any_bid_the_winners_get_a_real_job_that_every_type_can_afford():
    auction, silos = Auction(winners=1, risk=0), [Silo(name="a"), Silo(name="b")]
    [opening] = auction.quote(2, silos, np.random.default_rng(0)).values()
    assert (opening.effort, auction.on_delivery(opening.figures)) == approx((2 / 3, -10_000))
    [later] = auction.quote(3, silos, np.random.default_rng(0)).values()
    assert (later.effort, auction.on_delivery(later.figures)) == approx((1 / 9, -278))


def test_reputation_picks_the_winners_and_a_newcomer_is_tried():
    auction = Auction(select="reputation", winners=2)
    auction.state.standings.earlier = {"0": 0.1, "1": 0.9, "2": -0.5}
    assert quotes(auction, [1, 0, 1, 0]).keys() == {"1", "3"}


def review(auction, norms, *, sizes=None, outputs=None, round_number=3):
    names = [str(n) for n in range(len(norms))]
    evidence = Evidence(
        round=round_number,
        silos={n: Silo(name=n, weight=sizes[int(n)] if sizes else 10) for n in names},
        live={n: Update(vector=np.array([norms[int(n)]]), norm=norms[int(n)]) for n in names},
        bought={n: {"output": outputs[int(n)] if outputs else 15} for n in names},
    )
    return list(auction.review(evidence, np.random.default_rng(0)).values())


def test_a_shortfall_is_unpaid_only_past_the_tolerance():
    assessed = review(Auction(tolerance=0.4), [1, 1, 1, 30, 0.61, 0.5, 0])
    assert [one.delivered for one in assessed] == approx([1, 1, 1, 1, 1, 0.25, 0])
    assert [one.scale for one in assessed] == approx([1, 1, 1, 0.1, 1, 1, 0])
    assert "delivered 50%" in assessed[5].reason


def test_a_copy_of_its_own_work_or_of_the_models_step_is_unpaid():
    auction = Auction()
    review(auction, [1, 1, 1])
    auction.settle(np.array([0.9]), 0)
    assert [one.delivered for one in review(auction, [1, 0.9, 1.1])] == [0, 0, 1]


def test_a_small_contract_asks_for_a_short_update():
    assessed = review(Auction(), [1, 1, 0.2, 0.2, 1], outputs=[15, 15, 15 / 9, 15, 15])
    assert [one.delivered for one in assessed] == approx([1, 1, 1, 0.04, 1])


@pytest.mark.parametrize(("first_norms", "paid"), [([1, 3, 9, 27], 1), ([9, 9, 9, 9], 1 / 81)])
def test_a_small_silo_is_excused_only_where_length_follows_size(first_norms, paid):
    auction, sizes = Auction(), [10, 40, 160, 640]
    review(auction, first_norms, sizes=sizes, round_number=1)
    assert review(auction, [2, *(2 * n for n in first_norms[1:])], sizes=sizes)[
        0
    ].delivered == approx(paid)


def test_a_winner_that_fails_cannot_block_a_place():
    auction = Auction(winners=1)
    review(auction, [0])
    assert [set(quotes(auction, [1, 0.5], number)) for number in (6, 7)] == [{"1"}, {"0"}]
    review(auction, [0], round_number=7)
    assert [set(quotes(auction, [1, 0.5], number)) for number in (12, 13)] == [{"1"}, {"0"}]
