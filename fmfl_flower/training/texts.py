"""Text classification and instruction tuning. Tokens are padded on the right."""

import inspect
import logging
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AutoTokenizer

from fmfl_flower.errors import FmflError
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
    def __init__(
        self, model: Any, settings: ModelSettings, task: TaskSpec, source: str, revision: str | None
    ) -> None:
        super().__init__(model, task)
        tokenizer: Any = AutoTokenizer.from_pretrained(
            source, revision=revision, trust_remote_code=False
        )
        if (padding := _padding_in_positions(model)) is not None:
            tokenizer.pad_token = tokenizer.convert_ids_to_tokens(padding)
        elif tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.convert_ids_to_tokens(0)
        limits = settings.max_length, tokenizer.model_max_length, positions_of(model)
        self.limit = min(limit for limit in limits if limit > 0)
        tokenizer.padding_side = "right"
        self.tokenizer = tokenizer
        self.settings = settings.model_copy(update={"max_length": self.limit})
        self._prepare_model()

    @abstractmethod
    def _prepare_model(self) -> None: ...

    def _ordinary_tokens(self) -> list[int]:
        """Eight tokens from all over the vocabulary, none of them special."""
        special = set(self.tokenizer.all_special_ids)
        spread = np.linspace(0, self.tokenizer.vocab_size - 1, 24, dtype=int)[4:].tolist()
        ordinary = [token for token in spread if token not in special]
        if len(ordinary) < 8:
            raise FmflError(f"The model {self.settings.name!r} has no tokenizer files.")
        return ordinary[:8]

    @abstractmethod
    def tokenise(self, examples: list[Example]) -> list[Encoded]: ...

    def encode(self, rows: Rows) -> Shard:
        counts: list[int] = []
        truncated = 0

        def blocks() -> Iterator[NDArray[np.int32]]:
            nonlocal truncated
            for block in rows.blocks():
                for (where, _), (tokens, cut) in zip(block, self.tokenise(block), strict=True):
                    if not tokens:
                        raise FmflError(f"{where}: the model's tokenizer finds no token in it.")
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

    def _prepare_model(self) -> None:
        self.tokenizer.model_max_length = self.limit
        for config in (self.model.config, self.model.config.get_text_config()):
            # A causal classifier finds the end of each text by this number.
            config.pad_token_id = self.tokenizer.pad_token_id
            config.use_cache = False
        self._token_types = self._find_token_types()

    def _find_token_types(self) -> Tensor | None:
        """Each token's type, if the tokenizer gives types. XLNet's <cls> has its own."""
        encoded = self.tokenizer(self.tokenizer.decode(self._ordinary_tokens()))
        takes_types = "token_type_ids" in inspect.signature(self.model.forward).parameters
        if not takes_types or "token_type_ids" not in encoded:
            return None
        types = np.zeros(max(self.tokenizer.vocab_size, len(self.tokenizer)), np.int64)
        types[encoded["input_ids"]] = encoded["token_type_ids"]
        return self.upload(types)

    def probe(self) -> Pick:
        tokens = self._ordinary_tokens()
        texts = [("probe", self.tokenizer.decode(part)) for part in (tokens, tokens[-5:])]
        return _pick_of([tokens for tokens, _ in self.tokenise(texts)])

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

    def stock_logits(self, *inputs: Tensor) -> Tensor:
        tokens, real = inputs
        types = {} if self._token_types is None else {"token_type_ids": self._token_types[tokens]}
        return self.model(input_ids=tokens, attention_mask=real.long(), **types).logits

    def unpadded_logits(self, *inputs: Tensor) -> Tensor:
        examples = zip(*inputs, strict=True)
        return torch.cat(
            [self.stock_logits(x[real][None], real[real][None]) for x, real in examples]
        )


class InstructionTuning(TextObjective):
    """The loss covers the assistant's turns only. A shard stores any other token t as ~t < 0."""

    def _prepare_model(self) -> None:
        if not self.tokenizer.is_fast:
            raise FmflError(f"{self.settings.name} needs a tokenizer.json for instruction tuning.")
        ensure_chat_template(self.tokenizer)

    def probe(self) -> Pick:
        """They differ only from the third token on."""
        tokens = self._ordinary_tokens()
        return _pick_of([tokens[:4], tokens[:2] + tokens[4:6]])

    def check_probe(self, logits: Tensor) -> None:
        """A model that sees later tokens would learn to copy its answers."""
        difference = logits[:3] - logits[3:6]
        early, late = difference[:2].norm(), difference[2].norm()
        # A mixture of experts rounds differently when other tokens share an expert.
        if early > (1e-4 if self.model.dtype == torch.float32 else 0.1) * late:
            raise FmflError(
                f"Instruction tuning needs a causal model, and {self.settings.name} is not: "
                "its output for a token depends on the tokens after it."
            )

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
        inputs = (self.upload(part).flatten(0, 1) for part in (tokens, real, places))
        return Batch(self.upload(targets), tuple(inputs))

    def _all_logits(self, tokens: Tensor, real: Tensor) -> Tensor:
        return self.model(input_ids=tokens, attention_mask=real.long(), use_cache=False).logits

    def stock_logits(self, *inputs: Tensor) -> Tensor:
        tokens, real, places = inputs
        return self._all_logits(tokens, real).flatten(0, 1)[places]

    def unpadded_logits(self, *inputs: Tensor) -> Tensor:
        tokens, real, places = inputs
        if real.all():
            return self.stock_logits(*inputs)
        examples = zip(tokens, real, strict=True)
        logits = [self._all_logits(x[own][None], own[own][None])[0] for x, own in examples]
        places_without_padding = real.flatten().cumsum(0)[places] - 1
        return torch.cat(logits)[places_without_padding]

    def logits(self, *inputs: Tensor) -> Tensor:
        """Padding comes last, so it needs no mask. Only the responses reach the last layer."""
        tokens, _, places = inputs

        def responses_only(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
            return arguments[0].flatten(0, 1)[places][None]

        with self.model.get_output_embeddings().register_forward_pre_hook(responses_only):
            return self.model(input_ids=tokens, use_cache=False).logits.squeeze(0)

    def take_shortcuts(self) -> None:
        """Every token's output is read, so none can be skipped."""


def positions_of(model: Any) -> int:
    """How many tokens the model takes, or 0 if it sets no limit."""
    config = model.config.get_text_config()
    names = "max_position_embeddings", "max_target_positions", "max_seq_len"
    positions = next(filter(None, (getattr(config, name, None) for name in names)), 0)
    padding = _padding_in_positions(model)
    return max(0, positions - (0 if padding is None else padding + 1))


def _padding_in_positions(model: Any) -> int | None:
    """RoBERTa and its kin count positions from after the pad id, which therefore cannot change."""
    tables = (one for name, one in model.named_modules() if name.endswith("position_embeddings"))
    return getattr(next(tables, None), "padding_idx", None)


def _pick_of(texts: list[list[int]]) -> Pick:
    lengths = np.array([len(tokens) for tokens in texts])
    shard = Shard(np.concatenate(texts), lengths, None, np.cumsum(lengths) - lengths)
    return Pick(shard, np.arange(len(texts)))
