"""Each family trains as plain PEFT does and exports what it trained, or is refused."""

import logging

import numpy as np
import pytest
import torch
import transformers

from benchmarks.model_families import check_family, outcome, save_tiny_model
from benchmarks.training_models import random_data
from fmfl_flower.errors import FmflError
from fmfl_flower.training import shortcuts
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.settings import ModelSettings, TrainSettings
from fmfl_flower.training.trainer import Trainer

IMAGES, TEXTS, CHATS = "image-classification", "text-classification", "instruction-tuning"
FAST = {
    IMAGES: "vit dinov2 deit beit swin convnext resnet regnet efficientnet mobilevit poolformer "
    "clip siglip2",
    TEXTS: "bert roberta xlm-roberta camembert distilbert albert electra mpnet modernbert bart t5 "
    "gpt2 qwen2 gemma3",
    CHATS: "llama mistral gpt_neox gemma3 gemma4 qwen3 phi3 falcon opt mixtral mamba",
}
CASES = [
    *((kind, family, "fast", "") for kind, names in FAST.items() for family in names.split()),
    (TEXTS, "longformer", "fast, one silo at a time", ""),
    # Padding changes their output.
    (TEXTS, "fnet", "plain", ""),
    (TEXTS, "canine", "plain", ""),
    (TEXTS, "xlnet", "plain", ""),
    (IMAGES, "bit", "refused", "no layer that LoRA can be merged into"),
    (IMAGES, "mobilenet_v2", "refused", "under plain PEFT, it fails with .* 'stride'"),
    (TEXTS, "reformer", "refused", "no gradient reaches LoRA"),
    (CHATS, "xlm", "refused", "needs a causal model"),
]


def tiny_trainer(folder, kind, family, **model):
    task, inputs, labels = random_data(kind, 3, size=8, classes=3)
    settings = ModelSettings(name=save_tiny_model(folder, kind, family), **model)
    return Trainer(settings, TrainSettings(device="cpu"), task), Rows.of(inputs, labels)


@pytest.mark.parametrize(("kind", "family", "path", "cause"), CASES)
def test_a_family_equals_plain_peft_and_its_export_or_is_refused(
    tmp_path, kind, family, path, cause
):
    name = save_tiny_model(tmp_path / "base", kind, family)
    if path == "refused":
        with pytest.raises(FmflError, match=cause):
            check_family(name, kind, tmp_path)
    else:
        assert check_family(name, kind, tmp_path) == path


@pytest.mark.parametrize(("kind", "family"), [(IMAGES, "resnet"), (TEXTS, "bert"), (CHATS, "gpt2")])
def test_a_setting_chooses_the_plain_path(kind, family):
    assert outcome(kind, family, fast_path=False) == ("plain", "")


@pytest.mark.parametrize(("kind", "family"), [(IMAGES, "vit"), (TEXTS, "bert")])
def test_lora_on_all_linear_layers(kind, family):
    assert outcome(kind, family, targets=("all-linear",)) == ("fast", "")


def test_a_faulty_shortcut_is_caught_at_load_and_reported(monkeypatch, caplog):
    monkeypatch.setattr(shortcuts.FirstTokenOnly, "forward", lambda self, x: self.inner(x[:, -1:]))
    with caplog.at_level(logging.WARNING):
        assert outcome(TEXTS, "bert") == ("plain", "")
    assert "trains on plain transformers and PEFT" in caplog.text
    assert "logits differ from the stock model's" in caplog.text


def test_xlm_robertas_head_is_its_classifier_and_its_longest_text_fits(tmp_path):
    trainer, _ = tiny_trainer(tmp_path, TEXTS, "xlm-roberta", max_length=9000)
    assert trainer.layers.head == trainer.layers.output
    assert trainer.layers.output == ("classifier.out_proj",)
    shard = trainer.prepare(Rows.of(["w1 " * 600], [0]))
    assert shard.lengths.tolist() == [511]
    assert not trainer.logits(trainer.initial_adapter(0), shard).any()


def test_an_unused_vision_tower_gets_no_lora(tmp_path):
    trainer, _ = tiny_trainer(tmp_path, CHATS, "gemma3")
    assert any("vision" in name for name, _ in trainer.adapted.model.named_modules())
    assert all("language_model" in name for name in trainer.layers.targets)


@pytest.mark.parametrize(
    ("family", "drops"), [("llama", True), ("mistral", False), ("gemma3", False)]
)
def test_the_mask_is_dropped_only_where_no_window_needs_it(tmp_path, family, drops):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        save_tiny_model(tmp_path, CHATS, family)
    )
    tokens = torch.arange(4, 24)[None]
    expected = model(tokens).logits

    shortcuts.drop_attention_mask(model, lambda: model(tokens[:, :3], use_cache=False))

    assert (model.config.get_text_config()._attn_implementation == shortcuts.UNMASKED) == drops
    torch.testing.assert_close(model(tokens).logits, expected)


def test_a_lone_image_has_the_gradient_that_it_has_in_a_batch(tmp_path):
    trainer, rows = tiny_trainer(tmp_path, IMAGES, "cvt", resolution=64)
    adapter = np.random.default_rng(0).normal(0, 0.1, trainer.layout.size).astype(np.float32)
    once, twice = (trainer.gradient(adapter, trainer.prepare(rows.select([0] * n))) for n in (1, 2))
    assert np.linalg.norm(once - twice) < 1e-3 * np.linalg.norm(twice)


def test_a_model_that_fills_the_gpu_gets_a_message(tmp_path, monkeypatch):
    name = save_tiny_model(tmp_path, TEXTS, "bert")

    def fill(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(transformers.PreTrainedModel, "to", fill)
    with pytest.raises(FmflError, match="does not fit in the GPU's memory"):
        Trainer(
            ModelSettings(name=name), TrainSettings(), random_data(TEXTS, 1, size=4, classes=2)[0]
        )
