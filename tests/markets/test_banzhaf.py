import numpy as np
import pytest
from pytest import approx

from fmfl_flower.errors import FmflError
from fmfl_flower.mechanism import banzhaf
from fmfl_flower.mechanism.auction.valuation import linear_values, update_game, value_round


def voting(weights, quota):
    return lambda coalition: float(np.dot(coalition, weights) >= quota)


@pytest.mark.parametrize(
    ("game", "expected"),
    [
        (voting([4, 3, 2, 1], 6), [5 / 8, 3 / 8, 3 / 8, 1 / 8]),
        # The European Council of 1958, in which Luxembourg's vote never mattered.
        (voting([4, 4, 4, 2, 2, 1], 12), np.array([10, 10, 10, 6, 6, 0]) / 32),
        (lambda gloves: min(gloves[:2].sum(), gloves[2]), [1 / 4, 1 / 4, 3 / 4]),
        (lambda coalition: 7 + coalition @ [2, -1, 0], [2, -1, 0]),
    ],
)
def test_exact_values_of_known_games(game, expected):
    assert banzhaf.exact(game, len(expected)) == approx(expected)


def test_sampling_is_exact_on_a_quadratic_game_and_keeps_to_its_budget():
    weights, calls = np.linspace(-1, 2, 30), []

    def game(coalition):
        calls.append(coalition)
        return (coalition @ weights) ** 2

    values, errors = banzhaf.sampled(game, 30, evaluations=120, rng=np.random.default_rng(0))
    assert values == approx(weights * weights.sum())
    assert errors == approx(0, abs=1e-8)
    assert len(calls) == 120


def test_the_error_bars_cover_the_truth_without_being_loose():
    game = voting(np.arange(1, 13), 40)
    truth = banzhaf.exact(game, 12)
    runs = [
        banzhaf.sampled(game, 12, evaluations=192, rng=np.random.default_rng(seed))
        for seed in range(100)
    ]
    misses = np.array([abs(values - truth) / errors for values, errors in runs])
    assert 0.93 <= (misses < 1.96).mean() <= 0.98


def test_impossible_budgets_are_refused():
    with pytest.raises(FmflError, match="sample them"):
        banzhaf.exact(sum, 40)
    with pytest.raises(FmflError, match="160 evaluations"):
        banzhaf.sampled(sum, 40, evaluations=100, rng=np.random.default_rng(0))


class Bowl:
    """A referee whose loss is ‖step − bottom‖²."""

    def __init__(self, bottom, *, differentiable):
        self.bottom, self.differentiable, self.calls = np.array(bottom), differentiable, 0

    def loss(self, step=0):
        self.calls += 1
        return float(((step - self.bottom) ** 2).sum())

    def gradient(self, step):
        return 2 * (step - self.bottom) if self.differentiable else None


@pytest.mark.parametrize("valuation", ["linear", "sampled", "exact"])
def test_every_valuation_of_a_round_worked_out_by_hand(valuation):
    # The updates move the model by 1, 2 and −1 toward a bottom at 3: φ = 2·u·(3 − 1).
    updates = [np.array([3.0]), np.array([6.0]), np.array([-3.0])]
    referee = Bowl([3], differentiable=True)
    estimate, gain = value_round(referee, updates, valuation, np.random.default_rng(0))
    assert estimate.values == approx([4, 8, -4])
    assert gain == approx(8)


def test_without_a_gradient_the_linear_estimate_takes_a_pass_a_silo():
    rng = np.random.default_rng(0)
    referee, updates = Bowl(np.ones(5), differentiable=False), list(rng.normal(0.5, 1, (10, 5)))
    estimate = linear_values(referee, updates)
    assert referee.calls <= 11
    assert estimate == approx(banzhaf.exact(update_game(referee, updates), 10), abs=0.03)
