import logging
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fmfl_flower.errors import FmflError
from fmfl_flower.training import shard as shards
from fmfl_flower.training.jobs import Job, draw_batches
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.settings import ModelSettings, TrainSettings
from fmfl_flower.training.shard import Shard
from fmfl_flower.training.task import TaskSpec
from fmfl_flower.training.trainer import Trainer

RATE = 0.05


@pytest.fixture(scope="module")
def full_batch(bench):
    return bench(optimiser="sgd", rate=RATE, steps=3, batch_size=24)


def test_fedprox_and_scaffold_follow_their_update_rules(full_batch):
    trainer, shard, start = full_batch.trainer, full_batch.shard, full_batch.adapter
    drift = np.random.default_rng(0).normal(0, 0.3, start.shape).astype(np.float32)
    jobs = [
        Job(start, shard, 0, proximal=4.0),
        Job(start, shard, 1, correction=drift, rate_scale=0.5),
    ]

    prox, scaffold = trainer.train(jobs)

    w = y = start
    for _ in range(3):
        w = w - RATE * (trainer.gradient(w, shard) + 4.0 * (w - start))
        y = y - 0.5 * RATE * (trainer.gradient(y, shard) + drift)
    np.testing.assert_allclose(prox.adapter, w, atol=1e-5)
    np.testing.assert_allclose(scaffold.adapter, y, atol=1e-5)


@pytest.mark.parametrize("model", [(), ("instruction-tuning", "llama")])
def test_gradient_predicts_the_change_in_loss(bench, model):
    made = bench(*model)
    shard = made.trainer.prepare(made.rows.select([*range(24), *range(13)]))
    gradient = made.trainer.gradient(made.adapter, shard)
    step = 0.002 * gradient / np.linalg.norm(gradient)
    up, down = made.trainer.score([(made.adapter + step, shard), (made.adapter - step, shard)])
    assert up.loss - down.loss == pytest.approx(2 * gradient @ step, rel=0.01)


@pytest.mark.parametrize(
    "model", [(), ("text-classification", "roberta"), ("text-classification", "gpt2")]
)
def test_features_are_what_the_output_layer_turns_into_logits(bench, model):
    made = bench(*model)
    trainer, (layer,) = made.trainer, made.trainer.layers.output
    tensors = trainer.layout.unpack(made.adapter)
    features = trainer.features(made.adapter, made.shard)
    logits = features @ tensors[f"{layer}.weight"].T + tensors.get(f"{layer}.bias", 0)
    np.testing.assert_allclose(logits, trainer.logits(made.adapter, made.shard), atol=1e-5)


def test_flipping_labels_trains_on_the_next_class(full_batch):
    trainer, shard, start = full_batch.trainer, full_batch.shard, full_batch.adapter
    shifted = replace(shard, labels=(shard.labels + 1) % 3)
    jobs = [Job(start, shard, 0, flip_labels=True), Job(start, shifted, 0), Job(start, shard, 0)]
    flipped, expected, honest = (result.adapter for result in trainer.train(jobs))
    np.testing.assert_allclose(flipped, expected, atol=1e-6)
    assert np.abs(flipped - honest).max() > 1e-3


def test_the_seed_alone_fixes_the_result(bench):
    made = bench("text-classification", "bert")
    jobs = [Job(made.adapter, made.shard, seed) for seed in range(4)]
    first = [result.adapter for result in made.trainer.train(jobs)]
    again = [r.adapter for r in bench("text-classification", "bert").trainer.train(jobs[::-1])]
    np.testing.assert_array_equal(first, again[::-1])
    assert not np.array_equal(first[0], first[1])


def test_a_broken_adapter_does_not_reach_its_neighbour(full_batch):
    sound = Job(full_batch.adapter, full_batch.shard, 0)
    broken = replace(sound, adapter=np.full_like(sound.adapter, np.nan))
    beside_sound, _ = full_batch.trainer.train([sound, sound])
    beside_broken, _ = full_batch.trainer.train([sound, broken])
    np.testing.assert_array_equal(beside_sound.adapter, beside_broken.adapter)


def test_no_effort_or_no_rows_leave_the_adapter_as_it_came(full_batch):
    trainer, start = full_batch.trainer, full_batch.adapter
    empty = trainer.prepare(full_batch.rows.select([]))
    for result in trainer.train([Job(start, full_batch.shard, 0, effort=0), Job(start, empty, 0)]):
        assert result.steps == 0
        np.testing.assert_array_equal(result.adapter, start)
    assert trainer.score([(start, empty)])[0].accuracy is None


def test_a_silo_with_one_row_learns_it_and_epochs_follow_size(bench):
    made = bench(epochs=2, rate=0.02)
    trainer, start = made.trainer, made.trainer.initial_adapter(0)
    one = trainer.prepare(made.rows.select([0]))
    small, large = trainer.train([Job(start, one, 0), Job(start, made.shard, 0)])
    before, after = trainer.score([(start, one), (small.adapter, one)])
    assert (small.steps, large.steps) == (1, 12)
    assert before.loss == pytest.approx(np.log(3))
    assert after.loss < before.loss
    assert after.accuracy == 1


def test_frozen_a_trains_all_but_a(bench):
    made = bench(aggregation="frozen-a", weight_decay=0.1)
    (result,) = made.trainer.train([Job(made.adapter, made.shard, 0)])
    for name, change in made.trainer.layout.unpack(result.adapter - made.adapter).items():
        assert change.any() != ("lora_A" in name)


def test_images_of_mixed_sizes_score_as_each_does_alone(full_batch):
    trainer, adapter = full_batch.trainer, full_batch.adapter
    sizes = [(8, 8), (20, 12), (70, 50)]
    images = [image.resize(size) for image, size in zip(full_batch.inputs, sizes, strict=False)]
    together = trainer.logits(adapter, trainer.prepare(Rows.of(images)))
    alone = [trainer.logits(adapter, trainer.prepare(Rows.of([image])))[0] for image in images]
    np.testing.assert_allclose(together, alone, atol=5e-3)


def test_a_large_shard_stays_on_disk_and_gives_the_same_result(full_batch, monkeypatch):
    monkeypatch.setattr(shards, "BYTES_IN_MEMORY", 10_000)
    trainer, adapter = full_batch.trainer, full_batch.adapter
    mapped = trainer.prepare(full_batch.rows)
    assert isinstance(mapped.values, np.memmap)
    np.testing.assert_array_equal(
        trainer.logits(adapter, mapped), trainer.logits(adapter, full_batch.shard)
    )


def test_long_text_is_cut_to_what_the_model_takes_and_reported(bench, caplog):
    made = bench("text-classification", "bert", model={"max_length": 9000})
    with caplog.at_level(logging.WARNING):
        shard = made.trainer.prepare(Rows.of(["w1 " * 2000, "w2"], [0, 1]))
    assert shard.lengths.tolist() == [512, 1]
    assert "1 of 2 texts were cut to 512 tokens" in caplog.text
    assert np.isfinite(made.trainer.train([Job(made.adapter, shard, 0)])[0].adapter).all()


def chat(*turns):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]


def learnt(trainer, messages):
    tokens = trainer.prepare(Rows.of([messages])).values
    return tokens[tokens >= 0].tolist()


def test_only_the_assistants_turns_are_learnt(bench):
    trainer = bench("instruction-tuning", "gpt2", model={"max_length": 16}).trainer
    end, w0 = 1, 4
    assert learnt(trainer, chat("w0", "w1 w2", "w3", "w4")) == [w0 + 1, w0 + 2, end, w0 + 4, end]
    assert learnt(trainer, chat("w0 " * 100, "w1 w2")) == [w0 + 1, w0 + 2, end]
    assert learnt(trainer, chat("w0 " * 100, "w1 " * 100)) == [w0 + 1] * 8
    with pytest.raises(FmflError, match="example 1: it has no answer"):
        learnt(trainer, chat("w0"))


@pytest.mark.parametrize(("image_size", "resolution"), [(4, 16), (14, 24), (500, 48)])
def test_resolution_follows_the_images_up_to_the_models_own(full_batch, image_size, resolution):
    task = full_batch.trainer.task.model_copy(update={"image_size": image_size})
    model = ModelSettings(name=full_batch.trainer.model_settings.name)
    assert Trainer(model, TrainSettings(device="cpu"), task).model_settings.resolution == resolution


@pytest.mark.parametrize(
    ("architecture", "model", "message"),
    [
        ("vit", {"targets": ["q_prj"]}, "no layer 'q_prj'. It has q_proj"),
        ("vit", {"resolution": 30}, "multiple of this model's patch size, 8"),
        ("vit", {"name": "./missing"}, "there is no folder"),
        ("ijepa", {"resolution": 64}, "model.resolution is 64.* Its own is 32"),
    ],
)
def test_settings_that_do_not_fit_the_model_are_named(bench, architecture, model, message):
    with pytest.raises(FmflError, match=message):
        bench("image-classification", architecture, model=model)


def test_a_model_for_another_task_is_refused(full_batch, bench):
    chats = TaskSpec(kind="instruction-tuning")
    with pytest.raises(FmflError, match="for this kind of task"):
        Trainer(full_batch.trainer.model_settings, TrainSettings(), chats)
    with pytest.raises(FmflError, match="does not suit instruction-tuning"):
        Trainer(bench("text-classification", "bert").trainer.model_settings, TrainSettings(), chats)


def test_pickled_weights_and_remote_code_are_refused(full_batch, tmp_path):
    folder = shutil.copytree(full_batch.trainer.model_settings.name, tmp_path / "model")
    settings = ModelSettings(name=str(folder)), TrainSettings(), full_batch.trainer.task
    weights = folder / "model.safetensors"
    torch.save(load_file(weights), folder / "pytorch_model.bin")
    weights.rename(tmp_path / "aside")
    with pytest.raises(FmflError, match="safetensors"):
        Trainer(*settings)

    (tmp_path / "aside").rename(weights)
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(
        '{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}'
    )
    with pytest.raises(FmflError, match="custom code"):
        Trainer(*settings)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(("balance", "share"), [(0, 0.01), (0.5, 0.091), (1, 0.5)])
def test_a_rare_class_is_drawn_as_often_as_the_balance_says(balance, share):
    labels = (np.arange(1000) < 10).astype(np.int64)
    job = Job(np.zeros(1), Shard(labels, np.ones(1000, np.int64), labels), seed=0, balance=balance)
    drawn = np.concatenate(list(draw_batches(job, TrainSettings(steps=1000))))
    assert labels[drawn].mean() == pytest.approx(share, rel=0.1)
