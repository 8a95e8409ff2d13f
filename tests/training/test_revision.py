"""An adapter stays tied to its weights, and outlives a release of transformers."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants
from safetensors.torch import load_file, save_file

from benchmarks.training_models import random_data
from fmfl_flower.errors import FmflError
from fmfl_flower.training.export import export, merge
from fmfl_flower.training.prediction import merged_logits
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.saving import find_adapter
from fmfl_flower.training.settings import ModelSettings, TrainSettings
from fmfl_flower.training.trainer import Trainer


def change_weights(folder):
    weights = load_file(folder / "model.safetensors")
    changed = {name: 2 * weight for name, weight in weights.items()}
    save_file(changed, folder / "changed", metadata={"format": "pt"})
    (folder / "changed").replace(folder / "model.safetensors")


def test_changed_weights_in_a_folder_are_refused_by_name(bench, tmp_path):
    made = bench("text-classification", "bert")
    folder, task = (
        shutil.copytree(made.trainer.model_settings.name, tmp_path / "base"),
        made.trainer.task,
    )
    (folder / "README.md").write_text("A copy")
    trainer = Trainer(ModelSettings(name=str(folder)), TrainSettings(), task)
    assert trainer.model_settings.revision == made.trainer.model_settings.revision
    trainer.save(trainer.initial_adapter(0), tmp_path / "adapter")

    change_weights(folder)

    refusal = f"The weights in {re.escape(str(folder))} are not those of this run"
    with pytest.raises(FmflError, match=refusal):
        Trainer(trainer.model_settings, TrainSettings(), task)
    with pytest.raises(FmflError, match=refusal):
        export(tmp_path, tmp_path / "model")


def test_a_hub_model_keeps_its_commit_when_its_branch_moves(bench, tmp_path, monkeypatch):
    made = bench("text-classification", "bert")
    cached, first, second = tmp_path / "hub/models--acme--tiny", "a" * 40, "b" * 40
    for commit in (first, second):
        shutil.copytree(made.trainer.model_settings.name, cached / "snapshots" / commit)
    change_weights(cached / "snapshots" / second)
    (cached / "snapshots" / second / "tokenizer.json").write_text("damaged")
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(first)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    settings = made.trainer.model_settings.model_copy(
        update={"name": "acme/tiny", "revision": None}
    )
    server = Trainer(settings, TrainSettings(), made.trainer.task)
    server.save(made.adapter, tmp_path / "adapter")

    (cached / "refs/main").write_text(second)

    expected = made.trainer.logits(made.adapter, made.shard)
    silo = Trainer(server.model_settings, TrainSettings(), made.trainer.task)
    np.testing.assert_allclose(silo.logits(made.adapter, made.shard), expected, atol=1e-5)
    np.testing.assert_allclose(merged_logits(merge(tmp_path), made.shard), expected, atol=1e-4)
    card = find_adapter(tmp_path)[1]
    assert card.model.revision == first
    assert card.libraries["transformers"] == transformers.__version__
    with pytest.raises(FmflError, match=r"at model\.revision 'gone'"):
        Trainer(settings.model_copy(update={"revision": "gone"}), TrainSettings(), card.task)


@pytest.fixture
def older(tmp_path, monkeypatch):
    """What older/make.py wrote under transformers 5.17, and the images that it scored."""
    with tarfile.open(Path(__file__).parent / "older/transformers-5.17.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return random_data("image-classification", 4, size=8, classes=3)[1]


@pytest.mark.parametrize("name", ["default", "all-linear"])
def test_an_adapter_from_the_oldest_transformers_predicts_and_exports(older, name):
    expected = torch.tensor(json.loads(Path(name, "expected.json").read_text())["logits"])
    merged = merge(Path(name))
    found = merged_logits(merged, merged.encode(Rows.of(older)))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)

    export(Path(name), Path("model"))

    rankings = transformers.pipeline("image-classification", "model", device="cpu")(older)
    best = expected.softmax(dim=1).max(dim=1).values.tolist()
    assert [ranking[0]["score"] for ranking in rankings] == pytest.approx(best, abs=5e-3)


def test_a_flat_adapter_from_the_oldest_transformers_keeps_its_meaning(older):
    card, facts = (
        find_adapter(Path("default"))[1],
        json.loads(Path("default/expected.json").read_text()),
    )
    trainer = Trainer(card.model, TrainSettings(device="cpu"), card.task)
    found = trainer.logits(np.float32(facts["flat"]), trainer.prepare(Rows.of(older)))
    np.testing.assert_allclose(found, facts["logits"], atol=1e-4)
