import bz2
import gzip
import json
import lzma

import datasets
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image

from fmfl_flower.errors import FmflError
from fmfl_flower.training.corpus import load_corpus
from fmfl_flower.training.data_settings import DataSettings
from fmfl_flower.training.pictures import decode
from fmfl_flower.training.task import TaskSpec
from tests.data.reading import contents, inputs, load

CLEAN = 'text,label\n"Café, please",food\n"two\nlines",NA\n'
TICKETS = [("Café, please", "food"), ("two\nlines", "NA")]
RED, WHITE = (255, 0, 0), (255, 255, 255)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clean.csv", CLEAN),
        ("bom [1].CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("semicolons.csv", 'sep=;\nText; Label \nCafé, please;food \n"two\nlines";NA\n'),
        ("tabs.tsv", 'label\ttext\nfood\tCafé, please\nNA\t"two\nlines"'),
        ("title.csv", "Tickets, March\n\n" + CLEAN.replace("food\n", "food\n,\n\n") + ",,\n"),
        ("known-title.csv", "Review,,\n" + CLEAN),
        ("index.csv", ',id,text,label\n0,7,"Café, please",food\n1,8,"two\nlines",NA\n'),
        ("joined.csv", CLEAN.replace("food\n", "food\ntext,label\n")),
        ("own-names.csv", CLEAN.replace("text,label", "Customer said,Category")),
        (
            "lines.jsonl",
            "\ufeff" + "\r\n\r\n".join(json.dumps({"text": t, "Label": y}) for t, y in TICKETS),
        ),
        ("unicode.csv", CLEAN.encode("utf-16")),
        ("a.csv.gz", gzip.compress(CLEAN.encode())),
        ("a.csv.bz2", bz2.compress(CLEAN.encode())),
        ("a.CSV.xz", lzma.compress(CLEAN.encode())),
        ("a.csv.zst", pa.compress(CLEAN.encode(), "zstd", asbytes=True)),
        ("spaced.csv", 'label, text\nfood, "Café, please"\nNA, "two\nlines"'),
        ("preamble.csv", "Category,Support\n\n" + CLEAN),
        ("list.json", json.dumps([{"label": y, "text": t} for t, y in TICKETS], indent=2)),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_file_as_people_save_it_gives_the_clean_result(save, name, text):
    corpus = load(save(name, text))
    assert corpus.task == TaskSpec(kind="text-classification", classes=("NA", "food"))
    assert contents(corpus) == TICKETS


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", CLEAN + "\nno label,\n", "a.csv, line 6: 'label' is empty"),
        ("a.csv", CLEAN + ",food\n", "a.csv, line 5: 'text' is empty"),
        ("a.csv", CLEAN + "one, two,food\n", "line 5 has more cells"),
        ("a.csv", CLEAN + '"open,food\nx,NA\n', "line 5: .* Check its quotes"),
        ("a.csv", CLEAN + "x,Food\n", "'Food' and 'food' differ only in case"),
        ("a.csv", CLEAN + "x,food.\n", "'food' and 'food.' differ only"),
        ("a.csv", "number,label\n1,a\n2,b\n", "Set data.input_column"),
        ("a.csv", CLEAN.encode("cp1252"), "not UTF-8"),
        ("a.csv", "hello,food\nbye,other\n", "no header row"),
        ("a.csv", "", "no header row"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "text,label\nx,same\n", "needs 2 to"),
        ("a.csv", "text,label,Label\nx,a,b\n", "two columns called 'Label'"),
        ("a.csv", "text,topic,intent\nx,a,b\n", "Set data.target_column"),
        ("a.csv", "subject,notes,label\nx,y,a\n", "Set data.input_column"),
        ("a.jsonl", '{"text": "x", "label": "a"}\n\n{"text": "y"', "line 3 is not one whole"),
        ("a.jsonl", '{"text": "x", "label": "a"}\n{"text": "y"}', "line 2: 'label' is empty"),
        ("a.jsonl", '{"text": "x", "label": ["a"]}\n{"text": "y", "label": ["b"]}', "one value"),
        ("a.parquet", "not Parquet", "Cannot read a.parquet"),
        ("a.xlsx", "no workbook", "Cannot read a.xlsx"),
        ("a.csv", "text,label\nx,0\ny,1\nz,1\nTotal,2\n", "line 5 is a total"),
        ("a.csv", CLEAN + "x,#N/A\n", "line 5: 'label' is #N/A, a spreadsheet's error"),
        ("a.jsonl", '{"messages": [{"speaker": "a", "says": "b"}]}', "a chat is a list of"),
        ("a.docx", "", "is not a CSV, JSON Lines, Excel or Parquet file"),
        ("a.csv.gz", gzip.compress(CLEAN.encode())[:-12], "Cannot read a.csv.gz"),
        ("a.csv", CLEAN + '"so good,food\nbad,NA\nshe said no",NA\n', "line 5: a quote joins 3"),
        ("a.csv", "said,queue\nx,a\ny,b\nz,c\nw,topic\nv,a\n", "no header row"),
        ("a.jsonl", '{"text": "x \\ud83d", "label": "a"}', "half of a character"),
        ("a.jsonl", '{"text": ' + "[" * 5000, "line 1 is (nested too deeply|not one whole)"),
        pytest.param("a.jsonl", '{"text": "' + "x" * 16_000_000, "line 1 has over", id="long line"),
        pytest.param("a.csv", CLEAN + "x" * 4_000_001 + ",NA", "line 5 has 4,000,001", id="long"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_faulty_file_is_named_with_the_cause(save, name, text, message):
    with pytest.raises(FmflError, match=message):
        contents(load(save(name, text)))


@pytest.mark.parametrize("path", ["tickets", "data/tickets.csv", "./data/tickets", "/no/such"])
def test_a_missing_path_is_not_sought_on_the_hub(path):
    with pytest.raises(FmflError, match="There is no file or folder"):
        load(path)


def test_labels_stay_the_text_that_they_are(save):
    labels = ["None", "01", "1", "NA", "10", "2", "2024-01-02", "1.10", "1.1"]
    from_csv = load(save("a.csv", "text,label\n" + "".join(f"x,{y}\n" for y in labels)))
    from_json = load(
        save("a.jsonl", [{"text": "x", "label": 1 if y == "1" else y} for y in labels])
    )
    assert contents(from_csv) == contents(from_json) == [("x", label) for label in labels]
    assert "read as classes: 'NA', 'None'. If they mark" in str(from_csv.inventory)
    assert from_csv.task.classes[:4] == ("01", "1", "2", "10")


def test_an_accent_is_one_label_however_it_is_encoded(save):
    corpus = load(save("a.csv", "text,label\nx,caf\u00e9\ny,cafe\u0301\nz,tea\n"))
    assert corpus.train.labels.tolist() == [0, 0, 1]


def test_silos_with_their_own_files_share_one_vocabulary(save):
    silos = {
        "=1+1": save("north.csv", "text,label\nn1,refund\nn2,card\n"),
        "<b>x": save("south.jsonl", [{"Category": "login", "body": "s1"}]),
    }
    corpus = load_corpus(DataSettings(silos=silos))
    assert corpus.task.classes == ("card", "login", "refund")
    assert {name: rows.tolist() for name, rows in corpus.silos.items()} == {
        "=1+1": [0, 1],
        "<b>x": [2],
    }
    assert inputs(corpus.train.select([2, 0, 2])) == ["s1", "n1", "s1"]
    assert load("south.jsonl", corpus.task).train.labels.tolist() == [1]
    with pytest.raises(FmflError, match=r"west\.csv, line 3: the label 'fraud' is not one of"):
        load(save("west.csv", "text,label\nw1,card\nw2,fraud\n"), corpus.task)


def test_a_column_names_the_silos(save):
    path = save("a.csv", "Branch,said,queue\nsouth,x,a\nnorth,y,b\nsouth,z,b\n")
    corpus = load(path, silo_column="branch", target_column="queue")
    assert {name: rows.tolist() for name, rows in corpus.silos.items()} == {
        "north": [1],
        "south": [0, 2],
    }
    assert contents(corpus) == [("x", "a"), ("y", "b"), ("z", "b")]


def test_an_edited_file_is_read_afresh(save):
    first = load(save("a.csv", CLEAN))
    assert contents(load(save("a.csv", CLEAN.replace("food", "fuel"))))[0][1] == "fuel"
    assert contents(first) == TICKETS


@pytest.fixture
def stored_splits(tmp_path):
    features = datasets.Features(
        img=datasets.Image(), label=datasets.ClassLabel(names=["dog", "cat"])
    )
    for split, labels in {"train": [0, 1, 1], "test-00000-of-00001": [0]}.items():
        columns = {"img": [Image.new("RGB", (6, 4), RED)] * len(labels), "label": labels}
        path = tmp_path / "pets [1]" / f"{split}.parquet"
        datasets.Dataset.from_dict(columns, features).to_parquet(path)
    return "pets [1]"


def test_parquet_keeps_its_splits_and_class_names(stored_splits):
    corpus = load(stored_splits)
    assert corpus.task == TaskSpec(
        kind="image-classification", classes=("cat", "dog"), image_size=4
    )
    assert (corpus.train.labels.tolist(), corpus.test.labels.tolist()) == ([1, 0, 0], [1])


def test_a_hub_name_gives_what_its_files_give_and_is_not_announced(stored_splits, monkeypatch):
    def hub(name, subset):
        assert (name, subset) == ("someone/pets", "small")
        assert not datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
        train = datasets.Dataset.from_parquet("pets*/train.parquet", cache_dir="cache")
        hidden = train.map(lambda _: {"label": -1})
        return {"test": hidden, "train": train, "validation": train.select([1])}

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", True)
    monkeypatch.setattr(datasets, "load_dataset", hub)
    corpus = load("someone/pets", subset="small")
    assert contents(corpus) == contents(load(stored_splits))
    assert corpus.test.labels.tolist() == [0]


def test_images_are_read_as_a_person_sees_them(save, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save("pets/a/clear.png", Image.new("RGBA", (3, 3), (0, 0, 0, 0)))
    save("pets/a/deep.png", Image.new("I;16", (3, 3), 0x8000))
    save("pets/a/grey.png", Image.new("L", (5, 5), 70))
    save("pets/test/palette.gif", Image.new("RGB", (2, 2), RED).convert("P"))
    save("pets/test/phone/turned.JPG", Image.new("RGB", (8, 4), WHITE), exif=exif)
    for litter in (".DS_Store", "a/._grey.png", "a/Thumbs.db", "__MACOSX/a/x.png", "info.json"):
        save(f"pets/{litter}", "litter")
    (tmp_path / "pets/a/loop").symlink_to("..")

    corpus = load("pets")

    seen = [(decode("", path), label) for path, label in contents(corpus)]
    assert [(image.size, image.getpixel((0, 0)), label) for image, label in seen] == [
        ((3, 3), WHITE, "a"),
        ((3, 3), (128, 128, 128), "a"),
        ((5, 5), (70, 70, 70), "a"),
        ((2, 2), RED, "test"),
        ((4, 8), WHITE, "test"),
    ]


def test_image_folders_may_be_split_or_listed_in_a_table(save):
    for name in ("train/cat/1.png", "train/dog/1.png", "val/dog/2.png"):
        save(f"pets/{name}", Image.new("RGB", (4, 4)))
    corpus = load("pets")
    assert (corpus.train.labels.tolist(), corpus.test.labels.tolist()) == ([0, 1], [1])
    listed = load(
        save("list.csv", "file,label\npets/train/cat/1.png,cat\npets/train/dog/1.png,dog")
    )
    assert contents(listed) == contents(corpus)


def test_a_corrupt_or_unlabelled_image_is_named(save, tmp_path):
    save("pets/cat/1.png", Image.new("RGB", (4, 4)))
    save("pets/dog/cut.png", (tmp_path / "pets/cat/1.png").read_bytes()[:45])
    with pytest.raises(FmflError, match=r"dog/cut\.png: cannot read the image"):
        load("pets")
    save("pets/loose.png", Image.new("RGB", (4, 4)))
    with pytest.raises(FmflError, match=r"loose\.png has no label"):
        load("pets")


ASKED = [{"role": "user", "content": "Add.\n\n2 2"}, {"role": "assistant", "content": "4"}]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Add.\n\n2 2", "response": 4},
        {"instruction": "Add.", "input": "2 2", "output": "4"},
        {"instruction": "Add.", "context": "2 2", "response": "4", "category": "sums"},
        {"messages": ASKED, "topic": "sums"},
        {
            "conversations": [
                {"from": "human", "value": "Add.\n\n2 2"},
                {"from": "gpt", "value": "4"},
            ]
        },
        {"prompt": ASKED[:1], "completion": ASKED[1:]},
        {"prompt": ASKED[:1], "completion": "4"},
        {"prompt": "Add.\n\n2 2", "completion": ASKED[1:]},
        {"messages": ASKED, "answer": "four"},
    ],
)
def test_the_usual_layouts_of_instructions_give_one_chat(save, row):
    corpus = load(save("a.jsonl", [row]))
    assert corpus.task == TaskSpec(kind="instruction-tuning")
    assert inputs(corpus.train) == [ASKED]


def test_the_digits_are_the_default():
    corpus = load_corpus(DataSettings())
    assert np.bincount(corpus.train.labels).sum() == 1797
    with pytest.raises(FmflError, match="still the demo's"):
        load_corpus(DataSettings(silo_column="branch"))
