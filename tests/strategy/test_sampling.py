"""A strategy that samples, or needs a quorum, gets the replies that it would get alone."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fmfl_flower import participation_mod
from fmfl_flower.ledger.extract import check_extract, make_extract
from fmfl_flower.ledger.receipts import ReceiptBox
from fmfl_flower.ledger.records import Enrolment, Event, Reply
from fmfl_flower.ledger.verify import verify
from fmfl_flower.mechanism.protocol import Admission, Assessment, Mechanism, Quote
from tests.strategy.harness import FACES, Run, inner, same_model, silent_in, subclass, train_hook

SILOS = 12


def sampling(face, *, evaluate=0.25):
    share = {"fraction_train" if face == "message" else "fraction_fit": 0.25}
    return inner(face, fraction_evaluate=evaluate, **share)


class Doubting(Mechanism):
    """Audits every silo beside its work, and withholds the updates of `withheld`."""

    withheld = ()

    def screen(self, round_number, silos, rng):
        return {silo.name: Admission(audit=True) for silo in silos}

    def quote(self, round_number, silos, rng):
        return {silo.name: Quote(figures={}, reason="") for silo in silos}

    def review(self, evidence, rng):
        return {name: Assessment(scale=float(name not in self.withheld)) for name in evidence.live}


@pytest.mark.parametrize("with_mod", [False, True])
def test_the_model_and_the_federated_evaluation_are_the_unwrapped_runs(face, tmp_path, with_mod):
    mods = {n: participation_mod(folder=tmp_path / str(n)) for n in range(SILOS) if with_mod}
    run = Run(face, SILOS, mods).wrapped(4, sampling(face), out=tmp_path / "run")
    plain = Run(face, SILOS).plain(4, sampling(face))
    assert same_model(run.model, plain.model)
    assert run.evaluations() == pytest.approx(plain.evaluations(), abs=1e-5)
    assert sum("first contact" in x.reason for r in run.rounds[1:] for x in r.lines) >= 3
    books = verify(tmp_path / "run").accounts
    for silo in range(SILOS):
        assert (books.silos[f"silo-{silo}"].bill.charge > 0) == (run.saw_progress(silo) > 0)
        if with_mod and run.received[silo]:
            extract = make_extract(tmp_path / "run", f"silo-{silo}")
            check_extract(extract, ReceiptBox(tmp_path / str(silo)))


def test_a_silo_that_declines_sees_no_progress_however_it_is_first_met(face, tmp_path):
    thrifty = range(0, SILOS, 2)
    run = Run(face, SILOS, dict.fromkeys(thrifty, participation_mod(budget=1)))
    run.wrapped(4, sampling(face, evaluate=0.5), out=tmp_path)
    first_messages = {run.received[silo][0][0] for silo in thrifty if run.received[silo]}
    assert first_messages == {"train", "evaluate"}
    assert not any(run.saw_progress(silo) or run.bill(silo).net > 0 for silo in thrifty)
    verify(tmp_path)


def test_a_node_that_failed_once_is_back_in_the_next_rounds_model(face, tmp_path):
    def failing_once():
        failures = [OSError()]

        def mod(message, context, call_next):
            if failures and run.configs[0][-1].get("server-round") == 3:
                raise failures.pop()
            return call_next(message, context)

        return {0: mod}

    run = Run(face, 4, failing_once())
    plain = run.plain(5).model
    run = Run(face, 4, failing_once())
    assert same_model(run.wrapped(5, out=tmp_path).model, plain)
    assert [line.reply for line in run.lines(0)[2:4]] == [Reply.MISSING, Reply.AGGREGATED]
    verify(tmp_path)


def test_at_a_price_per_round_a_first_contact_is_not_served(face):
    lines = [x for r in Run(face, SILOS).per_round(3, sampling(face)).rounds[1:] for x in r.lines]
    assert {x.reply for x in lines if x.event is Event.FIRST_CONTACT} == {Reply.MEASURED}


def test_audits_take_nothing_from_the_model(face):
    run = Run(face).wrapped(4, mechanism=Doubting())
    assert sum(kind == "train" for kind, *_ in run.received[0]) == 7
    assert same_model(run.model, Run(face).plain(4).model)


def test_bulyan_keeps_its_quorum_when_a_silo_is_kept_out():
    strategy = inner("message", "Bulyan", num_malicious_nodes=1)
    enrolments = {"silo-0": Enrolment(suspended_because="it cheated in the last run")}
    run = Run("message", 7).wrapped(3, strategy, enrolments=enrolments)
    assert len({entry.model_hash for entry in run.rounds}) == 3
    assert not any(entry.note for entry in run.rounds) and strategy.num_malicious_nodes == 1


def test_a_withheld_update_counts_as_unchanged_where_a_quorum_needs_it(face):
    def all_or_nothing(call, number, replies, *rest):
        return call(number, replies, *rest) if len(replies) == 4 else (None, {})

    mechanism = Doubting()
    mechanism.withheld = ("silo-0",)
    strategy = subclass(face, **{train_hook(face): all_or_nothing})
    run = Run(face, 4).wrapped(3, strategy, mechanism=mechanism)
    assert same_model(run.model, Run(face, 4, {0: "no_update"}).plain(3).model)
    assert {line.reply for line in run.lines(0)} == {Reply.MEASURED}


plans = st.tuples(st.sets(st.integers(1, 6), max_size=3), st.sampled_from([None, 1, 1000]))


@given(st.sampled_from(FACES), st.lists(plans, min_size=8, max_size=8))
@settings(max_examples=6)
def test_the_books_hold_under_sampling_whoever_fails_or_declines(tmp_path_factory, face, plans):
    root, mods = tmp_path_factory.mktemp("run"), {}
    for silo, (outages, budget) in enumerate(plans):
        own = [participation_mod(budget=budget, folder=root / str(silo))] if budget else []
        mods[silo] = [silent_in(outages), *own]
    run = Run(face, 8, mods).wrapped(6, sampling(face, evaluate=0.5), out=root / "run")
    verify(root / "run")
    for silo, (_, budget) in enumerate(plans):
        assert budget != 1 or not run.saw_progress(silo)
        if any((box := ReceiptBox(root / str(silo))).receipts()):
            check_extract(make_extract(root / "run", f"silo-{silo}"), box)
