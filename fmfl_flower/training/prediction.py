"""A run's model at work on new, unlabelled inputs."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fmfl_flower.errors import FmflError
from fmfl_flower.training.backbone import choose_device
from fmfl_flower.training.chat_tokens import prompt_tokens
from fmfl_flower.training.export import merge
from fmfl_flower.training.objective import Objective, Pick
from fmfl_flower.training.packed import pack_frozen_layers
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.shard import Shard
from fmfl_flower.training.texts import positions_of

TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 16_384}


def classify(folder: Path, sources: Sequence[Rows]) -> Iterator[tuple[str, str, float]]:
    """Yield each text or image's place, its likeliest class, and that class's probability."""
    merged = merge(folder, choose_device(None))
    pack_frozen_layers(merged.model)
    for rows in sources:
        best = merged_logits(merged, merged.encode(rows)).softmax(dim=1).max(dim=1)
        examples = chain.from_iterable(rows.blocks())
        for (place, value), number, probability in zip(
            examples, best.indices.tolist(), best.values.tolist(), strict=True
        ):
            yield (
                value if isinstance(value, str) else place,
                merged.task.classes[number],
                probability,
            )


@torch.no_grad()
def merged_logits(merged: Objective, shard: Shard) -> torch.Tensor:
    """(rows, classes). A batch holds examples of one length, so padding changes no answer."""
    logits = torch.empty(len(shard), len(merged.task.classes))
    for length in np.unique(shard.lengths):
        alike = np.flatnonzero(shard.lengths == length)
        width = max(1, TOKENS_AT_ONCE[merged.device.type] // length)
        for rows in np.split(alike, range(width, len(alike), width)):
            inputs = merged.collate([Pick(shard, rows)], width=len(rows)).inputs
            # A GPU rounds lengths up.
            unpadded = (part[:, :length] if shard.starts is not None else part for part in inputs)
            logits[rows] = merged.stock_logits(*unpadded)[: len(rows)].cpu()
    return logits


def answer(folder: Path, sources: Sequence[Rows], *, max_tokens: int) -> Iterator[tuple[str, str]]:
    """Answer each chat's last prompt, always taking the likeliest token."""
    merged: Any = merge(folder, choose_device(None))
    model, tokenizer = merged.model, merged.tokenizer
    room = positions_of(model) or merged.limit + max_tokens
    for rows in sources:
        for place, turns in chain.from_iterable(rows.blocks()):
            prompt = torch.tensor([prompt_tokens(tokenizer, place, turns)], device=model.device)
            length = prompt.shape[1]
            if length >= room:
                raise FmflError(f"{place} has {length} tokens, and the model takes {room}.")
            tokens = model.generate(
                input_ids=prompt,
                attention_mask=torch.ones_like(prompt),
                max_new_tokens=min(max_tokens, room - length),
                do_sample=False,
                pad_token_id=tokenizer.pad_token_id,
            )
            reply = tokenizer.decode(tokens[0, length:], skip_special_tokens=True)
            answered = len(turns) > 1 and turns[-1]["role"] == "assistant"
            yield turns[-2 if answered else -1]["content"], reply.strip()
