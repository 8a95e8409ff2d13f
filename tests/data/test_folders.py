"""Folders, workbooks and splits: every file is read, or named as unused."""

import base64
import gzip
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from PIL import Image

from fmfl_flower.errors import FmflError
from fmfl_flower.training.pictures import decode
from fmfl_flower.training.task import TaskSpec
from fmfl_flower.training.unlabelled import unlabelled_rows
from tests.data.reading import contents, inputs, load, table, unused

# A red image of 16 by 8 pixels. The library that reads HEIC cannot write it.
RED_HEIC = base64.b64decode(
    "AAAAHGZ0eXBoZWljAAAAAG1pZjFoZWljbWlhZgAAAXxtZXRhAAAAAAAAACFoZGxyAAAAAAAAAABwaWN0AAAAAAAAAA"
    "AAAAAAAAAAACJpbG9jAAAAAERAAAEAAQAAAAABoAABAAAAAAAAADQAAAAjaWluZgAAAAAAAQAAABVpbmZlAgAAAAAB"
    "AABodmMxAAAAAA5waXRtAAAAAAABAAAA/GlwcnAAAADcaXBjbwAAAHVodmNDAQNwAAAAkAAAAAAAHvAA/P34+AAADw"
    "NgAAEAGEABDAH//wNwAAADAJAAAAMAAAMAHroCQGEAAQApQgEBA3AAAAMAkAAAAwAAAwAeoCCBBZbqrprm4CGgwIAA"
    "AAyAAAADAIRiAAEABkQBwXPBiQAAABNjb2xybmNseAABAA0ABoAAAAAUaXNwZQAAAAAAAABAAAAAQAAAAChjbGFwAA"
    "AAEAAAAAEAAAAIAAAAAf///9AAAAAC////yAAAAAIAAAAQcGl4aQAAAAADCAgIAAAAGGlwbWEAAAAAAAAAAQABBYEC"
    "AwWEAAAAPG1kYXQAAAAwKAGvEyFmY0D4EPdn/+u8Ff+Vaz/zN7HpzshHQMDSIICbQEiTXVALFhCAh3alVtz4"
)


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "old" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.fixture
def photos(save):
    def write(*names):
        for shade, name in enumerate(names):
            save(f"p/{name}", Image.new("L", (4, 4), shade))
        return "p"

    return write


def test_a_folder_of_mixed_formats_is_read_whole_and_the_rest_is_named(save):
    save("d/jan.csv", table("a"))
    save("d/feb.csv.gz", gzip.compress(table("b").encode()))
    workbook("d/mar.xlsx", rows=[["text", "label"], ["x", "c"]])
    with zipfile.ZipFile("d/apr.jsonl.zip", "w") as archive:
        archive.writestr("apr.jsonl", '{"text": "x", "label": "d"}')
    for name in ("may.numbers", ".old/june.csv", "sample_submission.csv", ".DS_Store", "~$a.xlsx"):
        save(f"d/{name}", "?")
    save("d/july.csv", "text,label\n")
    save("d/logo.png", Image.new("L", (2, 2)))
    corpus = load("d")
    assert corpus.task.classes == ("a", "b", "c", "d")
    names = {"may.numbers", ".old", "sample_submission.csv", "july.csv", "logo.png"}
    assert unused(corpus).keys() == names
    assert all(name in str(corpus.inventory) for name in names)


def test_a_workbook_gives_its_sheets_of_rows_and_names_the_others():
    path = workbook(
        "book.xlsx",
        notes=[["Ask the front desk"]],
        march=[["Tickets"], [], [None, "Text", "Label"], [None, "x", 1], [None, 404, 2.0]],
        april=[["label", "text"], ["01", "y"]],
        key=[["label", "description"], [1, "a refund"]],
        old=[["text", "label"], ["z", 9]],
        test=[["text", "label"], ["t", 1]],
        blank=[],
    )
    corpus = load(path)
    assert contents(corpus) == [("x", "1"), ("404", "2"), ("y", "01")]
    assert inputs(corpus.test) == ["t"]
    assert unused(corpus).keys() == {f"book.xlsx (sheet {n})" for n in ("notes", "key", "old")}
    with pytest.raises(FmflError, match=r"\(sheet s\), row 4: 'label' is empty"):
        load(workbook("gap.xlsx", s=[[], ["text", "label"], ["x", "a"], ["y", None]]))


@pytest.mark.parametrize(
    ("files", "test", "left"),
    [
        ("hr sales dev", None, ""),
        ("hr training dev", None, ""),
        ("valid invalid", None, ""),
        ("march test_results", None, ""),
        ("march test", "test", ""),
        ("train dev", "dev", ""),
        ("train test validation", "test", "validation"),
        ("tickets_train tickets_test", "tickets_test", ""),
        ("TrainingSet TestSet", "TestSet", ""),
        ("en/train/0 en/val/1", "en/val/1", ""),
    ],
)
def test_only_a_name_that_means_a_split_is_held_out(save, files, test, left):
    for name in files.split():
        save(f"d/{name}.csv", table("a", "b", text=name))
    corpus = load("d")
    held = {text.split()[0] for text in inputs(corpus.test)} if corpus.test else {None}
    trained = {text.split()[0] for text in inputs(corpus.train)}
    assert (held, trained) == ({test}, set(files.split()) - {test, left})
    assert list(unused(corpus)) == [f"{left}.csv"] * bool(left)


@pytest.mark.parametrize("hidden", [table(-1, -1), table("", ""), "id,text\n1,x\n"])
def test_a_test_split_without_labels_gives_way_to_validation(save, hidden):
    save("d/train.csv", table(0, 1))
    save("d/validation.csv", table(1))
    save("d/test.csv", hidden)
    corpus = load("d")
    assert (corpus.task.classes, corpus.test.labels.tolist()) == (("0", "1"), [1])
    assert unused(corpus) == {"test.csv": "a split without labels"}
    with pytest.raises(FmflError, match="has no labels"):
        load("d/train.csv", test="d/test.csv")


def test_minus_one_is_a_class_where_training_has_it(save):
    save("d/train.csv", table(-1, 1))
    save("d/test.csv", table(-1))
    assert load("d").test.labels.tolist() == [0]


def test_a_named_test_file_in_the_training_folder_is_not_trained_on(save):
    save("d/march.csv", table("a", "b"))
    corpus = load("d", test=save("d/april.csv", table("a", text="april")))
    assert (len(corpus.train), inputs(corpus.test)) == (2, ["april 0"])


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Training", "Testing"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("pets/training_set", "pets/test_set"),
        ("train_test/TRAIN", "train_test/Valid"),
    ],
)
def test_folders_of_splits_are_not_classes(photos, train, test):
    corpus = load(photos(f"{train}/cat/1.png", f"{train}/dog/a/1.png", f"{test}/dog/2.png"))
    assert corpus.task.classes == ("cat", "dog")
    assert (corpus.train.labels.tolist(), corpus.test.labels.tolist()) == ([0, 1], [1])


def test_images_beside_the_splits_are_named(photos, save):
    names = ("train/cat/1.png", "train/dog/1.png", "test/1.png", "pred/pred/1.png", "cover.png")
    corpus = load(photos(*names))
    assert (len(corpus.train), corpus.test) == (2, None)
    assert unused(corpus).keys() == {"test", "pred", "cover.png"}


def test_a_class_may_be_called_train(photos):
    assert load(photos("train/1.png", "car/1.png")).task.classes == ("car", "train")


def test_two_levels_that_could_each_be_the_classes_are_asked_about(photos):
    path = photos("north/cat/1.png", "north/dog/1.png", "south/cat/1.png", "south/dog/1.png")
    with pytest.raises(FmflError, match=r"folders \(north, south\) or their subfolders \(cat, dog"):
        load(path)
    corpus = load(path, target_column="subfolder", silo_column="folder")
    assert (corpus.task.classes, list(corpus.silos)) == (("cat", "dog"), ["north", "south"])


def test_heic_is_read_and_no_class_vanishes_unnamed(photos, save):
    path = photos("cat/1.png", "cat/2.png", "@eaDir/x/1.png", "cat/@eaDir/1.png/thumb.jpg")
    save("p/dog/IMG_1.HEIC", RED_HEIC)
    save("p/fox/1.cr2", "raw")
    save("p/classes.csv", "class,height\ncat,4\n")
    corpus = load(path)
    assert [label for _, label in contents(corpus)] == ["cat", "cat", "dog"]
    dog = decode("", inputs(corpus.train)[2])
    assert dog.size == (16, 8)
    assert dog.getpixel((0, 0)) == pytest.approx((255, 0, 0), abs=3)
    assert unused(corpus).keys() == {"1.cr2", "classes.csv"}


def test_images_that_a_table_leaves_out_are_named(photos, save):
    path = photos("a/1.png", "b/2.png", "b/3.png")
    save("p/labels.csv", "file,label\na\\1.png,cat\nb/2.png,dog\n")
    corpus = load(path)
    assert (corpus.task.classes, list(unused(corpus))) == (("cat", "dog"), ["3.png"])


@pytest.mark.parametrize(
    ("dtype", "black", "white"),
    [
        (np.uint16, 0, 4095),
        (np.uint16, 0, 65535),
        (np.uint16, 29000, 31000),
        (np.int32, -1000, 3000),
        (np.float32, 0, 1),
        (np.float32, -3, 3),
    ],
)
def test_deep_images_share_one_scale_in_training_and_in_prediction(save, dtype, black, white):
    ramp = np.linspace(black, white, 256)[None].astype(dtype)
    save("p/a/whole.tif", Image.fromarray(ramp))
    dark = save("p/b/dark.tif", Image.fromarray(ramp[:, :64]))
    corpus = load("p")
    task = TaskSpec.model_validate_json(corpus.task.model_dump_json())
    new = inputs(unlabelled_rows([Path(dark)], [], task)[0])
    for image in inputs(corpus.train) + inputs(load("p", task).train) + new:
        shades = np.asarray(decode("", image))[0, :, 0]
        assert shades == pytest.approx(np.arange(len(shades)), abs=1)


def test_a_task_of_ordinary_images_is_stored_without_a_scale(photos):
    assert "pixel_ranges" not in load(photos("a/1.png", "b/1.png")).task.model_dump()
