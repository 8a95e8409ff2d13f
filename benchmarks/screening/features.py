"""Cache frozen features for the test bed.

    python -m benchmarks.screening.features OUT_FOLDER DATA_SET...

A data set is a hub name or a folder. Images go through dinov2-small, text through MiniLM.
"""

import sys
from pathlib import Path

import datasets
import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

ROWS = 10_000
BATCH = 100
SIDE = 42


def image_features(images):
    model = AutoModel.from_pretrained("facebook/dinov2-small")
    for start in range(0, len(images), BATCH):
        batch = [image.convert("RGB").resize((SIDE, SIDE)) for image in images[start:][:BATCH]]
        pixels = torch.from_numpy(np.stack(batch)).permute(0, 3, 1, 2) / 255
        yield model((pixels - 0.45) / 0.225).pooler_output


def text_features(texts):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    model, tokenizer = AutoModel.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    for start in range(0, len(texts), BATCH):
        batch = texts[start:][:BATCH]
        tokens = tokenizer(batch, padding=True, truncation=True, max_length=24, return_tensors="pt")
        mask = tokens["attention_mask"].unsqueeze(-1)
        yield (model(**tokens).last_hidden_state * mask).sum(1) / mask.sum(1)


@torch.inference_mode()
def cache(source, folder):
    rows = datasets.load_dataset(source, split="train").shuffle(seed=0).select(range(ROWS))[:]
    inputs = next(values for column, values in rows.items() if "label" not in column)
    labels = next(values for column, values in rows.items() if "label" in column)
    extract = text_features if isinstance(inputs[0], str) else image_features
    features = torch.cat(list(extract(inputs))).numpy()
    labels = np.unique(labels, return_inverse=True)[1]
    np.savez(folder / f"{Path(source).name}.npz", features=features, labels=labels)


if __name__ == "__main__":
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    out = Path(sys.argv[1])
    out.mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:]:
        cache(name, out)
