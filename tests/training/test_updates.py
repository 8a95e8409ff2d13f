"""Each silo's batched update is the one that plain PEFT makes for that silo alone."""

import numpy as np
import pytest

from benchmarks.training_baseline import PlainPeft
from fmfl_flower.training.jobs import Job, draw_batches
from fmfl_flower.training.layout import LORA_A

MODELS = [
    *(("image-classification", name) for name in ("vit", "dinov2", "beit", "swin", "resnet")),
    *(("text-classification", name) for name in ("bert", "roberta", "distilbert", "gpt2")),
    *(("image-classification", name) for name in ("deit", "dinov2_with_registers")),
    # DeBERTa projects its table of positions with the batch, so silos cannot share one.
    ("text-classification", "deberta-v2"),
    *(("instruction-tuning", name) for name in ("llama", "gpt2", "mistral")),
]


@pytest.mark.parametrize(("optimiser", "rate"), [("sgd", 0.02), ("adamw", 1e-3)])
@pytest.mark.parametrize(("kind", "architecture"), MODELS)
def test_silos_get_plain_pefts_updates(bench, tmp_path, kind, architecture, optimiser, rate):
    made = bench(kind, architecture, optimiser=optimiser, rate=rate, weight_decay=0.1)
    trainer, labels = made.trainer, made.rows.labels
    # One silo has fewer rows than a batch, and all differ in their start and number of steps.
    silos = [(range(13), 1.0), (range(13, 16), 0.5), (range(16, 24), 1.5)]
    jobs = [
        Job(made.adapter * effort, trainer.prepare(made.rows.select(own)), seed, effort=effort)
        for seed, (own, effort) in enumerate(silos)
    ]

    results = trainer.train(jobs)

    assert [result.steps for result in results] == [4, 2, 6]
    plain = PlainPeft(trainer, tmp_path)
    for job, result, (own, _) in zip(jobs, results, silos, strict=True):
        examples = [
            plain.encode(made.inputs[n], None if labels is None else labels[n]) for n in own
        ]
        drawn = draw_batches(job, trainer.train_settings)
        batches = [plain.collate([examples[n] for n in rows]) for rows in drawn]
        expected = plain.train(job.adapter, batches) - job.adapter
        # A's part alone as well, since the head's larger step could hide a fault in it.
        for part in (slice(None), slice(trainer.layout.count(LORA_A))):
            error = np.linalg.norm((result.adapter - job.adapter - expected)[part])
            assert error < 0.002 * np.linalg.norm(expected[part])


@pytest.mark.parametrize(("kind", "architecture"), [MODELS[0], MODELS[5], MODELS[-3]])
def test_score_is_plain_pefts_loss(bench, tmp_path, kind, architecture):
    made = bench(kind, architecture)
    plain, labels = PlainPeft(made.trainer, tmp_path), made.rows.labels
    examples = [
        plain.encode(x, None if labels is None else labels[n]) for n, x in enumerate(made.inputs)
    ]
    pairs = [
        (made.adapter, made.shard),
        (-made.adapter, made.trainer.prepare(made.rows.select(range(5)))),
    ]

    for score, (adapter, shard) in zip(made.trainer.score(pairs), pairs, strict=True):
        plain.wear(adapter)
        output = plain.model(**plain.collate(examples[: len(shard)]), **plain.options)
        assert score.loss == pytest.approx(output.loss.item(), rel=1e-4)
        if labels is None:
            assert score.accuracy is None
        else:
            logits = output.logits.detach().numpy()
            np.testing.assert_allclose(made.trainer.logits(adapter, shard), logits, atol=1e-4)
            assert score.accuracy == np.mean(logits.argmax(axis=1) == shard.labels)
