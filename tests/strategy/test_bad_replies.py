"""No reply, however malformed, stops the run or reaches the model."""

import io

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays_of

from fmfl_flower.ledger.records import Reply, Status
from tests.strategy.harness import FACES, Run, claim, same_model, start_model, tampering

SHAPE = start_model()[0].shape


def put(value, key="0"):
    def change(content, arrays, metrics):
        arrays[key] = value if isinstance(value, Array) else Array(value)

    return change


def raw(data):
    return Array("float32", SHAPE, "numpy.ndarray", data)


def header_only(shape):
    stream = io.BytesIO()
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return raw(stream.getvalue())


def pickled():
    stream = io.BytesIO()
    np.save(stream, np.array([{}]), allow_pickle=True)
    return raw(stream.getvalue())


FAULTS = {
    "NaN": (put(np.full(SHAPE, np.nan, np.float32)), "NaN"),
    "infinity": (put(np.full(SHAPE, -np.inf, np.float32)), "infinity"),
    "overflowing values": (put(np.full(SHAPE, 3e38, np.float32)), "value past"),
    "wrong shape": (put(np.zeros((4, 24), np.float32)), r"has shape (4, 24), not (24, 4)"),
    "missing array": (lambda content, arrays, metrics: arrays.pop("1"), "lacks the array '1'"),
    "extra array": (put(np.zeros(3), "2"), "extra array"),
    "no arrays": (lambda content, arrays, metrics: arrays.clear(), "no arrays"),
    "text": (put(np.full(SHAPE, "a")), "not plain numbers"),
    "garbage": (put(raw(b"garbage")), "not a readable"),
    "a pickle": (put(pickled()), "not a readable"),
    "a header that asks for terabytes": (put(header_only((10**12,))), "not a readable"),
    "too many bytes": (put(raw(bytes(10**6))), "takes 1,000,000 bytes"),
    "zero examples": (claim(0), "count is 0"),
    "negative examples": (claim(-5), "count is -5"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_malformed_reply_is_dropped_with_its_reason(face, fault):
    change, reason = FAULTS[fault]
    run = Run(face, 10, {9: tampering(change)}).wrapped(2)
    assert same_model(run.model, Run(face, 9).plain(2).model)
    assert run.lines(9)[0].reply is Reply.MALFORMED
    assert reason in run.lines(9)[0].reason


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda c, a, m: c.update({"more": MetricRecord({"a": 1})}), "extra record, 'more'"),
        (lambda c, a, m: c.update({"more": ArrayRecord(start_model())}), "extra record, 'more'"),
        (lambda c, a, m: c.clear(), "no arrays"),
        (lambda c, a, m: m.clear(), "no example count"),
        (claim([1, 2]), "no example count"),
        (claim(float("nan")), "count is nan"),
    ],
)
def test_faults_that_only_the_message_api_allows(change, reason):
    run = Run("message", 10, {9: tampering(change)}).wrapped(2)
    assert same_model(run.model, Run("message", 9).plain(2).model)
    assert reason in run.lines(9)[0].reason


def reorder(content, arrays, metrics):
    arrays["0"] = arrays.pop("0")


def rename(content, arrays, metrics):
    content["weights"], content["scores"] = content.pop("arrays"), content.pop("metrics")


def widen(content, arrays, metrics):
    arrays["0"] = Array(np.asfortranarray(arrays["0"].numpy().astype(np.float64)))


@pytest.mark.parametrize("change", [reorder, rename, widen, lambda c, a, m: m.update({"own": 1.0})])
def test_the_same_update_in_another_form_is_read_rightly(change):
    run = Run("message", 5, {0: tampering(change)}).wrapped(3)
    assert same_model(run.model, Run("message", 5).plain(3).model)
    assert run.model[0].dtype == np.float32


def test_integer_buffers_travel_with_the_model(face):
    start = [*start_model(), np.array(7), np.arange(3)]
    run = Run(face, start=start).wrapped(3)
    assert same_model(run.model, Run(face, start=start).plain(3).model)
    assert all(line.reply is Reply.AGGREGATED for line in run.rounds[-1].lines)


@pytest.mark.parametrize("count", [10**9, 10**4])
def test_an_inflated_count_is_bounded_and_the_bound_recorded(face, count):
    run = Run(face, 10, {0: tampering(claim(count))}).wrapped(2)
    weights = [line.weight for line in run.rounds[-1].lines]
    assert weights[0] / sum(weights) < 0.4
    assert f"claim of {count:,} examples counts as" in run.lines(0)[-1].reason


def test_a_count_cannot_grow_after_first_contact(face):
    run = Run(face, 5, {0: tampering(claim(200), rounds={2})}).wrapped(2)
    assert [line.weight for line in run.lines(0)] == [60, 60]


def test_when_every_reply_fails_the_model_stays_and_the_round_is_on_record(face):
    spoil = tampering(FAULTS["NaN"][0], rounds={3})
    run = Run(face, 4, dict.fromkeys(range(4), spoil)).wrapped(3)
    assert same_model(run.model, Run(face, 4).plain(2).model)
    assert run.rounds[2].model_hash == run.rounds[1].model_hash
    assert "the model stays" in run.rounds[2].note


def test_a_silo_that_turns_to_sending_garbage_is_suspended(face):
    run = Run(face, 5, {0: tampering(FAULTS["NaN"][0], rounds=range(3, 9))}).wrapped(8)
    assert run.lines(0)[-1].status is Status.SUSPENDED


def test_a_boost_is_cut_in_the_round_in_which_it_comes(face):
    def boost(content, arrays, metrics):
        arrays["0"] = Array(arrays["0"].numpy() * -1e6)

    run = Run(face, 8, {0: tampering(boost, rounds={3})}).wrapped(3)
    assert "cut to" in run.lines(0)[-1].reason
    assert np.linalg.norm(run.model[0] - Run(face, 8).plain(3).model[0]) < 0.2


def test_when_no_update_helps_prices_stay_finite(face):
    run = Run(face, 4, dict.fromkeys(range(4), "no_update")).wrapped(4)
    offers = [line.offer for entry in run.rounds for line in entry.lines if line.offer]
    assert offers and all(100 <= offer.price <= 2200 for offer in offers)
    assert same_model(run.model, start_model())


any_array = st.one_of(
    arrays_of.arrays(st.sampled_from(["f2", "f4", "f8", "i8", "u1", "?", "c8", ">f4"]), SHAPE),
    arrays_of.arrays("f4", arrays_of.array_shapes(min_dims=0, min_side=0)),
    st.binary(max_size=200).map(lambda tail: raw(b"\x93NUMPY\x01\x00" + tail)),
    st.floats(-1e13, 1e13).map(lambda value: np.full(SHAPE, value, np.float32)),
)
any_number = st.integers(-(2**63), 2**63 - 1) | st.floats()
any_response = st.text() | st.sampled_from(['{"answer": {"accept": true, "key": "zz"}}', "{}"])


def add_metric(key, value):
    return lambda content, arrays, metrics: metrics.update({key: value})


def respond(text):
    def change(content, arrays, metrics):
        name = "fitres.metrics" if "fitres.metrics" in content else "fmfl"
        content[name] = ConfigRecord({"fmfl-response": text})

    return change


any_change = st.one_of(
    st.sampled_from([change for change, _ in FAULTS.values()]),
    st.builds(put, any_array, st.sampled_from(["0", "0", "1", "x"])),
    st.builds(claim, any_number),
    st.builds(add_metric, st.text(max_size=5), any_number | st.lists(st.floats(), max_size=2)),
    st.builds(respond, any_response | st.integers(0, 9) | st.binary()),
)


@given(
    face=st.sampled_from(FACES),
    spoilers=st.dictionaries(
        st.integers(0, 3), st.tuples(any_change, st.sets(st.integers(2, 4))), min_size=1
    ),
)
def test_generated_replies_never_raise_and_the_model_stays_finite(face, spoilers):
    mods = {silo: tampering(change, rounds) for silo, (change, rounds) in spoilers.items()}
    run = Run(face, 4, mods).wrapped(4)
    assert run.rounds
    assert [array.shape for array in run.model] == [array.shape for array in start_model()]
    assert all(np.isfinite(array).all() for array in run.model)
