"""Models with random weights and made-up data, for timings and tests that need no download."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from fmfl_flower.training.backbone import AUTO_CLASSES, loading
from fmfl_flower.training.task import Kind, TaskSpec

WORDS = [f"w{number}" for number in range(50)]
SPECIAL = ["<unknown>", "<end>", "User:", "Assistant:"]


def save_random_model(folder: Path, kind: Kind, architecture: str, **shape: Any) -> str:
    config = transformers.AutoConfig.for_model(architecture, **shape)
    torch.manual_seed(0)
    with loading(architecture):
        getattr(transformers, AUTO_CLASSES[kind]).from_config(config).save_pretrained(folder)
    if kind == "image-classification":
        _processor_for(config).save_pretrained(folder)
    else:
        # Qwen's tokenizer ignores the saved one's rules, and spells words from single letters.
        letters = (
            list("w0123456789") if getattr(config.get_text_config(), "vocab_size", 0) > 100 else []
        )
        vocabulary = {word: number for number, word in enumerate(SPECIAL + WORDS + letters)}
        words = Tokenizer(models.WordLevel(vocabulary, unk_token="<unknown>"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        if kind == "text-classification" and getattr(config, "is_encoder_decoder", False):
            # Such a model reads its class from the last token, which must end the text.
            words.post_processor = processors.TemplateProcessing("$A <end>", None, [("<end>", 1)])
            tokenizer = transformers.PreTrainedTokenizerFast(
                tokenizer_object=words, eos_token="<end>", pad_token="<unknown>"
            )
        else:
            tokenizer = transformers.PreTrainedTokenizerFast(
                tokenizer_object=words, eos_token="<end>"
            )
        tokenizer.save_pretrained(folder)
    return str(folder)


def _processor_for(config: Any) -> Any:
    """The family's own processor, at the model's size and with a margin if it crops one."""
    name = IMAGE_PROCESSOR_MAPPING_NAMES.get(config.model_type, {}).get("pil")
    kind = getattr(transformers, name or "ViTImageProcessorPil")
    side = getattr(getattr(config, "vision_config", config), "image_size", 64)
    side = side if isinstance(side, int) else side[0]
    if hasattr(kind, "max_num_patches"):
        return kind(max_num_patches=16)
    crops = getattr(kind, "do_center_crop", False) and not hasattr(kind, "crop_pct")
    edge = side + side // 8 if crops else side
    size = dict.fromkeys(kind.size, edge)
    return kind(size=size, crop_size={"height": side, "width": side})


def random_data(kind: Kind, rows: int, *, size: int, classes: int) -> tuple[TaskSpec, list, Any]:
    """The task, inputs and labels. `size` is an image's side, or a text's median length."""
    rng = np.random.default_rng(0)

    def text() -> str:
        return " ".join(rng.choice(WORDS, 1 + int(size * rng.lognormal(0, 0.4))))

    if kind == "instruction-tuning":
        roles = ("user", "assistant")
        chats = [[{"role": role, "content": text()} for role in roles] for _ in range(rows)]
        return TaskSpec(kind=kind), chats, None
    names, labels = tuple(map(str, range(classes))), rng.integers(classes, size=rows)
    if kind == "text-classification":
        return TaskSpec(kind=kind, classes=names), [text() for _ in range(rows)], labels
    pixels = rng.integers(256, size=(rows, size, size, 3), dtype=np.uint8)
    task = TaskSpec(kind=kind, classes=names, image_size=size)
    return task, [Image.fromarray(image) for image in pixels], labels
