"""The answer to "what did I gain?", in words that claim no more than the test rows show."""

from collections import Counter
from collections.abc import Collection, Iterator

from fmfl_flower.ledger.gain import Gain, gains
from fmfl_flower.ledger.outcome import Outcome
from fmfl_flower.ledger.summary import Summary
from fmfl_flower.report.wording import counted, difference, measure_name, score

WITHIN_NOISE = "within noise"


def _is_nil(gain: Gain) -> bool:
    return difference(gain.measure, gain.amount) == difference(gain.measure, 0)


def is_doubtful(gain: Gain) -> bool:
    """Whether a table shows a difference that may be chance."""
    return gain.within_noise and not _is_nil(gain)


def short_gain(gain: Gain) -> str:
    """Return a gain for a table, such as "+4.2 points". A lower loss is a positive gain."""
    if _is_nil(gain):
        return "none"
    return f"{'+' if gain.amount > 0 else '−'}{difference(gain.measure, gain.amount)}"


def gain_remark(gain: Gain | None, *, entitled: bool) -> str:
    """Return the few words that must stand beside a gain in a table, if any."""
    if not entitled:
        return "no final model"
    return WITHIN_NOISE if gain and is_doubtful(gain) else ""


def own_gain(outcome: Outcome, silo: str, *, entitled: bool) -> Iterator[str]:
    """Tell one silo what it gained. `entitled` is whether the final model is its to keep."""
    measure, gain = outcome.headline, gains(outcome).get(silo)
    yield (
        f"The shared model's {measure_name(measure)} is "
        f"{score(measure, outcome.metrics.get(measure))} on "
        f"{counted(outcome.test_rows, 'test row')}"
        f"{'; a lower loss is better' if measure == 'loss' else ''}."
    )
    yield from alternatives(measure, outcome)
    if gain is None:
        yield "No model was trained on your data alone, so your own gain was not measured."
    else:
        yield f"The model that you trained on your data alone scored {score(measure, gain.alone)}."
    if not entitled:
        yield "You are not entitled to the final shared model, so its score is no gain of yours."
    elif gain:
        yield _verdict(gain)
    if gain:
        yield "This comparison has no effect on your share or your bill."


def alternatives(measure: str, outcome: Outcome | Summary) -> Iterator[str]:
    """Say what the untuned, the earlier and the pooled model scored, where they were tested."""
    for scores, model in (
        (outcome.untuned, "The untuned model"),
        (outcome.earlier, "The earlier model, from which this run started,"),
        (outcome.pooled, "A model trained on everyone's data in one place"),
    ):
        if scores and measure in scores:
            yield f"{model} scored {score(measure, scores[measure])}."


def _verdict(gain: Gain) -> str:
    if _is_nil(gain):
        return "You gained nothing by this measure: the two models score the same."
    size, better = difference(gain.measure, gain.amount), gain.amount > 0
    found = f"The shared model is {'better' if better else 'worse'} than yours by {size}"
    if gain.margin is None:
        return (
            f"{found}. How much of that is due to the choice of test rows was not measured, so "
            "a small difference may be chance."
        )
    noise = f"the {difference(gain.measure, gain.margin)} that the choice of test rows can explain"
    if gain.within_noise:
        return f"{found}. That is within {noise}, so the test shows no clear gain or loss."
    return f"{found}, which is more than {noise}. You {'gained' if better else 'did not gain'}."


def overall_gain(found: Collection[Gain]) -> tuple[str, str]:
    """Return how many members gained, in a few words and then in full. There must be some."""
    kinds = Counter(
        "level" if gain.within_noise or _is_nil(gain) else "better" if gain.amount > 0 else "worse"
        for gain in found
    )
    parts = []
    if better := [gain for gain in found if gain.amount > 0 and not _is_nil(gain)]:
        largest = max(better, key=lambda gain: gain.amount)
        parts.append(f"The largest gain is {difference(largest.measure, largest.amount)}.")
    if kinds["level"]:
        parts.append(
            f"For {counted(kinds['level'], 'member')} the difference is nil, or within the noise "
            "of the test rows."
        )
    if kinds["worse"]:
        parts.append(f"{counted(kinds['worse'], 'member')} did better alone.")
    if any(gain.margin is None for gain in found):
        parts.append("The noise of the test rows was not measured, so a small gain may be chance.")
    return f"{kinds['better'] or 'None'} of {counted(len(found), 'member')}", " ".join(parts)
