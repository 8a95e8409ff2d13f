"""What a user does with a trained adapter: load it with PEFT, export it, and predict with it."""

import csv
import io
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

from benchmarks.training_baseline import PlainPeft
from fmfl_flower.cli import app
from fmfl_flower.errors import FmflError
from fmfl_flower.training.corpus import load_corpus
from fmfl_flower.training.data_settings import DataSettings
from fmfl_flower.training.export import export
from fmfl_flower.training.jobs import Job
from fmfl_flower.training.settings import ModelSettings, TrainSettings
from fmfl_flower.training.trainer import Trainer

MANUAL = Path(__file__).parents[2] / "docs" / "models.md"


def fmfl(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return list(csv.reader(io.StringIO(result.stdout)))


def test_the_default_model_learns_and_the_manuals_recipe_reproduces_it(tmp_path):
    corpus = load_corpus(DataSettings())
    trainer = Trainer(ModelSettings(), TrainSettings(steps=25, device="cpu"), corpus.task)
    own, held_out = corpus.train.select(range(1000)), corpus.train.select(range(1000, 1060))
    (trained,) = trainer.train([Job(trainer.initial_adapter(0), trainer.prepare(own), seed=0)])
    predicted = trainer.logits(trained.adapter, trainer.prepare(held_out)).argmax(axis=1)
    assert np.mean(predicted == held_out.labels) > 0.4

    trainer.save(trained.adapter, tmp_path / "adapter")
    for number, (_, image) in enumerate(next(held_out.blocks())):
        image.save(tmp_path / f"{number}.png")
    (recipe,) = re.findall(r"```python\n(import json.*?)```", MANUAL.read_text(), re.S)
    use = "from PIL import Image\nimages = [Image.open(f'{n}.png') for n in range(60)]\n"
    use += "print(*classify(images, 'adapter'))"
    output = subprocess.check_output([sys.executable, "-c", recipe + use], cwd=tmp_path, text=True)
    assert output.split() == list(map(str, predicted))


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [
        *(("image-classification", name) for name in ("vit", "dinov2", "resnet")),
        *(("text-classification", name) for name in ("bert", "gpt2")),
    ],
)
def test_a_merged_classifier_predicts_as_the_adapter_did(bench, tmp_path, kind, architecture):
    made = bench(kind, architecture)
    made.trainer.save(made.adapter, tmp_path / "adapter")
    expected = torch.from_numpy(made.trainer.logits(made.adapter, made.shard)).softmax(dim=1)

    fmfl("export", tmp_path)

    pipeline = transformers.pipeline(kind, str(tmp_path / "model"), device="cpu")
    for ranking, chances in zip(pipeline(made.inputs, top_k=3), expected, strict=True):
        found = {entry["label"]: entry["score"] for entry in ranking}
        assert found == pytest.approx(dict(zip("012", chances.tolist(), strict=True)), abs=1e-4)
    with pytest.raises(FmflError, match="already exists"):
        fmfl("export", tmp_path)


def test_a_merged_language_model_answers_as_the_adapter_does(bench, tmp_path):
    made = bench("instruction-tuning", "llama")
    plain = PlainPeft(made.trainer, tmp_path / "adapter")
    plain.wear(made.adapter)
    asked = [{"role": "user", "content": "w1 w2"}]
    prompt = plain.processor.apply_chat_template(
        asked, add_generation_prompt=True, return_tensors="pt"
    )
    tokens = plain.model.generate(**prompt, max_new_tokens=6)[0, -6:]
    expected = plain.processor.decode(tokens, skip_special_tokens=True)
    made.trainer.save(made.adapter, tmp_path / "adapter")

    fmfl("export", tmp_path)

    pipeline = transformers.pipeline("text-generation", str(tmp_path / "model"), device="cpu")
    (reply,) = pipeline(asked, max_new_tokens=6, do_sample=False)
    assert reply["generated_text"][-1]["content"].strip() == expected
    assert fmfl("predict", tmp_path, "--text", "w1 w2", "--max-tokens", 6)[1] == ["w1 w2", expected]


def test_predict_labels_tables_and_typed_text(bench, tmp_path):
    made = bench("text-classification", "bert")
    made.trainer.save(made.adapter, tmp_path / "adapter")
    (tmp_path / "new.csv").write_text("Text\n" + "\n".join(made.inputs))
    expected = made.trainer.logits(made.adapter, made.shard).argmax(axis=1)

    header, typed, *rows = fmfl("predict", tmp_path, tmp_path / "new.csv", "--text", "=1+1")

    assert header == ["input", "label", "probability"]
    assert typed[0] == "'=1+1"
    assert [row[:2] for row in rows] == [
        [x, str(y)] for x, y in zip(made.inputs, expected, strict=True)
    ]


def test_terminal_escapes_in_labels_and_inputs_stay_text(bench, tmp_path):
    trainer = bench("text-classification", "bert").trainer
    task = trainer.task.model_copy(update={"classes": ("\x1b[2Jred", "b")})
    trainer = Trainer(trainer.model_settings, trainer.train_settings, task)
    trainer.save(trainer.initial_adapter(0), tmp_path)

    _, row = fmfl("predict", tmp_path, "--text", "w1\x9b0m\tw2\rw3")

    assert row[:2] == ["w1\\x9b0m\tw2\\rw3", "\\x1b[2Jred"]


def test_an_export_that_finds_no_room_says_so_and_leaves_nothing(bench, tmp_path):
    resource = pytest.importorskip("resource")
    made = bench("text-classification", "bert")
    made.trainer.save(made.adapter, tmp_path / "adapter")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        with pytest.raises(FmflError, match=r"Cannot write .*disk has room"):
            export(tmp_path, tmp_path / "model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.iterdir()] == ["adapter"]


def test_a_run_from_an_export_keeps_its_head_for_the_same_classes_only(bench, tmp_path):
    made = bench("text-classification", "roberta")
    made.trainer.save(made.adapter, tmp_path / "adapter")
    export(tmp_path, tmp_path / "model")

    def first_logits(*classes):
        task = made.trainer.task.model_copy(update={"classes": classes})
        trainer = Trainer(ModelSettings(name=str(tmp_path / "model")), TrainSettings(), task)
        return trainer.logits(trainer.initial_adapter(0), trainer.prepare(made.rows))

    trained = made.trainer.logits(made.adapter, made.shard)
    np.testing.assert_allclose(first_logits("2", "0", "1"), trained[:, [2, 0, 1]], atol=1e-4)
    assert not first_logits("0", "1", "other").any()


def test_predict_labels_a_folder_of_images(bench, tmp_path):
    made = bench()
    made.trainer.save(made.adapter, tmp_path / "adapter")
    for number, image in enumerate(made.inputs):
        image.save(tmp_path / f"{number:02}.png")
    expected = made.trainer.logits(made.adapter, made.shard).argmax(axis=1)

    _, *rows = fmfl("predict", tmp_path / "adapter", tmp_path)

    assert [(Path(row[0]).stem, int(row[1])) for row in rows] == [
        (f"{number:02}", label) for number, label in enumerate(expected)
    ]
    with pytest.raises(FmflError, match="classifies images"):
        fmfl("predict", tmp_path, "--text", "a cat")
    with pytest.raises(FmflError, match="holds no adapter"):
        fmfl("predict", tmp_path.parent, tmp_path)
