"""Outcomes with scores that are known by hand, to put on a toy run."""

from fmfl_flower.ledger.book import Ledger
from fmfl_flower.ledger.outcome import ConfusionCell, Outcome, SampleAnswer
from fmfl_flower.ledger.records import Closing, Settlement
from tests.books.drafts import forge


def cells(matrix, names=None):
    names = names or [f"class {place}" for place in range(len(matrix))]
    return [
        ConfusionCell(label=label, predicted=predicted, rows=rows)
        for label, row in zip(names, matrix, strict=True)
        for predicted, rows in zip(names, row, strict=True)
        if rows
    ]


def classifier(**fields):
    """alder gains, birch is within the noise, cedar ties, elm loses and free is suspended."""
    alone = {"alder": 0.7, "birch": 0.89, "cedar": 0.9, "elm": 0.97, "free": 0.5}
    usual = {
        "round": 9,
        "test_rows": 400,
        "headline": "accuracy",
        "metrics": {"loss": 0.3, "accuracy": 0.9, "f1_macro": 0.899, "auc": 0.95},
        "recall": {"no": 0.95, "yes": 0.85},
        "confusion": cells([[190, 10], [30, 170]], ["no", "yes"]),
        "untuned": {"loss": 0.7, "accuracy": 0.52, "f1_macro": 0.4, "auc": 0.5},
        "alone": {name: {"accuracy": score, "loss": 1 - score} for name, score in alone.items()},
        "notes": ["The model was still improving."],
    }
    return Outcome(**usual | fields)


def language_model(**fields):
    sample = SampleAnswer(prompt="2 + 2?", expected="4", before="<script>x</script>", after="4")
    usual = {
        "round": 12,
        "test_rows": 50,
        "headline": "loss",
        "metrics": {"loss": 1.25, "exact_match": 0.4},
        "untuned": {"loss": 2.5, "exact_match": 0.02},
        "alone": {"alder": {"loss": 1.5}, "elm": {"loss": 1.0}},
        "samples": [sample],
    }
    return Outcome(**usual | fields)


def close_with(run, outcome):
    with Ledger(run, resume=True) as ledger:
        ledger.finish(ledger.closing.model_copy(update={"outcome": outcome}))
    return run


def unsettled(run, target):
    """Return a copy of a run as it was just before it closed."""
    return forge(run, target, lambda e: None if isinstance(e, Closing | Settlement) else e)
