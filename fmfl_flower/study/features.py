"""A data set as the frozen model sees it: a sample of its rows, as whitened feature vectors."""

import hashlib
from pathlib import Path

import numpy as np

from fmfl_flower.errors import FmflError
from fmfl_flower.settings import Settings
from fmfl_flower.training.corpus import Corpus, load_corpus
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.task import TaskSpec

WIDTH = 128
PROBES = 512


def frozen_features(settings: Settings, *, rows: int, cache: Path) -> Corpus:
    """Return up to `rows` training rows and a third as many for testing, computed only once."""
    facts = f"{settings.data.model_dump_json()}{settings.model.model_dump_json()}{rows}"
    file = cache / f"{hashlib.sha256(facts.encode()).hexdigest()[:16]}.v1.npz"
    if not file.exists():
        arrays = _extract(settings, rows)
        cache.mkdir(parents=True, exist_ok=True)
        draft = file.with_suffix(".draft.npz")
        np.savez(draft, allow_pickle=False, **arrays)
        draft.replace(file)
    with np.load(file) as saved:
        everything = Rows.of(saved["features"], saved["labels"])
        train, test = np.split(np.arange(len(everything)), [int(saved["training_rows"])])
        task = TaskSpec.model_validate_json(str(saved["task"]))
    return Corpus(task, everything.select(train), everything.select(test) or None, None)


def _extract(settings: Settings, rows: int) -> dict[str, np.ndarray]:
    from fmfl_flower.training.trainer import Trainer

    corpus = load_corpus(settings.data)
    if not corpus.task.classes or corpus.silos:
        raise FmflError("study.linear_head needs data with classes and without silos of its own")
    # A random head's logits are a random projection of the features, for any architecture.
    probing = corpus.task.model_copy(update={"classes": tuple(map(str, range(PROBES)))})
    trainer = Trainer(settings.model, settings.train, probing)
    rng, adapter = np.random.default_rng(0), trainer.initial_adapter(0)
    tensors = trainer.layout.unpack(adapter)
    head = [t for name, t in tensors.items() if "lora" not in name and t.ndim == 2][-1]
    head[:] = rng.standard_normal(head.shape)

    samples = [
        part.select(np.sort(rng.permutation(len(part))[:most]))
        for part, most in ((corpus.train, rows), (corpus.test, rows // 3))
        if part is not None
    ]
    seen = [trainer.logits(adapter, trainer.prepare(sample)) for sample in samples]
    centre = seen[0].mean(axis=0)
    variances, axes = (part[..., -WIDTH:] for part in np.linalg.eigh(np.cov(seen[0].T)))
    whitening = axes / np.sqrt(variances + 1e-6 * variances.max())
    return {
        "features": ((np.concatenate(seen) - centre) @ whitening).astype(np.float32),
        "labels": np.concatenate([np.asarray(sample.labels) for sample in samples]),
        "training_rows": np.array(len(samples[0])),
        "task": np.array(corpus.task.model_dump_json()),
    }
