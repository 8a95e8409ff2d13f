from dataclasses import dataclass

import numpy as np
import pytest

from benchmarks.training_models import random_data, save_random_model
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.settings import ModelSettings, TrainSettings
from fmfl_flower.training.shard import Shard
from fmfl_flower.training.trainer import Trainer

TINY = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
VIT = TINY | {"image_size": 32, "patch_size": 8}
TEXT = TINY | {"vocab_size": 60, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 1}
SHAPES = {
    "vit": VIT | {"image_size": 48},
    "dinov2": VIT | {"image_size": 48},
    "dinov2_with_registers": VIT | {"image_size": 48},
    "deit": VIT | {"image_size": 48, "architectures": ["DeiTForImageClassification"]},
    "beit": VIT | {"use_relative_position_bias": True},
    "swin": {"image_size": 32, "embed_dim": 8, "depths": [2], "num_heads": [2], "window_size": 4},
    "resnet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
    "ijepa": VIT,
    "deberta-v2": TEXT
    | {"relative_attention": True, "share_att_key": True, "pos_att_type": ["c2p", "p2c"]},
    "llama": TEXT | {"num_key_value_heads": 1},
    "mistral": TEXT | {"num_key_value_heads": 1, "sliding_window": 4},
}


@dataclass
class Bench:
    """A tiny model with random weights, 24 examples, and an adapter as it might be in mid-run."""

    trainer: Trainer
    inputs: list
    rows: Rows
    shard: Shard
    adapter: np.ndarray


@pytest.fixture(scope="session")
def bench(tmp_path_factory):
    folders = {}

    def build(kind="image-classification", architecture="vit", *, model=None, **train):
        if (kind, architecture) not in folders:
            folder, shape = tmp_path_factory.mktemp(architecture), SHAPES.get(architecture, TEXT)
            folders[kind, architecture] = save_random_model(folder, kind, architecture, **shape)
        size = 32 if kind == "image-classification" else 8
        task, inputs, labels = random_data(kind, 24, size=size, classes=3)
        chosen = {"name": folders[kind, architecture], "rank": 2, "alpha": 3, "resolution": 32}
        settings = TrainSettings(**{"steps": 4, "batch_size": 4, "device": "cpu"} | train)
        trainer = Trainer(ModelSettings(**chosen | (model or {})), settings, task)
        noise = np.random.default_rng(1).normal(0, 0.1, trainer.layout.size).astype(np.float32)
        rows = Rows.of(inputs, labels)
        return Bench(
            trainer, inputs, rows, trainer.prepare(rows), trainer.initial_adapter(0) + noise
        )

    return build
