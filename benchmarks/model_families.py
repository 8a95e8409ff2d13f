"""Hold tiny random models of transformers' families to plain PEFT and to their own export.

python -m benchmarks.model_families                       every family of the three tasks
python -m benchmarks.model_families text-classification   one task; names of families may follow
"""

import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from benchmarks.training_baseline import PlainPeft
from benchmarks.training_models import random_data, save_random_model
from fmfl_flower.errors import FmflError, gist
from fmfl_flower.training.backbone import AUTO_CLASSES, loading
from fmfl_flower.training.export import export
from fmfl_flower.training.jobs import Job
from fmfl_flower.training.layout import LORA_A
from fmfl_flower.training.lora import BatchedLora
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.settings import ModelSettings, TrainSettings
from fmfl_flower.training.task import Kind
from fmfl_flower.training.trainer import Trainer

MOST_PARAMETERS = 40_000_000
# A setting that a family has takes the value before its name. Windows are shorter than the texts.
SMALL = {
    32: "hidden_size d_model n_embd n_embed dim emb_dim embedding_size embedding_dim d_embed "
    "word_embed_proj_dim pooler_hidden_size input_embedding_size output_embedding_size lru_width "
    "attention_hidden_size entity_emb_size true_hidden_size intra_bottleneck_size d_latents",
    48: "intermediate_size ffn_dim d_ff d_inner n_inner dff encoder_ffn_dim decoder_ffn_dim "
    "hidden_dim ffn_hidden_size intermediate_size_mlp dense_intermediate_size feed_forward_size",
    16: "head_dim d_kv d_head kv_channels global_head_dim v_head_dim kv_lora_rank q_lora_rank "
    "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size hidden_size_per_layer_input "
    "linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim index_head_dim "
    "mamba_chunk_size chunk_size entity_vocab_size qk_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size",
    6: "sliding_window attention_chunk_size window_size sliding_window_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads "
    "mamba_num_heads",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads attention_heads num_experts_per_tok moe_k moe_topk index_n_heads "
    "linear_num_key_heads linear_num_value_heads",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
    300: "vocab_size vocab_size_per_layer_input",
}
NEEDED = "head_dim", "num_key_value_heads", "num_experts_per_tok", "vocab_size"
DEPTHS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth "
DEPTHS += "num_decoder_layers num_encoder_layers"
STAGES = {"depths": [1, 1, 1, 1], "hidden_sizes": [16, 16, 32, 32]}
SWIN = {"embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4}
OWN_SHAPES: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("convnext", "convnextv2", "resnet", "poolformer"), STAGES),
    "bit": STAGES | {"num_groups": 2},
    "regnet": STAGES | {"groups_width": 8},
    "efficientnet": {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128},
    "mobilevit": {"hidden_sizes": [16, 16, 16], "neck_hidden_sizes": [8] * 7},
    **dict.fromkeys(("swin", "swinv2", "donut-swin"), SWIN),
    "mobilevitv2": {"patch_size": 2, "width_multiplier": 0.25, "initializer_range": 0.2},
    "hiera": {"image_size": [64, 64], "embed_dim": 8, "depths": [1, 1, 1, 1]},
    "deit": {"architectures": ["DeiTForImageClassificationWithTeacher"]},
    "levit": {"architectures": ["LevitForImageClassification"], "depths": [1, 1, 1]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "mamba2": {"num_heads": 4},
    "funnel": {"block_sizes": [1, 1]},
    "codegen": {"n_head": 4},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "attention_head_size": 16},
    "falcon_h1": {"mamba_d_ssm": 64},
    "cvt": {"embed_dim": [8, 8, 8], "num_heads": [1, 1, 2], "depth": [1, 2, 3]},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "kimi_linear": {"num_experts_per_token": 2},
    **{name: {"unpadded_vocab_size": 300} for name in ("inkling2_text", "inkling2_loop_text")},
    "lilt": {"hidden_size": 48},
    "layoutlmv3": {"hidden_size": 48, "coordinate_size": 8, "shape_size": 8},
    "xmod": {"default_language": "en_XX"},
}


def tiny_shape(config: Any, *, images: bool) -> dict[str, Any]:
    """Settings that shrink a family's default model, but keep each kind of layer that it has."""
    usual = config.to_dict()
    shape: dict[str, Any] = {
        name: value
        for value, names in SMALL.items()
        for name in names.split()
        if isinstance(usual.get(name), int) or (name in NEEDED and usual.get(name, 0) is None)
    }
    depths = [name for name in DEPTHS.split() if isinstance(usual.get(name), int)]
    layers = usual[depths[0]] if depths else None
    per_layer = {k: v for k, v in usual.items() if isinstance(v, list) and len(v) == layers}
    kept = {0, 1} | {v.index(x) for v in per_layer.values() for x in v if isinstance(x, str)}
    shape |= dict.fromkeys(depths, len(kept))
    if layers and layers > 1:
        shape |= {name: [v[at] for at in sorted(kept)] for name, v in per_layer.items()}
    shape |= {name: 1 for name in ("bos_token_id", "eos_token_id") if name in usual}
    shape |= {name: 0 for name in ("pad_token_id",) if name in usual}
    if not images:
        # With the usual small weights, attention is so even that a wrong mask would hardly show.
        shape |= {name: 0.15 for name in ("initializer_range", "init_std") if usual.get(name)}
    if usual.get("is_encoder_decoder"):
        shape["decoder_start_token_id"] = 1
    if "qk_rope_head_dim" in shape and "head_dim" in shape:
        shape["head_dim"] = shape["qk_rope_head_dim"]
    if images and "image_size" in usual:
        shape["image_size"] = 64
        if isinstance(usual.get("patch_size"), int) and "hidden_sizes" not in usual:
            shape["patch_size"] = 4 if "depths" in usual else 16
    for name in config.sub_configs:
        if part := getattr(config, name, None):
            shape[name] = {"model_type": part.model_type} | tiny_shape(part, images=images)
    return shape | OWN_SHAPES.get(config.model_type, {})


def save_tiny_model(folder: Path, kind: Kind, family: str) -> str:
    """Raises whatever transformers raises if the shrunken model cannot be built or run."""
    images, auto = kind == "image-classification", getattr(transformers, AUTO_CLASSES[kind])
    with loading(family):
        usual = transformers.AutoConfig.for_model(family)
        shape = tiny_shape(usual, images=images)
        if kind == "instruction-tuning" and hasattr(usual, "is_decoder"):
            shape["is_decoder"] = family != "gpt_neox"  # as in Pythia's own configuration
        with torch.device("meta"):
            draft = auto.from_config(transformers.AutoConfig.for_model(family, **shape))
        if draft.num_parameters() > MOST_PARAMETERS:
            raise ValueError("it stays large")
        name = save_random_model(folder, kind, family, **shape)
        inputs: Any = {"input_ids": torch.tensor([[5, 6, 7, 8, 9, 1]])}
        if images:
            image = random_data(kind, 1, size=40, classes=2)[1]
            inputs = AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt")
        auto.from_pretrained(name)(**inputs, **({} if images else {"use_cache": False}))
    return name


def check_family(
    name: str, kind: Kind, scratch: Path, *, targets: tuple[str, ...] = (), **train: Any
) -> str:
    """Return the path that the model took. Raise FmflError if refused, AssertionError if wrong."""
    task, inputs, labels = random_data(kind, 4, size=40 if "image" in kind else 8, classes=3)
    if kind == "image-classification":
        inputs[1] = inputs[1].resize((90, 70))
    settings = TrainSettings(optimiser="sgd", rate=1, steps=1, batch_size=4, device="cpu", **train)
    trainer = Trainer(ModelSettings(name=name, rank=2, alpha=3, targets=targets), settings, task)
    shard = trainer.prepare(Rows.of(inputs, labels))
    adapter = np.random.default_rng(1).normal(0, 0.1, trainer.layout.size).astype(np.float32)
    for key, tensor in trainer.layout.unpack(adapter).items():
        tensor *= not key.endswith(".bias")
    neighbour = Job(-adapter, trainer.prepare(Rows.of(inputs, labels).select([3, 0])), 1)
    ours = trainer.train([Job(adapter, shard, 0), neighbour])[0]

    plain = PlainPeft(trainer, scratch / "adapter")
    plain.wear(adapter)
    examples = [
        plain.encode(x, None if labels is None else labels[n]) for n, x in enumerate(inputs)
    ]
    logits, answers = _each_alone(plain.model, examples, **plain.options)
    loss = torch.nn.functional.cross_entropy(logits, answers)
    _assert_close("loss", ours.loss, loss.item())
    loss.backward()
    gradient = plain.gradient()
    for part in (slice(None), slice(trainer.layout.count(LORA_A))):
        _assert_close("gradient", trainer.gradient(adapter, shard)[part], gradient[part])
    _assert_close("update", ours.adapter, adapter - gradient)
    if task.classes:
        _assert_close("logits", trainer.logits(adapter, shard), logits.detach().numpy())

    trainer.save(adapter, scratch / "adapter")
    export(scratch, scratch / "export")
    with loading(name), torch.no_grad():
        merged = getattr(transformers, AUTO_CLASSES[kind]).from_pretrained(scratch / "export")
        exported = _each_alone(merged, examples)[0]
    _assert_close("export", exported.numpy(), logits.detach().numpy())
    if isinstance(trainer.adapted, BatchedLora):
        return "fast" if trainer.adapted.batches_silos else "fast, one silo at a time"
    return "plain"


def _each_alone(model: Any, examples: list[Any], **options: Any) -> tuple[Any, Any]:
    if "pixel_values" in examples[0]:
        # Images have no padding, and torch's batch norm has a wrong gradient for some lone ones.
        batch = torch.utils.data.default_collate(examples)
        labels = batch.pop("labels")
        return model(**batch, **options).logits, labels
    logits, targets = [], []
    for example in examples:
        inputs = {key: part[None] for key, part in example.items() if key != "labels"}
        labels = example["labels"]
        if labels.ndim:
            logits.append(model(**inputs, use_cache=False).logits[0, :-1][labels[1:] >= 0])
            targets.append(labels[1:][labels[1:] >= 0])
        else:
            logits.append(model(**inputs, **options).logits)
            targets.append(labels[None])
    return torch.cat(logits), torch.cat(targets)


def _assert_close(what: str, found: Any, expected: Any) -> None:
    error, norm = np.linalg.norm(np.float64(found) - expected), np.linalg.norm(np.float64(expected))
    assert error <= 2e-3 * norm, f"the {what} differs by {error:.2g} in {norm:.2g}"


def outcome(kind: Kind, family: str, **options: Any) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as scratch:
        try:
            name = save_tiny_model(Path(scratch, "base"), kind, family)
        except FmflError as error:
            return "not built", gist(error.__cause__ or error)
        try:
            return check_family(name, kind, Path(scratch), **options), ""
        except FmflError as error:
            return "refused", str(error).replace(name, family)
        except Exception as error:
            return "WRONG", f"{type(error).__name__}: {gist(error)}"


def main(kinds: list[Any], families: list[str]) -> None:
    logging.basicConfig(format="    %(message).300s", stream=sys.stdout)
    transformers.logging.set_verbosity_error()
    for kind in kinds or AUTO_CLASSES:
        counts: Counter[str] = Counter()
        for family in (
            families or getattr(transformers, AUTO_CLASSES[kind])._model_mapping._model_mapping
        ):
            result, detail = outcome(kind, family)
            counts[result] += 1
            print(kind, family, result, detail[:260], sep=" | ", flush=True)
        print(kind, dict(counts), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:2], sys.argv[2:])
