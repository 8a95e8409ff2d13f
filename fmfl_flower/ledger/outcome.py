"""How good a run's model is, beside the models that its members could have had without it."""

from pydantic import Field

from fmfl_flower.frozen import Frozen


class ConfusionCell(Frozen):
    label: str
    predicted: str
    rows: int


class SampleAnswer(Frozen):
    prompt: str
    expected: str
    before: str  # the untuned model's
    after: str


class Outcome(Frozen):
    """All scores are on the same test rows, and are named as in `metrics`.

    A classifier has `loss`, `accuracy` and `f1_macro`, and with two classes `auc`. A language
    model has `loss`, and `exact_match` where the answers are short.
    """

    round: int  # whose model was kept
    test_rows: int
    # The score to lead with: `f1_macro` for unbalanced classes, else `accuracy`, else `loss`.
    headline: str
    metrics: dict[str, float]
    recall: dict[str, float] = Field(default_factory=dict)  # by class
    # The cells of the confusion matrix that are not empty, its diagonal included.
    confusion: tuple[ConfusionCell, ...] = ()
    untuned: dict[str, float]
    # The model of an earlier run, if this one started from it.
    earlier: dict[str, float] | None = None
    pooled: dict[str, float] | None = None
    # By silo: a model trained on its data only. A silo that sent none is left out.
    alone: dict[str, dict[str, float]] = Field(default_factory=dict)
    samples: tuple[SampleAnswer, ...] = ()
    # Whole sentences that a reader of the scores should know, such as "It was still improving."
    notes: tuple[str, ...] = ()
