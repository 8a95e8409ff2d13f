"""A run's model at work on new, unlabelled inputs."""

from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from fmfl_flower.errors import FmflError
from fmfl_flower.training import pictures
from fmfl_flower.training.assembly import join
from fmfl_flower.training.columns import find_columns, known_names
from fmfl_flower.training.data_settings import DataSettings
from fmfl_flower.training.export import merge
from fmfl_flower.training.rows import Rows
from fmfl_flower.training.saving import find_adapter, read_tensors
from fmfl_flower.training.settings import TrainSettings
from fmfl_flower.training.sources import TABLE_SUFFIXES, files_under, open_source
from fmfl_flower.training.task import TaskSpec
from fmfl_flower.training.trainer import Trainer, choose_device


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
    adapter, card = find_adapter(folder)
    trainer = Trainer(card.model, TrainSettings(), card.task)
    try:
        vector = trainer.layout.pack(read_tensors(adapter))
    except KeyError as error:
        raise FmflError(f"{adapter} does not fit {card.model.name}: it lacks {error}.") from None
    for rows in sources:
        logits = torch.from_numpy(trainer.logits(vector, trainer.prepare(rows)))
        best = logits.softmax(dim=1).max(dim=1)
        examples = chain.from_iterable(rows.blocks())
        for (place, value), number, probability in zip(
            examples, best.indices.tolist(), best.values.tolist(), strict=True
        ):
            yield value if isinstance(value, str) else place, card.task.classes[number], probability


def answer(folder: Path, sources: Sequence[Rows], *, max_tokens: int) -> Iterator[tuple[str, str]]:
    """Answer each chat's last prompt, always taking the likeliest token."""
    merged: Any = merge(folder)
    model, tokenizer = merged.model.to(choose_device(None)), merged.tokenizer
    room = getattr(model.config, "max_position_embeddings", None) or merged.limit + max_tokens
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
