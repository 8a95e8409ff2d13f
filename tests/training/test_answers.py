"""Exact match and sample answers, against transformers' own greedy generation."""

import numpy as np
import torch

from fmfl_flower.training.answers import LONGEST_SAMPLE, first_exchange
from fmfl_flower.training.export import merge
from fmfl_flower.training.shard import Shard


def test_answers_are_those_that_the_exported_model_generates(bench, tmp_path):
    made = bench("instruction-tuning", "llama")
    made.trainer.save(made.adapter, tmp_path)
    merged = merge(tmp_path)

    def generate(prompt, most):
        tokens = merged.model.generate(torch.tensor([prompt]), max_new_tokens=most, do_sample=False)
        return tokens[0, len(prompt) :].tolist()

    prompt, _ = first_exchange(made.shard, 0)
    expected, own = made.trainer.answer(made.adapter, made.shard, 0)
    assert expected == made.inputs[0][-1]["content"]
    stock = merged.tokenizer.decode(generate(prompt, LONGEST_SAMPLE), skip_special_tokens=True)
    assert own == stock.strip()

    chats = []
    for row in range(8):
        prompt = first_exchange(made.shard, row)[0]
        answer = generate(prompt, 1 + row % 3)
        answer[-1] += row < 3  # three of the eight are wrong in their last token
        chats.append(np.array([*~np.array(prompt), *answer]))
    lengths = np.array([len(chat) for chat in chats])
    shard = Shard(np.concatenate(chats), lengths, None, np.cumsum(lengths) - lengths)
    assert made.trainer.score([(made.adapter, shard)])[0].exact_match == 5 / 8
