"""The HTML pages. Each is one file, with no script and nothing to fetch."""

import os
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from fmfl_flower.ledger.files import FileKind
from fmfl_flower.ledger.records import Status
from fmfl_flower.report import benefit, billing, narrative, wording
from fmfl_flower.report.confusion import Confusion
from fmfl_flower.report.history import Cell, History

BEFORE_TITLE = rb"<!doctype html>.{,400}content=\"default-src 'none'; img-src data:[^<]*<title>"
PAGES = {
    "report.html": FileKind("a run's report", BEFORE_TITLE + rb"[^<]*: federation report<"),
    "comparison.html": FileKind("a comparison", BEFORE_TITLE + rb"Comparison of [\d,]+ runs?<"),
}


def write_report(folder: str | Path) -> Path:
    """Write report.html from the ledger in `folder`, whose run may still be going."""
    history = History(folder)
    shown = {cell for silo in history.silos for cell in silo.cells.values()}
    return _write(
        Path(folder) / "report.html",
        "report.html",
        history=history,
        accounts=history.accounts,
        outcome=history.outcome,
        gains=history.gains,
        confusion=Confusion(history.outcome.confusion if history.outcome else ()),
        places={silo.name: place for place, silo in enumerate(history.silos)},
        benefit=benefit,
        billing=billing,
        suspended=history.having(Status.SUSPENDED),
        legend=[cell for cell in Cell if cell in shown],
        terms=_flat(history.opening.terms),
        settings=_flat(history.opening.settings),
    )


def write_comparison(folders: Sequence[str | Path], out: str | Path) -> dict[str, dict[str, str]]:
    """Write a page that puts runs side by side, and return its table: run, then row, then cell."""
    paths = list(dict.fromkeys(Path(folder).resolve() for folder in folders))
    shared = os.path.commonpath([path.parent for path in paths])
    runs = {str(path.relative_to(shared)): History(path) for path in paths}
    headlines = [history.outcome.headline for history in runs.values() if history.outcome]
    measures = list(dict.fromkeys([*headlines, "accuracy", "loss"]))
    table = {name: _column(history, measures) for name, history in runs.items()}
    _write(
        Path(out),
        "comparison.html",
        runs=runs,
        table=table,
        measures=[m for m in ("accuracy", "loss") if any(h.metrics.get(m) for h in runs.values())],
        settings=_differing_settings(runs),
    )
    return table


def _write(path: Path, template: str, **facts: Any) -> Path:
    from fmfl_flower.report import charts  # matplotlib takes a second, which statements can skip

    PAGES[template].write(path, render(template, charts=charts, narrative=narrative, **facts))
    return path


def render(template: str, **facts: Any) -> str:
    return _templates().get_template(template).render(wording=wording, **facts)


@cache
def _templates() -> Environment:
    return Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def _column(history: History, measures: Sequence[str]) -> dict[str, str]:
    accounts, opening = history.accounts, history.opening
    final = history.outcome.metrics if history.outcome else accounts.metrics
    scores = {
        wording.capital(wording.measure_name(measure)): wording.score(measure, final.get(measure))
        for measure in measures
    }
    return {
        "Mechanism": opening.mechanism + " (observing)" * opening.observe,
        "Rounds": f"{accounts.rounds}{'' if accounts.closing else ' (unfinished)'}",
        **scores,
        **{status.capitalize(): str(len(history.having(status))) for status in Status},
        "Currency": opening.currency,
        "Net revenue": history.money(accounts.revenue),
        "Cost": history.money(accounts.cost),
        "Surplus": history.money(accounts.revenue - accounts.cost),
    }


def _differing_settings(runs: Mapping[str, History]) -> dict[str, list[Any]]:
    flat = [_flat(h.opening.settings | {"terms": h.opening.terms}) for h in runs.values()]
    values = {key: [each.get(key, "–") for each in flat] for key in sorted(set().union(*flat))}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}


def _flat(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings by their dotted names, without those that are unset."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value
    return flat
