"""What was read, in words and as a digest."""

import pytest
from PIL import Image
from typer.testing import CliRunner

from fmfl_flower.cli import app
from fmfl_flower.training.corpus import load_corpus
from fmfl_flower.training.data_settings import DataSettings
from tests.data.reading import load, table

NORTH = "Tickets\n,text,label,agent\n0,lost card,card,x\n1,Lost  card,card,y\n2,pay me,refund,z\n"
SOUTH = "text,label\npay me,card\nlocked out,login\n"


@pytest.fixture
def federation(save):
    def read(north=NORTH, south=SOUTH, test="text,label\nlocked out,login\nhm,other\n", at="."):
        silos = {"north": save(f"{at}/north.csv", north), "south": save(f"{at}/s/all.csv", south)}
        return load_corpus(DataSettings(silos=silos, test=save(f"{at}/held.csv", test)))

    return read


def test_the_inventory_says_what_was_read(federation):
    assert str(federation().inventory).splitlines() == [
        "Read 5 rows and 2 test rows for text-classification.",
        "  north: north.csv (3 rows)",
        "  south: s/all.csv (2 rows)",
        "  test: held.csv (2 rows)",
        "The model learns 'label' from 'text'.",
        "Columns not used: '(column 1)', 'agent' in north.csv.",
        "Lines not used: 1 above the header in north.csv.",
        "4 classes: 'card' (3), 'login' (1), 'refund' (1), 'other' (0).",
        "Classes with no rows to train on: 'other'.",
        "Repeated rows: 1 within a silo (1 in north), 1 between silos, "
        "1 between training and test.",
        "Inputs that occur under more than one label: 1.",
    ]
    assert "only a simulation uses): held.csv" in str(federation().without_test().inventory)


def test_long_lists_are_shortened_and_escapes_stay_text(save):
    for number in range(200):
        save(f"d/\x1b[2J{number}.csv", table(f"c{number}", f"c{number}", "\x1b[31mred\nline"))
        save(f"d/{number}.pdf", "?")
    text = str(load("d").inventory)
    assert len(text) < 1500
    assert all(line.isprintable() for line in text.split("\n"))
    assert all(part in text for part in ("201 classes: '\\x1b[31mred\\nline' (200)", "199 more"))


def test_init_shows_what_was_read_even_if_the_rows_are_too_few(save):
    few = CliRunner().invoke(app, ["init", save("few.csv", table("a", "b"))])
    assert "few.csv (2 rows)" in few.output
    assert "too few" in str(few.exception)
    enough = CliRunner().invoke(app, ["init", save("a.csv", table(*"ab" * 200))])
    assert "2 classes: 'a' (200), 'b' (200)." in enough.output
    assert "8 silos (8 honest) hold 280 rows" in enough.output


def test_the_digest_follows_the_rows_and_not_the_files(federation):
    first = federation()
    resaved = federation(south="Label;Text\r\ncard;pay me\r\nlogin;locked out", at="moved")
    assert resaved.digest == first.digest
    for south in (
        "text,label\nlocked out,login\npay me,card\n",
        SOUTH.replace("pay me", "Pay me"),
        SOUTH.replace("card", "a new class"),
        SOUTH + "more,card\n",
    ):
        other = federation(south=south)
        assert other.digest != first.digest
        assert {n for n, d in first.digests.items() if other.digests[n] != d} == {"silo south"}
    assert federation(test="text,label\nx,card\n").digest != first.digest


def test_the_digest_sees_who_holds_a_row_and_an_images_pixels(save):
    def digest(*owners):
        rows = [{"text": "x", "label": n % 2, "site": site} for n, site in enumerate(owners)]
        return load(save("a.jsonl", rows), silo_column="site").digest

    assert digest(*"nnss") != digest(*"ssnn") != digest(*"snns")
    save("p/a/1.png", Image.new("L", (2, 2), 1))
    save("p/b/1.png", Image.new("L", (2, 2), 2))
    before = load("p").digest
    save("p/b/1.png", Image.new("L", (2, 2), 3))
    assert load("p").digest != before
