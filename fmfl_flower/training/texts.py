"""Text classification and instruction tuning. Tokens are padded on the right."""

import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AutoTokenizer

from fmfl_flower.errors import FmflError
from fmfl_flower.training import shortcuts
from fmfl_flower.training.backbone import loading
from fmfl_flower.training.chat_tokens import ensure_chat_template, tokenise_chat
from fmfl_flower.training.objective import IGNORED, Batch, Objective, Pick
from fmfl_flower.training.rows import Example, Indices, Rows
from fmfl_flower.training.settings import ModelSettings
from fmfl_flower.training.shard import Shard, joined
from fmfl_flower.training.task import TaskSpec

log = logging.getLogger(__name__)

Encoded = tuple[list[int], bool]
"""An example's tokens, and whether it was cut short."""


class TextObjective(Objective):
    def __init__(self, model: Any, settings: ModelSettings, task: TaskSpec) -> None:
        super().__init__(model)
        with loading(model.name_or_path):
            tokenizer: Any = AutoTokenizer.from_pretrained(
                model.name_or_path, trust_remote_code=False
            )
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        positions = getattr(model.config, "max_position_embeddings", None) or 0
        limits = settings.max_length, tokenizer.model_max_length, positions
        self.limit = min(limit for limit in limits if limit > 0)
        tokenizer.padding_side = "right"
        self.tokenizer = tokenizer
        self.settings = settings.model_copy(update={"max_length": self.limit})

    @abstractmethod
    def tokenise(self, examples: list[Example]) -> list[Encoded]: ...

    def encode(self, rows: Rows) -> Shard:
        counts: list[int] = []
        truncated = 0

        def blocks() -> Iterator[NDArray[np.int32]]:
            nonlocal truncated
            for block in rows.blocks():
                for tokens, cut in self.tokenise(block):
                    counts.append(len(tokens))
                    truncated += cut
                    yield np.array(tokens, np.int32)

        values = joined(blocks(), np.int32)
        if truncated:
            message = "%d of %d texts were cut to %d tokens (model.max_length)."
            log.warning(message, truncated, len(rows), self.limit)
        lengths = np.array(counts, np.int64)
        return Shard(values, lengths, rows.labels, np.cumsum(lengths) - lengths, truncated)

    def gather(self, picks: Sequence[Pick], *, width: int) -> tuple[Indices, NDArray[np.bool_]]:
        """Tokens as (silos, width, length), and which of them are not padding."""
        length = min(self.limit, self.padded(max(pick.length for pick in picks)))
        tokens = np.full((len(picks), width, length), self.tokenizer.pad_token_id)
        real = np.empty(tokens.shape, bool)
        places = np.arange(length)
        for silo, (shard, rows) in enumerate(picks):
            assert shard.starts is not None
            repeated = np.resize(rows, width)[:, None]
            real[silo] = places < shard.lengths[repeated]
            tokens[silo][real[silo]] = shard.values[(shard.starts[repeated] + places)[real[silo]]]
        return tokens, real

    def save_preprocessor(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)


class TextClassification(TextObjective):
    # Whether transformers builds a mask depends on the batch, and a graph cannot wait for the
    # compiler to catch up with that.
    compiles = False

    def __init__(self, model: Any, settings: ModelSettings, task: TaskSpec) -> None:
        super().__init__(model, settings, task)
        self.tokenizer.model_max_length = self.limit
        # A causal classifier finds the end of each text by this number.
        model.config.pad_token_id = self.tokenizer.pad_token_id

    def tokenise(self, examples: list[Example]) -> list[Encoded]:
        texts = [text for _, text in examples]
        whole = self.tokenizer(texts, verbose=False)["input_ids"]
        return [
            (self.tokenizer(text, truncation=True)["input_ids"], True)
            if len(tokens) > self.limit
            else (tokens, False)
            for text, tokens in zip(texts, whole, strict=True)
        ]

    def collate(self, picks: Sequence[Pick], *, width: int) -> Batch:
        inputs = tuple(self.upload(part).flatten(0, 1) for part in self.gather(picks, width=width))
        return Batch(self.class_targets(picks, width=width), inputs)

    def logits(self, *inputs: Tensor) -> Tensor:
        tokens, real = inputs
        return self.model(input_ids=tokens, attention_mask=real.long()).logits

    def take_shortcuts(self) -> None:
        self.model.config.use_cache = False
        shortcuts.skip_unread_tokens(self.model)


class InstructionTuning(TextObjective):
    """The loss covers the assistant's turns only. A shard stores any other token t as ~t < 0."""

    def __init__(self, model: Any, settings: ModelSettings, task: TaskSpec) -> None:
        super().__init__(model, settings, task)
        if not getattr(model.config, "is_decoder", True):
            raise FmflError(f"Instruction tuning needs a causal model, and {settings.name} is not.")
        if not self.tokenizer.is_fast:
            raise FmflError(f"{settings.name} needs a tokenizer.json for instruction tuning.")
        ensure_chat_template(self.tokenizer)

    def tokenise(self, examples: list[Example]) -> list[Encoded]:
        return [tokenise_chat(self.tokenizer, *example, limit=self.limit) for example in examples]

    def collate(self, picks: Sequence[Pick], *, width: int) -> Batch:
        stored, real = self.gather(picks, width=width)
        tokens = np.where(stored < 0, ~stored, stored)
        learnt = real & (stored >= 0)
        learnt[:, :, 0] = False
        for silo, pick in enumerate(picks):
            learnt[silo, len(pick.rows) :] = False
        count = width * self.padded(-(-int(learnt.sum(axis=(1, 2)).max()) // width))
        targets = np.full((len(picks), count), IGNORED)
        places = np.empty_like(targets)
        for silo in range(len(picks)):
            found = np.flatnonzero(learnt[silo])
            targets[silo, : len(found)] = tokens[silo].ravel()[found]
            # Each token is predicted from the place before it.
            places[silo] = silo * tokens[silo].size + np.resize(found - 1, count)
        inputs = self.upload(tokens).flatten(0, 1), self.upload(places.ravel())
        return Batch(self.upload(targets), inputs)

    def logits(self, *inputs: Tensor) -> Tensor:
        tokens, places = inputs

        def responses_only(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            return arguments[0].flatten(0, 1)[places][None]

        with self.model.get_output_embeddings().register_forward_pre_hook(responses_only):
            return self.model(input_ids=tokens, use_cache=False).logits.squeeze(0)

    def take_shortcuts(self) -> None:
        shortcuts.drop_attention_mask(self.model)
