from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from fmfl_flower.mechanism.auction import Auction
from fmfl_flower.mechanism.baselines.contract import Contract, ContractTerms, Group
from fmfl_flower.mechanism.baselines.fixed_job import PriceFirst, RandomizedAuction
from fmfl_flower.mechanism.baselines.public_goods import PublicGoods, PublicGoodsTerms, transfers
from fmfl_flower.mechanism.baselines.repeated_game import DataGame, RepeatedGame
from fmfl_flower.mechanism.evidence import Evidence, Silo, Update

BIDS = {"a": 0.2, "b": 0.5, "c": 0.8, "d": 1.0}
bid_tables = st.dictionaries(st.sampled_from("abcdef"), st.floats(0, 1), min_size=2)


def rng(seed=0):
    return np.random.default_rng(seed)


def silos(size=1000, **columns):
    rows = zip(*columns.values(), strict=True)
    return [
        Silo(name=f"{n:02}", size=size, declared=dict(zip(columns, row, strict=True)))
        for n, row in enumerate(rows)
    ]


def data_game(values, size):
    values = np.array(values, float)
    return DataGame(values=values, costs=0 * values + 0.0015, sizes=0 * values + size, rounds=100)


def test_repeated_game_known_answers():
    game = data_game([100, 400, 900, 2000], 300)
    assert game.wanted == approx([223.1, 562.3, 965.5, 1644.1], abs=0.05)
    assert game.equilibrium() == approx([0, 0, 300, 300])
    assert game.cooperation(0.9) == approx([0, 0, 300, 300])
    assert data_game([300, 400, 900, 2000], 300).cooperation(0.9) == approx([116, 116, 300, 300])
    partial = data_game([100, 400, 900, 2000], 500).equilibrium()
    assert partial == approx([0, 0, 465.49, 500], abs=0.005)


@given(
    st.lists(st.floats(1, 5000), min_size=1, max_size=6), st.integers(1, 900), st.floats(0, 0.99)
)
def test_nobody_leaves_the_equilibrium_and_cooperation_costs_nobody(values, size, patience):
    game = data_game(values, size)
    alone, together = game.equilibrium(), game.cooperation(patience)
    burdens = game.burdens(alone, alone.sum() - alone)
    deviations = np.linspace(0, size, 50)[:, None]
    assert (game.burdens(deviations, alone.sum() - alone) >= burdens - 1e-9).all()
    assert (game.burdens(together, together.sum() - together) <= burdens + 1e-9).all()


@pytest.mark.parametrize(("norm", "examples"), [(0.5, 116), (0.1, 0)])
def test_a_shortfall_ends_cooperation(norm, examples):
    game, members = RepeatedGame(), silos(300, value=[300, 400, 900, 2000])
    bought = {name: quote.figures for name, quote in game.quote(2, members, rng()).items()}
    norms = zip(bought, [norm, 0.5, 1, 1], strict=True)
    live = {name: Update(vector=np.ones(1), norm=length) for name, length in norms}
    register = {silo.name: silo for silo in members}
    game.review(Evidence(round=2, silos=register, live=live, bought=bought), rng())
    assert game.quote(4, members, rng())["01"].effort == approx(examples / 300)


def test_public_goods_known_answers():
    market = PublicGoods(epsilon_0=1, epsilon_1=1)
    members = silos(value=[10, 30, 60], link_cost=[0.5, 0.3, 0.2], compute_cost=[0, 0, 0])
    assert market.terms.best_rounds(value=100, cost=1) == 9
    assert market.terms.welfare(9, value=100, cost=1) == approx(81)
    prices = [market.price(quote.figures) for quote in market.quote(9, members, rng()).values()]
    assert prices == [-40, 0, 40]  # 3.6, 0 and −3.6 received over nine rounds
    assert not market.conclusion()
    assert market.quote(10, members, rng()) == {}
    assert "9 rounds" in market.conclusion()


@given(
    st.lists(st.tuples(st.floats(1, 1000), st.floats(0.1, 10)), min_size=1, max_size=8),
    st.integers(0, 60),
)
def test_transfers_balance_and_every_silo_likes_the_chosen_rounds_best(members, cap):
    values, costs = np.array(members).T
    terms = PublicGoodsTerms(most_rounds=cap)
    fair = costs - costs.sum() * values / values.sum()
    posted = transfers(values=values, costs=costs)
    assert sum(posted) == 0
    assert posted == approx(100 * fair, abs=1)
    chosen = terms.best_rounds(value=values.sum(), cost=costs.sum())
    for value, net_cost in zip(values, costs - fair, strict=True):
        payoffs = [terms.welfare(rounds, value=value, cost=net_cost) for rounds in range(cap + 1)]
        assert payoffs[chosen] == approx(max(payoffs), abs=1e-6)
        assert payoffs[chosen] >= -1e-9


def test_contract_known_answers():
    types = [(0.01, 4), (0.02, 1), (0.04, 2)]
    groups = [Group(cost=cost, time=time, sizes=[1000] * 5) for cost, time in types]
    contract = Contract(weight=1000, bands=3)
    assert list(map(contract.terms.index, groups)) == approx([53.92, 21.05, 37.54], abs=0.005)
    costs, times = np.repeat(types, 5, axis=0).T
    hired = contract.quote(
        2, silos(compute_cost=costs, round_time=times, link_cost=[0] * 15), rng()
    )
    assert list(hired) == ["05", "06", "07", "08", "09"]
    assert hired["05"].figures["examples"] == approx(36.84, abs=0.005)
    assert contract.on_delivery(hired["05"].figures) == -74  # its cost of 0.7368, rounded up


def test_a_contract_asks_for_no_more_than_a_silo_holds():
    terms, group = ContractTerms(weight=1000), Group(cost=0.02, time=1, sizes=[20] * 5)
    assert terms.examples(group) == [20] * 5
    assert terms.index(group) == approx(1000 * (1 / 100 + 1 / 100) + 0.02 * 100)


@given(st.lists(st.tuples(st.floats(0.001, 0.1), st.floats(0.5, 8)), min_size=1, max_size=6))
def test_no_other_type_gains_by_signing(types):
    groups = [Group(cost=cost, time=time, sizes=[1e9]) for cost, time in types]
    hired = min(groups, key=ContractTerms(weight=1000).index)
    for other in groups:
        assert other.time > hired.time or other.cost >= hired.cost * (1 - 1e-9)


def server_utility(market, bids, seed=0):
    return sum(c["output"] - market.reward(c) for c in market.award(bids, rng(seed)).values())


@pytest.mark.parametrize(
    ("market", "expected"),
    [
        (PriceFirst(worth=1, winners=2), 1.28205),
        (PriceFirst(worth=1, winners=2, truthful=True), 1),
        (Auction(worth=1, winners=2), 1.12385),
    ],
)
def test_the_servers_utility_on_known_bids(market, expected):
    assert server_utility(market, BIDS) == approx(expected, abs=1e-5)


def test_the_lottery_draws_every_pair_alike():
    market = RandomizedAuction(worth=1, winners=2)
    utilities = [server_utility(market, BIDS, seed) for seed in range(2000)]
    assert (min(utilities), max(utilities)) == approx((0.78571, 1.28205), abs=1e-5)
    assert np.mean(utilities) == approx(1.03388, abs=0.01)


@given(bid_tables, st.integers(1, 2))
def test_no_other_winners_cost_less_than_price_firsts(bids, winners):
    best = server_utility(PriceFirst(worth=1, winners=winners), bids)
    teams = combinations(bids.values(), winners)
    assert best == approx(max(sum(1 - 1 / (1 + 2 * bid) for bid in team) for team in teams))


@given(bid_tables, st.integers(0, 99))
def test_the_lottery_ignores_bids_and_never_beats_price_first(bids, seed):
    lottery = RandomizedAuction(worth=1, winners=2)
    others = dict.fromkeys(bids, 0.5)
    assert lottery.award(bids, rng(seed)).keys() == lottery.award(others, rng(seed)).keys()
    cheapest = server_utility(PriceFirst(worth=1, winners=2), bids)
    assert server_utility(lottery, bids, seed) <= cheapest + 1e-9
