"""A run in the terminal: a line for each round, and the closing table."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from fmfl_flower.ledger.gain import Gain
from fmfl_flower.ledger.records import Event, Round, Status
from fmfl_flower.ledger.summary import SiloSummary, Summary
from fmfl_flower.mechanism.terms import DECIMALS
from fmfl_flower.report.benefit import alternatives, is_doubtful, overall_gain, short_gain
from fmfl_flower.report.wording import (
    MEASURES,
    counted,
    grounds,
    measure_name,
    percent,
    score,
    sentence,
    share_error,
)
from fmfl_flower.terminal import printable

COLOURS = {Status.ACTIVE: "green", Status.SUSPENDED: "red", Status.LEFT: "yellow"}


def describe(entry: Round) -> str:
    """Return a round in a few words, such as "5 served, 1 audited"."""
    counts = Counter(line.event for line in entry.lines)
    parts = [f"{counts[event]} {event}" for event in Event if counts[event]]
    return ", ".join(parts)


def print_summary(summary: Summary, folder: Path, console: Console) -> None:
    console.print(_table(summary))
    reasons = [f"{s.name}: {sentence(grounds(s.reason))}" for s in summary.silos if s.reason]
    lines = [
        *reasons,
        *[""] * bool(reasons),
        f"Stopped: {summary.stopped_because}.",
        *_scores(summary),
        *(summary.notes or ()),
        *_balance(summary),
        f"The report, the ledger and the adapter are in {folder}",
    ]
    console.print(Text("\n".join(map(printable, lines))), soft_wrap=True)


def _table(summary: Summary) -> Table:
    silos, measure = summary.silos, summary.headline or ""
    words = {"Member": [Text(printable(silo.name)) for silo in silos]}
    if any(silo.behaviour for silo in silos):
        words["Behaviour"] = [Text(printable(silo.behaviour or "")) for silo in silos]
    words["Status"] = [Text(silo.status, style=COLOURS[silo.status]) for silo in silos]
    figures = {}
    if any(silo.alone_metrics for silo in silos):
        figures["Alone"] = [score(measure, (s.alone_metrics or {}).get(measure)) for s in silos]
        figures["Gain"] = [_gain_cell(_gain(silo, summary)) for silo in silos]
    if summary.list_price is None:
        figures["Contribution"] = [f"{silo.contribution:.3f}" for silo in silos]
    else:
        figures["Share"] = [percent(silo.share or 0) for silo in silos]
        if any(silo.share_error for silo in silos):
            figures["±"] = [
                share_error(s.share_error, s.share) if s.share and s.share_error else ""
                for s in silos
            ]
    unsettled = summary.list_price is not None and summary.refunds is None and not summary.observe
    figures["Charged" if unsettled else "Net bill"] = [_amount(s.paid, summary) for s in silos]
    table = Table(
        *(Column(name, overflow="fold", no_wrap=name != "Member") for name in words),
        *(Column(name, justify="right", no_wrap=True) for name in figures),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for row in zip(*words.values(), *figures.values(), strict=True):
        table.add_row(*row)
    return table


def _gain(silo: SiloSummary, summary: Summary) -> Gain | None:
    measure = summary.headline
    if silo.gain is None or not (measure and summary.metrics and silo.alone_metrics):
        return None
    return Gain(measure, silo.alone_metrics[measure], summary.metrics[measure], silo.gain_margin)


def _gain_cell(gain: Gain | None) -> str:
    return "–" if gain is None else "~" * is_doubtful(gain) + short_gain(gain)


def _scores(summary: Summary) -> Iterator[str]:
    measure, metrics = summary.headline, summary.metrics
    if not (measure and metrics):
        if quality := _quality(accuracy=summary.accuracy, loss=summary.loss):
            yield f"On held-out data after round {summary.measured_in_round}: {quality}."
        return
    others = [name for name in MEASURES if name in metrics and name != measure]
    scores = [f"{measure_name(m)} {score(m, metrics.get(m))}" for m in (measure, *others)]
    yield (
        f"The model of round {summary.measured_in_round} was kept. On "
        f"{counted(summary.test_rows or 0, 'test row')}: {', '.join(scores)}."
    )
    yield " ".join(alternatives(measure, summary))
    if found := [gain for silo in summary.silos if (gain := _gain(silo, summary))]:
        answer, detail = overall_gain(found)
        yield f"{answer} did better than alone, by {measure_name(measure)}. {detail}"
        yield "The members trained their own models for that comparison. It moves no money."
        if any(is_doubtful(gain) for gain in found):
            yield "In the table, ~ marks a gain that is within the noise."


def _balance(summary: Summary) -> Iterator[str]:
    def amount(major: float) -> str:
        return f"{_amount(major, summary)} {summary.currency}"

    if summary.observe:
        yield "This run only observed, so nobody was charged."
    elif summary.list_price is None:
        flow = "took" if summary.revenue >= 0 else "paid out"
        yield (
            f"The operator {flow} {amount(abs(summary.revenue))} net. "
            f"Its own costs were {_amount(summary.cost, summary)}."
        )
    elif summary.refunds is None:
        yield "The run is not settled, so the charges are before discounts and refunds."
    else:
        bills = f"The net bills add up to {amount(summary.revenue)}"
        if summary.deficit:
            yield (
                f"{bills}, which is {_amount(summary.deficit, summary)} short of the operator's "
                f"cost of {_amount(summary.cost, summary)}. The operator bears that."
            )
        else:
            yield f"{bills}, which is exactly the operator's cost."
        if summary.refunds:
            yield f"That is after refunds of {amount(summary.refunds)}, which went by share."
        if any(silo.paid < 0 for silo in summary.silos):
            yield "A negative bill is paid to the member."


def _amount(major: float, summary: Summary) -> str:
    return f"{major:,.{DECIMALS if summary.decimals is None else summary.decimals}f}"


def _quality(accuracy: float | None = None, loss: float | None = None) -> str:
    if accuracy is not None:
        return f"accuracy {accuracy:.1%}"
    return "" if loss is None else f"loss {loss:.3f}"
