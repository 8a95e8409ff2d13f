"""Which model a run ends with, and when."""

from fmfl_flower import Validation, participation_mod
from fmfl_flower.ledger.extract import make_extract
from fmfl_flower.ledger.outcome import Outcome
from fmfl_flower.ledger.reading import read_accounts
from fmfl_flower.ledger.verify import verify
from tests.strategy.harness import Run, as_list, same_model


def best_after(rounds, face):
    """Return that round's model, and a validation by which it is the best."""
    model = Run(face).wrapped(rounds).model
    return model, Validation(loss=lambda other: ((as_list(other)[0] - model[0]) ** 2).sum())


def test_the_best_model_is_delivered_even_across_a_resume(face, tmp_path):
    best, validation = best_after(2, face)
    options = {"validation": validation, "keep_best": True, "out": tmp_path}
    Run(face, 6, {0: participation_mod}).wrapped(3, **options)
    run = Run(face, 6, {0: participation_mod}).wrapped(4, resume=True, **options)
    federation = run.strategy.federation
    assert federation.final_round == verify(tmp_path).accounts.closing.final_round == 2
    assert len(federation.losses) == 5 and min(federation.losses) == federation.losses[2]
    for silo in (0, 1):
        assert any(model and same_model(model, best) for *_, model in run.received[silo][-3:])
    assert face == "legacy" or same_model(run.model, best)


def test_the_app_can_end_a_run_and_put_its_outcome_on_record(face, tmp_path):
    run = Run(face)
    alone = {"silo-0": {"loss": 0.7}, "silo-1": {"loss": 0.8}}
    outcome = Outcome(round=3, test_rows=9, headline="loss", metrics={}, untuned={}, alone=alone)

    def stop():
        return "it is good enough" * (len(run.strategy.federation.losses) > 3)

    run.wrapped(9, stop=stop, outcome=lambda: outcome, out=tmp_path)
    closing = read_accounts(tmp_path).closing
    assert (len(run.rounds), closing.stopped_because) == (3, "it is good enough")
    assert closing.outcome == outcome
    seen = make_extract(tmp_path, "silo-1").closing
    assert (seen.delivered_to, list(seen.outcome.alone)) == (("silo-1",), ["silo-1"])
