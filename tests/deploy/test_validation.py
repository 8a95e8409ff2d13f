"""The rows on which a deployed run measures and reports."""

from fmfl_flower.deploy.validation import draw_rows
from fmfl_flower.training.corpus import load_corpus
from fmfl_flower.training.data_settings import DataSettings
from tests.books.drafts import write


def test_a_new_run_keeps_repeats_apart_and_an_older_run_keeps_its_draw(tmp_path):
    rows = "".join(f"parcel number {n} came,{'ab'[n % 2]}\n" for n in range(40))
    (tmp_path / "own.csv").write_text("text,label\n" + rows * 2)
    corpus, run = load_corpus(DataSettings(path=str(tmp_path / "own.csv"))), tmp_path / "run"

    def draw(size=20):
        return draw_rows(corpus, run, size=size, test_size=100, seed=0)

    new = draw()
    assert len(new.validation) == 20 and len(new.test) < 60
    write(run, [])
    assert (len(draw().test), draw().files) == (60, {})
    for name, text in new.files.items():
        (run / name).write_text(text)
    assert len(draw().test) == len(new.test)
    assert len(draw(size=30).validation) == 20
