"""The usual way to do a silo's training: transformers and PEFT, one silo after another.

The benchmark times the trainer against it, and the tests hold the trainer's updates equal to it.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftModel, get_peft_model_state_dict, set_peft_model_state_dict
from torch.nn.utils.rnn import pad_sequence
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from fmfl_flower.training.backbone import AUTO_CLASSES, loading
from fmfl_flower.training.jobs import Vector
from fmfl_flower.training.saving import PEFT_PREFIX
from fmfl_flower.training.trainer import Trainer

Tensors = dict[str, torch.Tensor]


class PlainPeft:
    """The model of `trainer`, loaded from a saved adapter with no help from it."""

    def __init__(self, trainer: Trainer, folder: Path) -> None:
        trainer.save(trainer.initial_adapter(0), folder)
        card = json.loads((folder / "fmfl.json").read_text())
        self.kind, classes = card["task"]["kind"], card["task"]["classes"]
        self.layout, self.settings = trainer.layout, trainer.train_settings
        self.device = trainer.device
        with loading(card["model"]["name"]):
            base = getattr(transformers, AUTO_CLASSES[self.kind]).from_pretrained(
                card["model"]["name"],
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                **({"id2label": dict(enumerate(classes))} if classes else {}),
            )
        self.model = PeftModel.from_pretrained(base, folder, is_trainable=True)
        self.model.to(self.device).eval()
        self.options: dict[str, Any] = {}
        if self.kind == "image-classification":
            self.processor = AutoImageProcessor.from_pretrained(folder, backend="pil")
            if base.config.model_type in ("vit", "deit"):
                resized = base.config.image_size != card["model"]["resolution"]
                self.options = {"interpolate_pos_encoding": resized}
        else:
            self.processor = transformers.AutoTokenizer.from_pretrained(folder)
            if classes:
                for config in (base.config, base.config.get_text_config()):
                    config.pad_token_id = self.processor.pad_token_id
            base.config.get_text_config().use_cache = False

    def encode(self, value: Any, label: int | None) -> Tensors:
        if self.kind == "image-classification":
            inputs = self.processor(value, return_tensors="pt")
            example = {key: part[0] for key, part in inputs.items()}
            example["labels"] = label
        elif self.kind == "text-classification":
            example = {**self.processor(value, truncation=True), "labels": label}
        else:
            chat = self.processor.apply_chat_template
            prompt = len(chat(value[:-1], add_generation_prompt=True, return_dict=False))
            tokens = chat(value, return_dict=False)
            example = {
                "input_ids": tokens,
                "attention_mask": [1] * len(tokens),
                "labels": [-100] * prompt + tokens[prompt:],
            }
        return {key: torch.as_tensor(part, device=self.device) for key, part in example.items()}

    def collate(self, examples: Sequence[Tensors]) -> Tensors:
        batch = {}
        for key, first in examples[0].items():
            parts = [example[key] for example in examples]
            if first.ndim == 1:
                padding = {"input_ids": self.processor.pad_token_id, "labels": -100}.get(key, 0)
                batch[key] = pad_sequence(parts, batch_first=True, padding_value=padding)
            else:
                batch[key] = torch.stack(parts)
        return batch

    def wear(self, adapter: Vector) -> None:
        tensors = self.layout.unpack(adapter)
        state = {PEFT_PREFIX + name: torch.tensor(tensor) for name, tensor in tensors.items()}
        set_peft_model_state_dict(self.model, state)

    def gradient(self) -> Vector:
        """What the last backward pass left, in the order of the flat adapter."""
        grads = {
            name: torch.zeros_like(weight) if weight.grad is None else weight.grad
            for name, weight in self.model.named_parameters()
        }
        return self._flat(grads)

    def _flat(self, weights: Tensors | None = None) -> Vector:
        state = get_peft_model_state_dict(self.model, weights, save_embedding_layers=False)
        return self.layout.pack(
            {name: state[PEFT_PREFIX + name].cpu().numpy() for name in self.layout.shapes}
        )

    def train(self, adapter: Vector, batches: Sequence[Tensors], *, bf16: bool = False) -> Vector:
        self.wear(adapter)
        kind = torch.optim.AdamW if self.settings.optimiser == "adamw" else torch.optim.SGD
        trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        optimiser = kind(trained, lr=self.settings.rate, weight_decay=self.settings.weight_decay)
        for batch in batches:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=bf16):
                loss = self.model(**batch, **self.options).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
        return self._flat()
