"""A run's model at work on new, unlabelled inputs."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fmfl_flower.errors import FmflError
from fmfl_flower.training import pictures
from fmfl_flower.training.assembly import join
from fmfl_flower.training.backbone import choose_device
from fmfl_flower.training.columns import find_columns, known_names
from fmfl_flower.training.data_settings import DataSettings
from fmfl_flower.training.export import merge
from fmfl_flower.training.objective import Objective, Pick
from fmfl_flower.training.packed import pack_frozen_layers
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.shard import Shard
from fmfl_flower.training.sources import TABLE_SUFFIXES, files_under, open_source
from fmfl_flower.training.task import TaskSpec
from fmfl_flower.training.texts import positions_of

TOKENS_AT_ONCE = {"cpu": 1024, "cuda": 16_384}


def unlabelled_rows(
    paths: Sequence[Path], texts: Sequence[str], task: TaskSpec, *, column: str | None = None
) -> list[Rows]:
    """Read images, tables and folders of either, and take `texts` as they are."""
    sees = task.kind == "image-classification"
    if sees and texts:
        raise FmflError("This model classifies images. Name image files or a folder.")
    settings = DataSettings(input_column=column)
    images: list[Path] = []
    typed = texts if task.classes else [[{"role": "user", "content": text}] for text in texts]
    found = [Rows.of(typed)] if typed else []
    for path in paths:
        files = [path]
        if path.is_dir():
            files = files_under(path, pictures.SUFFIXES if sees else TABLE_SUFFIXES)
        if not files or not path.exists():
            raise FmflError(f"There is nothing for this model to read at {path}.")
        for file in files:
            if sees and file.suffix.lower() not in TABLE_SUFFIXES:
                images.append(file)
                continue
            (table,), _ = open_source(str(file), known=known_names(settings))
            found.append(join([find_columns(table, settings, task.kind, labelled=False)], task))
    if images:
        found.append(Rows.of(images, places=[str(image) for image in images]))
    return found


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
            chat = turns[:-1] if turns[1:] and turns[-1]["role"] == "assistant" else turns
            inputs = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_tensors="pt"
            )
            length = inputs["input_ids"].shape[1]
            if length >= room:
                raise FmflError(f"{place} has {length} tokens, and the model takes {room}.")
            tokens = model.generate(
                **inputs.to(model.device),
                max_new_tokens=min(max_tokens, room - length),
                do_sample=False,
                pad_token_id=tokenizer.pad_token_id,
            )
            reply = tokenizer.decode(tokens[0, length:], skip_special_tokens=True)
            yield chat[-1]["content"], reply.strip()
