import html
import json
import re
import shutil
import subprocess

import pytest

from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.book import Ledger
from fmfl_flower.ledger.outcome import SampleAnswer
from fmfl_flower.ledger.records import Event, Line, Offer, Reply, Status
from fmfl_flower.ledger.summary import summarise
from fmfl_flower.mechanism.registry import BUILT_IN
from fmfl_flower.report import write_comparison, write_report
from fmfl_flower.report.history import Cell, History
from fmfl_flower.report.narrative import findings, story
from fmfl_flower.report.wording import money, spans
from tests.books import test_rules
from tests.books.drafts import START, commit, opening, write
from tests.books.outcomes import cells, classifier, close_with
from tests.books.toy import federate

CHROMIUM = shutil.which("chromium") or shutil.which("google-chrome")
AWKWARD = ["<b>x", "<script>alert(1)</script>", "$\\frac{$", "=1+1", "東京\x00", "_" + "w" * 200]
PROBE = """<!doctype html>
<iframe src="{page}" style="width: {width}px; height: 900px" onload="
  const page = this.contentDocument, all = (selector) => [...page.querySelectorAll(selector)];
  document.querySelector('pre').textContent = JSON.stringify({{
    images: all('img').map((image) => image.naturalWidth > 0 && image.width > 250),
    overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
    answers: all('.answer').map((answer) => answer.textContent),
    answersEnd: Math.max(0, ...all('.answer').map((a) => a.getBoundingClientRect().bottom)),
    billsEnd: Math.max(0, ...all('#members .bill').map((b) => b.getBoundingClientRect().right)),
    names: all('.silo bdi').map((name) => name.textContent),
    injected: all('script, b').length,
    fetches: all('[src], [href]').filter((e) => !/^(data:|#)/.test(
      e.getAttribute('src') ?? e.getAttribute('href'))).length,
  }})"></iframe><pre></pre>"""


def answers(folder):
    return [(finding.answer, finding.detail) for finding in findings(History(folder))]


def crowd(folder, names, rounds=4):
    """Write a ledger in which every third silo is suspended."""
    lines = [
        [
            Line(
                silo=name,
                event=Event.SERVED,
                status=Status.ACTIVE if place % 3 else Status.SUSPENDED,
                reason=name,
                contribution=place / 10,
                offer=Offer(round=number + 1, price=500 - place, reason=name),
            )
            for place, name in enumerate(names)
        ]
        for number in range(1, rounds + 1)
    ]
    return write(folder, lines, terms={"currency": "<b>$"})


def test_rounds_and_money_read_as_people_write_them():
    assert spans([4]) == "round 4"
    assert spans([1, 2, 3, 7, 9, 10]) == "rounds 1–3, 7, 9–10"
    assert spans([1, 3, 5, 6, 9], most=2) == "rounds 1, 3 and 3 more"
    assert [money(minor, 2) for minor in (0, 5, -123456)] == ["0.00", "0.05", "−1,234.56"]


def test_the_three_answers_worked_out_by_hand(tmp_path):
    with Ledger(tmp_path) as ledger:
        ledger.begin(opening(terms={"currency": "EUR"}), START)
        for number, line in test_rules.story().items():
            metrics = {"accuracy": {1: 0.5, 3: 0.97, 5: 0.961}[number]} if number % 2 else {}
            commit(ledger, number, [line], cost=110, metrics=metrics)
    assert answers(tmp_path) == [
        (
            "96.1% accuracy",
            "On held-out data after round 5, from 50.0% after round 1. "
            "Its best was 97.0%, after round 3.",
        ),
        ("None of 1 member", "1 in good standing."),
        ("No, 0.20 short", "It took in 6.40 net, and its own cost was 6.60 EUR."),
    ]
    history = History(tmp_path)
    (silo,) = history.silos
    assert [cell.name for cell in silo.cells.values()] == [
        *("FIRST_CONTACT", "SERVED", "SILENT", "AUDITED", "DECLINED", "DROPPED")
    ]
    assert story(silo, history)[-1] == (
        "Paid 6.40 EUR: 6.00 in prices, 0.70 in catch-up fees, −0.30 on delivery."
    )


def test_a_suspension_shows_on_the_map_whatever_the_event():
    def cell(event):
        return Cell.of(Line(silo="a", event=event, reply=Reply.MISSING, status=Status.SUSPENDED))

    assert (cell(Event.BARRED), cell(Event.AUDITED)) == (Cell.SUSPENDED, Cell.RETESTED)


def test_a_real_runs_report_says_who_was_suspended_and_why(run, fmfl):
    fmfl("report", run)
    page, summary = html.unescape((run / "report.html").read_text()), summarise(run)
    top = page[: page.index("<img")]
    assert f"{summary.accuracy:.1%} accuracy" in top
    assert "1 of 7 members" in top
    assert re.search(r">free<.*\n.*Suspended in round \d+: .*unchanged", top)
    assert "the operator credited it 1.25: our server was slow" in page
    assert page.count("<img") == 3


def test_a_price_per_round_has_its_charts_and_no_shares(per_round, tmp_path):
    page = write_report(shutil.copytree(per_round / "run", tmp_path / "run")).read_text()
    assert page.count("<img") == 5
    assert "Share" not in page and 'id="settlement"' not in page


def test_a_report_can_be_drawn_while_the_run_is_going(tmp_path):
    with Ledger(tmp_path) as ledger:
        ledger.begin(opening(), START)
        assert "No round has ended yet" in write_report(tmp_path).read_text()
        commit(ledger, 1, metrics={"loss": 0.25})
        page = write_report(tmp_path).read_text()
        assert "0.250 loss" in page
        assert "still going" in page
        commit(ledger, 2)


@pytest.mark.parametrize(
    ("mechanism", "options", "expected"),
    [
        ("auction", {}, "It paid out"),
        ("fedavg", {"validation": False}, "Not measured"),
        ("verified", {"observe": True}, "Nobody was charged"),
    ],
)
def test_other_kinds_of_run_are_told_as_they_are(tmp_path, mechanism, options, expected):
    federate(tmp_path, mechanism=BUILT_IN[mechanism](), rounds=5, **options)
    assert expected in write_report(tmp_path).read_text()


def test_runs_are_compared_under_names_that_tell_them_apart(run, tmp_path, fmfl):
    other = write(tmp_path / "[red]" / "run", [None], settings={"seed": 7})
    screen = fmfl("compare", run, other, "--out", tmp_path / "both.html")
    assert re.search(r"run +\[red\]/run", screen)
    assert re.search(r"Rounds +12 +1 \(unfinished\)", screen)
    assert re.search(rf"Accuracy +{summarise(run).accuracy:.1%} +–", screen)
    assert "<th>seed</th><td>–</td><td>7</td>" in (tmp_path / "both.html").read_text()
    with pytest.raises(FmflError, match=r"an \.html file"):
        fmfl("compare", run, "--out", run / "ledger.sqlite")


@pytest.fixture
def browse(tmp_path):
    """Load a page in a real browser that can reach no host, and return what the probe saw."""
    if not CHROMIUM:
        pytest.skip("needs chromium")

    def probe(page, width):
        (tmp_path / "probe.html").write_text(PROBE.format(page=page.as_uri(), width=width))
        switches = [
            *("--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage"),
            *("--disable-background-networking", "--no-proxy-server"),
            "--host-resolver-rules=MAP * ~NOTFOUND",
            "--allow-file-access-from-files",
            f"--user-data-dir={tmp_path / 'profile'}",
        ]
        command = [CHROMIUM, *switches, "--dump-dom", (tmp_path / "probe.html").as_uri()]
        dom = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120)
        seen = json.loads(html.unescape(re.findall("<pre>(.*)</pre>", dom.stdout)[-1]))
        assert seen["images"]
        assert all(seen["images"])
        assert (seen["overflow"], seen["injected"], seen["fetches"]) == (0, 0, 0)
        return seen

    return probe


def test_in_a_browser_500_silos_are_all_there_and_the_answers_come_first(tmp_path, browse):
    names = [f"silo-{number}" for number in range(500)]
    seen = browse(write_report(crowd(tmp_path / "run", names)), 1280)
    assert sorted(seen["names"]) == sorted(names)
    assert seen["answers"][1] == "167 of 500 members"
    assert seen["answersEnd"] < 900


def test_in_a_phones_browser_awkward_names_stay_text(tmp_path, browse):
    seen = browse(write_report(crowd(tmp_path / "<b>run", AWKWARD)), 400)
    assert sorted(seen["names"]) == sorted(name.replace("\x00", "") for name in AWKWARD)


def test_in_a_phones_browser_awkward_classes_and_answers_stay_text(run, browse):
    sample = SampleAnswer(prompt=AWKWARD[-1], expected="", before=AWKWARD[0], after=AWKWARD[1])
    confusion = cells([[1234] * len(AWKWARD)] * len(AWKWARD), AWKWARD)
    close_with(run, classifier(confusion=confusion, samples=[sample], notes=AWKWARD))
    seen = browse(write_report(run), 400)
    assert seen["answers"][:2] == ["90.0% accuracy", "1 of 4 members"]
    assert seen["billsEnd"] <= 400


def test_in_a_browser_a_comparison_draws(run, tmp_path, browse):
    write_comparison([run, crowd(tmp_path / "_<b>", AWKWARD)], tmp_path / "both.html")
    assert len(browse(tmp_path / "both.html", 1280)["images"]) == 3
