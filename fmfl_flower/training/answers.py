"""A language model's answers, read off a shard of chats.

A shard stores a token t that is not learnt as ~t < 0, and a chat's first token is never predicted.
"""

from collections.abc import Callable, Collection

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.training.rows import Indices
from fmfl_flower.training.shard import Shard

LONGEST_SAMPLE = 48


def answer_lengths(shard: Shard, rows: Indices) -> Indices:
    """Return how many tokens are predicted in each of these chats."""
    return np.array([np.count_nonzero(shard.tokens(row)[1:] >= 0) for row in rows], np.int64)


def count_exact(right: NDArray[np.bool_], lengths: Indices) -> int:
    """Count the chats without a wrong token. `right` has their predictions end to end."""
    return sum(bool(chat.all()) for chat in np.split(right, np.cumsum(lengths))[:-1])


def first_exchange(shard: Shard, row: int) -> tuple[list[int], list[int]]:
    """Return the tokens of a chat up to its first answer, and those of that answer."""
    stored = np.append(shard.tokens(row), -1)
    start = 1 + int(np.argmax(stored[1:] >= 0))
    end = start + int(np.argmax(stored[start:] < 0))
    return np.where(stored < 0, ~stored, stored)[:start].tolist(), stored[start:end].tolist()


def greedy_answer(
    prompt: list[int], predict: Callable[[Shard], int], *, ends: Collection[int], room: int
) -> list[int]:
    """Extend `prompt` by the likeliest token, until one of `ends` or a length of `room`.

    `predict` returns the likeliest value of the one token that is learnt in the shard given to it.
    """
    tokens = list(prompt)
    while len(tokens) < min(room, len(prompt) + LONGEST_SAMPLE):
        stored = np.append(~np.array(tokens), 0)
        token = predict(Shard(stored, np.array([len(stored)]), None, np.zeros(1, np.int64)))
        if token in ends:
            break
        tokens.append(token)
    return tokens[len(prompt) :]
