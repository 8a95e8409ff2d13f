import numpy as np
import pytest
import torch
from flwr.clientapp import ClientApp
from hypothesis import given
from hypothesis import strategies as st

from fmfl_flower.app.scaffold import ControlVariates
from fmfl_flower.app.server_optimiser import server_optimiser
from fmfl_flower.app.stash import Stash
from fmfl_flower.settings.model import ServerSettings
from fmfl_flower.simulation.grid import LocalGrid

UPDATES = np.random.default_rng(0).normal(size=(6, 5)).astype(np.float32)


def test_momentum_is_torchs_nesterov_on_the_mean_update():
    ours = server_optimiser(ServerSettings(optimiser="momentum", rate=0.5, momentum=0.7))
    adapter, weights = np.zeros(5, np.float32), torch.zeros(5)
    theirs = torch.optim.SGD([weights], lr=0.5, momentum=0.7, nesterov=True)
    for number, update in enumerate(UPDATES, start=1):
        adapter = ours.step(adapter, adapter + update, number)
        weights.grad = -torch.from_numpy(update)
        theirs.step()
    np.testing.assert_allclose(adapter, weights, atol=1e-5)


@pytest.mark.parametrize("name", ["momentum", "adam"])
def test_an_optimiser_goes_on_from_its_saved_state(name, tmp_path):
    LocalGrid(ClientApp(), [])  # Flower makes no message outside a run

    def run(*, restart, restore):
        settings = ServerSettings(optimiser=name, rate=0.1)
        optimiser, adapter = server_optimiser(settings), np.zeros(5, np.float32)
        for number, update in enumerate(UPDATES, start=1):
            adapter = optimiser.step(adapter, adapter + update, number)
            if restart:
                Stash(tmp_path).save(number, {"optimiser": optimiser.state})
                optimiser = server_optimiser(settings)
            if restore:
                optimiser.state = Stash(tmp_path).load(number)["optimiser"]
        return adapter.tolist()

    unbroken = run(restart=False, restore=False)
    assert run(restart=True, restore=True) == unbroken != run(restart=True, restore=False)


@given(st.lists(st.sets(st.sampled_from("abc")), min_size=1, max_size=8))
def test_scaffolds_variates_stay_in_step_whichever_replies_are_dropped(heard_in_each_round):
    """Each silo has a constant gradient, which its variate must equal once it has been heard."""
    gradients, variates, heard = dict(zip("abc", UPDATES, strict=False)), ControlVariates(), set()
    for replies in heard_in_each_round:
        corrections = variates.corrections(list("abc"), population=3, size=5)
        np.testing.assert_allclose(sum(corrections.values()), 0, atol=1e-5)
        for silo in replies:
            update = -4 * 0.1 * (gradients[silo] + corrections[silo])
            variates.learn(silo, update, steps=4, rate=0.1)
        heard |= replies
        assert variates.state.keys() == heard
        for silo in heard:
            np.testing.assert_allclose(variates.state[silo], gradients[silo], atol=1e-5)
