"""Each signal fires on the cheat that it is for, with its reason, and so does one's own."""

import numpy as np
import pytest

from benchmarks.screening.bed import Bed, Scenario
from fmfl_flower import Validation
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.reading import read_entries
from fmfl_flower.ledger.records import Reply, Status
from fmfl_flower.ledger.verify import verify
from fmfl_flower.mechanism.verified import Signal, Verified
from fmfl_flower.mechanism.verified.screening import SIGNAL_NAMES


class TurnsHarmful(Bed):
    def train(self, silo, weights, config):
        flips = silo == 0 and self.calls[0] >= 3
        trained = super().train(silo, weights, config)
        return 2 * weights - trained if flips else trained


CHEATS = {
    "empty": ("no_update", 6, "returned the model unchanged"),
    "repeat": ("replay", 10, "exact copy"),
    "hoarding": ("turns_lazy", 18, "times the norm of its first"),
    "rescaling": ("rescaler", 30, "times as much as"),
    "short": ("lazy", 12, "times the usual norm for its size"),
    "boost": ("boost", 6, "times the typical norm"),
    "noise": ("noise", 12, "unlike any first answer"),
    "labels": ("label_flip", 6, "did not teach the true labels"),
    "harm": ("honest", 16, "standard deviations below"),
    "timetable": ("periodic", 22, "comes and goes"),
}


@pytest.mark.parametrize("signal", SIGNAL_NAMES)
def test_each_signal_suspends_its_cheater_alone_and_says_why(signal):
    cheat, rounds, words = CHEATS[signal]
    scenario = Scenario(mix={cheat: 1}, rounds=rounds, dirichlet=1, validation=signal != "noise")
    bed = (TurnsHarmful if signal == "harm" else Bed)(scenario).run()
    cheater, *others = bed.rounds[-1].lines
    assert cheater.status is Status.SUSPENDED and words in cheater.reason
    assert "where 2,000 suspends" in cheater.reason
    assert signal == "timetable" or any(f"failed.{signal}" in x.figures for x in bed.lines(0))
    assert all(line.status is Status.ACTIVE for line in others)


def test_a_poisoners_updates_stay_out_of_the_model_from_its_first_strike():
    bed = Bed(Scenario(mix={"sign_flip": 1}, rounds=5, dirichlet=1)).run()
    assert Reply.AGGREGATED not in {line.reply for line in bed.lines(0)}
    assert "withheld" in bed.lines(0)[0].reason


def test_a_loss_alone_withholds_a_harmful_update_and_suspends_nobody():
    class ByLoss(Bed):
        def validation(self):
            return Validation(
                loss=lambda model: self.loss(model["0"].numpy(), self.validation_rows)
            )

    lines = ByLoss(Scenario(mix={"sign_flip": 1}, rounds=8, dirichlet=10)).run().lines(0)
    assert {(line.reply, line.status) for line in lines} == {(Reply.MEASURED, Status.ACTIVE)}


def test_without_validation_a_silo_that_may_be_lazy_or_balanced_stays_and_pays_more():
    honest, lazy = (
        Bed(Scenario(mix=mix, rounds=8, validation=False, dirichlet=0.1, seed=0)).run()
        for mix in ({}, {"lazy": 1})
    )
    assert lazy.lines(0)[-1].status is Status.ACTIVE and "counts at 50%" in lazy.lines(0)[-1].reason
    assert lazy.net_bill(0) > honest.net_bill(0) + 100


@pytest.mark.parametrize("validation", [True, False])
def test_with_exactly_half_boosting_the_honest_half_stays(validation):
    bed = Bed(Scenario(mix={"boost": 5}, rounds=15, validation=validation)).run()
    assert (bed.tally()["honest kept"], bed.tally()["ever suspended"]) == (5, 0)


class Backdoored(Bed):
    """Silo 0 writes to the weights of a pixel that is blank in every image."""

    def train(self, silo, weights, config):
        trained = super().train(silo, weights, config)
        trained[0, 0] += 0.01 * (silo == 0)
        return trained


BLANK = Signal(
    name="blank-pixel",
    meaning="it moves weights that no data can move",
    statistic=lambda update, validation: -float(np.abs(update.vector[:10]).sum()),
    margin=0.001,
)


def test_a_signal_of_ones_own_suspends_and_is_in_the_signed_terms(tmp_path):
    bed = Backdoored(Scenario(rounds=6)).run(Verified(signals=[BLANK]), out=tmp_path)
    assert [line.status for line in bed.rounds[-1].lines].count(Status.SUSPENDED) == 1
    assert BLANK.meaning in bed.lines(0)[-1].reason
    terms = next(read_entries(tmp_path)).terms
    assert terms["signals"] == [{"name": BLANK.name, "meaning": BLANK.meaning, "margin": 0.001}]
    assert terms["level"] == 0.001 and verify(tmp_path).prices_recomputed


def test_a_signal_that_falls_silent_withholds_no_further_update():
    calls = iter(range(1000))

    def at_first(update, validation):
        return BLANK.statistic(update, validation) if next(calls) < 10 else None

    once = Verified(signals=[BLANK.model_copy(update={"statistic": at_first})])
    lines = Backdoored(Scenario(rounds=2)).run(once).lines(0)
    assert [line.reply for line in lines] == [Reply.MEASURED, Reply.AGGREGATED]


@pytest.mark.parametrize(
    ("change", "words"),
    [({"name": "noise"}, "already a signal"), ({"statistic": None}, "statistic=")],
)
def test_a_signal_that_cannot_be_used_is_refused_before_the_run(change, words):
    with pytest.raises(FmflError, match=words):
        Bed(Scenario()).run(Verified(signals=[BLANK.model_copy(update=change)]))
