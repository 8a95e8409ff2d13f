"""Write tiny models and adapters under the oldest transformers that the package allows.

pip install --no-deps --target /tmp/old "transformers==5.17.*" "huggingface-hub<2"
PYTHONPATH=/tmp/old:. python tests/training/older/make.py
"""

import contextlib
import json
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import transformers

from benchmarks.training_models import random_data, save_random_model
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.settings import ModelSettings, TrainSettings
from fmfl_flower.training.trainer import Trainer

KIND = "image-classification"
SHAPE = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_ratio": 1}
# Later releases rename DINOv2's attention layers, and split its SwiGLU layer in two.
SHAPE |= {"image_size": 16, "patch_size": 4, "use_swiglu_ffn": True, "initializer_range": 0.2}

if __name__ == "__main__":
    assert transformers.__version__.startswith("5.17")
    archive = Path(__file__).resolve().with_name("transformers-5.17.tar.xz")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        save_random_model(Path("base"), KIND, "dinov2", **SHAPE)
        task, images, _ = random_data(KIND, 4, size=8, classes=3)
        for name, targets in {"default": (), "all-linear": ("all-linear",)}.items():
            model = ModelSettings(name="base", rank=2, targets=targets, resolution=16)
            trainer = Trainer(model, TrainSettings(device="cpu"), task)
            trainer.model_settings = trainer.model_settings.model_copy(update={"name": "base"})
            flat = np.random.default_rng(0).normal(0, 0.3, trainer.layout.size).astype(np.float32)
            trainer.save(flat, name)
            logits = trainer.logits(flat, trainer.prepare(Rows.of(images)))
            facts = {"flat": flat.tolist(), "logits": logits.tolist()}
            Path(name, "expected.json").write_text(json.dumps(facts))
        with tarfile.open(archive, "w:xz") as packed:
            packed.add(".")
