"""What a member gained, as summary.json, the terminal, a statement and the report tell it."""

import csv
import html
import io
import json
import re

import numpy as np
import pytest
from pytest import approx
from rich.console import Console

from fmfl_flower.app.display import print_summary
from fmfl_flower.ledger.chain import BrokenBooks
from fmfl_flower.ledger.gain import gains
from fmfl_flower.ledger.records import Event, Line
from fmfl_flower.ledger.summary import summarise
from fmfl_flower.ledger.verify import verify
from fmfl_flower.report import write_report
from fmfl_flower.report.confusion import Confusion
from fmfl_flower.report.statement import read_statements
from tests.books.drafts import write
from tests.books.outcomes import cells, classifier, close_with, language_model


def told(source, silo):
    return read_statements(source, silo)[0].answers["What did you gain?"]


def on_screen(run, width=80):
    console = Console(file=io.StringIO(), width=width)
    print_summary(summarise(run), run, console)
    return console.file.getvalue()


def words_of(page):
    text = re.sub(r"<style>.*?</style>|<[^>]*>", " ", page.read_text(), flags=re.DOTALL)
    return " ".join(html.unescape(text).split())


def test_the_summary_gives_the_kept_models_scores_and_each_silos_alone(run):
    close_with(run, classifier(pooled={"accuracy": 0.91}))
    summary = json.loads((run / "summary.json").read_text())
    assert (summary["accuracy"], summary["loss"], summary["measured_in_round"]) == (0.9, 0.3, 9)
    assert summary["metrics"]["recall"] == {"no": 0.95, "yes": 0.85}
    assert (summary["metrics"]["f1_macro"], summary["metrics"]["auc"]) == (0.899, 0.95)
    assert (summary["untuned"]["accuracy"], summary["pooled"]) == (0.52, {"accuracy": 0.91})
    assert (summary["earlier"], summary["notes"]) == (None, ["The model was still improving."])
    silos = {silo["name"]: (silo["alone"], silo["gain"]) for silo in summary["silos"]}
    assert [silos[name] for name in ("alder", "elm", "free", "gone")] == [
        *((0.7, 0.2), (0.97, -0.07), (0.5, None), (None, None))
    ]
    verify(run)
    summary["silos"][0]["alone"] = 0.1
    (run / "summary.json").write_text(json.dumps(summary))
    with pytest.raises(BrokenBooks, match=r"'alder'\.alone"):
        verify(run)


def test_a_language_model_gains_by_a_lower_loss(run):
    alder = summarise(close_with(run, language_model())).silos[0]
    assert (alder.alone, alder.gain, alder.gain_margin) == (1.5, 0.25, None)
    assert "better than yours by 0.250" in told(run, "alder")
    assert "worse than yours by 0.250" in told(run, "elm")
    page = words_of(write_report(run))
    assert "1.250 loss" in page
    assert "The untuned model scored 2.500" in page
    assert "to 40.0% of the prompts, and the untuned model to 2.0%" in page
    assert "The untuned model's answer <script>x</script> The shared model's answer 4" in page


def test_each_statement_claims_no_more_than_the_test_rows_show(run, tmp_path, fmfl):
    close_with(run, classifier())
    expected = {
        # 1.96 · √((0.699 · 0.301 + 0.898 · 0.102) / 402) = 0.0537
        "alder": "better than yours by 20.0 points, which is more than the 5.4 points",
        "birch": "the test shows no clear gain or loss",
        "cedar": "You gained nothing",
        "elm": "You did not gain.",
        "free": "not entitled to the final shared model",
        "gone": "your own gain was not measured",
    }
    for silo, words in expected.items():
        assert words in told(run, silo)
        assert ("You gained." in told(run, silo)) == (silo == "alder")
        assert "still improving" in read_statements(run, silo)[0].csv()
    assert "no effect on your share or your bill" in told(run, "alder")

    fmfl("extract", run, "birch", "--out", tmp_path / "birch.json")
    assert fmfl("statement", tmp_path / "birch.json") == fmfl("statement", run, "birch")
    assert "alone scored 89.0%" in " ".join(fmfl("statement", run, "birch").split())
    rows = list(csv.DictReader(io.StringIO(read_statements(run, "birch")[0].csv())))
    assert told(run, "birch") in "".join(row["why"] for row in rows if row["event"] == "note")
    assert sum(float(row["paid"]) for row in rows) == approx(float(rows[-1]["total_paid"]))


@pytest.mark.parametrize("headline", ["accuracy", "f1_macro"])
@pytest.mark.parametrize("shares", [(0.975, 0.025), (0.5, 0.3, 0.1, 0.07, 0.03)])
def test_of_two_equally_good_models_one_is_seldom_called_better(headline, shares):
    rng, classes, claims = np.random.default_rng(0), len(shares), 0
    sizes = np.round(800 * np.array(shares)).astype(int)
    answers = 0.9 * np.eye(classes) + 0.1 * np.array(shares)
    for _ in range(400):
        matrices = [rng.multinomial(sizes, answers) for _ in range(2)]
        shared, alone = (
            {
                "accuracy": matrix.trace() / matrix.sum(),
                "f1_macro": np.mean(2 * matrix.diagonal() / (matrix.sum(0) + matrix.sum(1))),
            }
            for matrix in matrices
        )
        fields = {"metrics": shared, "alone": {"a": alone}, "confusion": cells(matrices[0])}
        outcome = classifier(headline=headline, test_rows=800, **fields)
        claims += not gains(outcome)["a"].within_noise
    assert 0 < claims <= 0.07 * 400


def test_the_closing_table_fits_a_narrow_terminal_and_marks_noise(run):
    screen = on_screen(close_with(run, classifier()))
    assert re.search(r"alder +active +70\.0% +\+20\.0 points", screen)
    assert re.search(r"birch +active +89\.0% +~\+1\.0 points", screen)
    assert re.search(r"free +suspended +50\.0% +– ", screen)
    assert "1 of 4 members did better than alone" in screen
    assert "The model was still improving." in screen
    assert "…" not in screen


def test_users_text_cannot_steer_the_terminal(tmp_path):
    line = Line(silo="[red]a\x1b[2J", event=Event.SERVED, reason=":smile:\x07")
    screen = on_screen(write(tmp_path, [[line]], terms={"currency": "\x1b[31m"}))
    assert r"[red]a\x1b[2J: :smile:\x07" in screen
    assert "\x1b" not in screen


def test_the_report_leads_with_the_fair_measure_the_notes_and_the_members(run, tmp_path, fmfl):
    rare = {"metrics": {"accuracy": 0.98, "f1_macro": 0.75, "loss": 0.1}, "headline": "f1_macro"}
    alone = {"alder": {"accuracy": 0.975, "f1_macro": 0.49}, "birch": {"f1_macro": 0.74}}
    confusion = cells([[387, 3], [5, 5]], ["no", "yes"])
    close_with(run, classifier(**rare, alone=alone, confusion=confusion))
    top = words_of(write_report(run)).partition("Who did better than alone?")[0]
    assert re.search(r"75\.0% macro F1 .* Member Rows Macro F1 alone Gain .* still improving", top)
    assert "alder 200 49.0% +26.0 points" in top
    assert "birch 200 74.0% within noise +1.0 points" in top
    assert re.search(r"Macro F1 +75\.0%", fmfl("compare", run, "--out", tmp_path / "runs.html"))


def test_with_many_classes_the_weakest_come_first_with_their_commonest_mistakes():
    matrix = 10 * np.eye(100, dtype=int)
    matrix[42, [42, 1, 2, 3, 4]] = 2, 1, 4, 2, 1
    matrix[7] = 0  # a class without test rows
    matrix[8, 7] = 10
    confusion = Confusion(cells(matrix))
    first, second = confusion.weakest_first[:2]
    assert (first.name, first.recall, second.name, second.recall) == (
        *("class 42", 0.2, "class 8", 0.5),
    )
    assert first.mistakes == [("class 2", 4), ("class 3", 2), ("class 1", 1)]
    assert (len(confusion.classes), len(confusion.columns), confusion.fits_grid) == (99, 100, False)
