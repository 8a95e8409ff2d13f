import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fmfl_flower.errors import FmflError
from fmfl_flower.simulation.cohort import cast
from fmfl_flower.simulation.partition import dirichlet, stratified_order

LABELS = np.arange(1500) % 10


def share_out(labels, silos, alpha, seed=0):
    return dirichlet(labels, silos=silos, alpha=alpha, rng=np.random.default_rng(seed))


@given(
    silos=st.integers(1, 750),
    alpha=st.sampled_from([1e-4, 0.01, 0.3, 1e6]),
    seed=st.integers(0, 99),
)
def test_every_row_goes_to_one_silo_and_every_silo_gets_some(silos, alpha, seed):
    shares = share_out(LABELS, silos, alpha, seed)
    assert len(shares) == silos
    assert min(map(len, shares)) >= min(10, len(LABELS) // silos)
    assert np.array_equal(np.sort(np.concatenate(shares)), np.arange(len(LABELS)))


def test_a_lower_alpha_gives_each_class_to_fewer_silos():
    def largest_share(alpha):
        counts = [np.bincount(LABELS[rows], minlength=10) for rows in share_out(LABELS, 10, alpha)]
        return np.mean(np.max(counts, axis=0) / 150)

    assert largest_share(0.01) > 0.85
    assert largest_share(1000) < 0.2


def test_too_many_silos_are_refused_with_the_most_that_would_do():
    with pytest.raises(FmflError, match="silos=750 or fewer"):
        share_out(LABELS, 751, 0.3)


def test_a_sample_keeps_the_classes_in_proportion():
    labels = np.repeat([0, 1, 2], [700, 200, 100])
    sample = stratified_order(labels, np.random.default_rng(0))[:50]
    assert np.bincount(labels[sample]).tolist() == [35, 10, 5]


@pytest.mark.parametrize(
    ("shares", "silos", "expected"),
    [
        ({"hoarder": 0.3, "periodic": 0.2}, 50, {"hoarder": 15, "periodic": 10, "honest": 25}),
        ({"hoarder": 0.3, "periodic": 0.2}, 8, {"hoarder": 2, "periodic": 2, "honest": 4}),
        ({"noise": 0.1}, 8, {"noise": 1, "honest": 7}),
        ({"echo": 0.5, "noise": 0.5}, 3, {"echo": 2, "noise": 1}),
        ({"echo": 0.375}, 2, {"honest": 2}),
        ({"echo": 0.0}, 2, {"honest": 2}),
    ],
)
def test_shares_of_cheaters_become_the_nearest_whole_numbers(shares, silos, expected):
    behaviours = cast(shares, silos)
    assert {name: behaviours.count(name) for name in behaviours} == expected
