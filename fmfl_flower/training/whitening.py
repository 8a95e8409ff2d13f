"""The coordinates in which the head learns: its inputs centred, whitened and scaled.

A pretrained model's features share a large mean and a few strong directions, which cap the
learning rate of a linear head and make silos with different classes pull against each other. The
head's SGD step is therefore taken as if its input x were

    z = gain · (I − Σⱼ (1 − √(λₖ / λⱼ)) vⱼvⱼᵀ) (x − mean),   for j < k,

where λⱼ and vⱼ are the features' principal variances and directions, and E‖z‖ ≈ NORM. Only the
step changes. The weights stay those of an ordinary linear layer on x, which PEFT loads as it is.
"""

import base64
from dataclasses import asdict, dataclass
from typing import Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

Array = NDArray[np.float32]

NORM = 20.0
MOST_DIRECTIONS = 32
ROWS_PER_DIRECTION = 4


@dataclass(frozen=True, eq=False)
class Whitening:
    mean: Array
    # Row j is √(1 − λₖ / λⱼ) vⱼ, so that zᵀz = gain² · (x − mean)ᵀ (I − dampedᵀ damped) (x − mean).
    damped: Array
    gain: Array

    @classmethod
    def fit(cls, features: Array, *, centred: bool) -> Self:
        """A layer without a bias cannot follow a shift of its inputs, so it is not `centred`."""
        rows = len(features)
        # Shrunk toward zero, so that a single row, or rows all alike, still have a spread.
        mean = centred * features.sum(axis=0, dtype=np.float64) / (rows + 1)
        _, singular, directions = np.linalg.svd(features - mean, full_matrices=False)
        variances = singular**2 / rows
        spanned = int(np.sum(variances > 1e-8 * variances[0]))
        k = min(MOST_DIRECTIONS, spanned // ROWS_PER_DIRECTION)
        damped = np.sqrt(1 - variances[k] / variances[:k])[:, None] * directions[:k]
        total = k * variances[k] + variances[k:].sum()
        gain = NORM / np.sqrt(total) if total > 0 else 1.0
        return cls(*(np.asarray(part, np.float32, order="C") for part in (mean, damped, [gain])))

    def to_text(self) -> str:
        return base64.b64encode(safetensors.numpy.save(asdict(self))).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        return cls(**safetensors.numpy.load(base64.b64decode(text)))


def is_refit_due(round_number: int) -> bool:
    """In rounds 1, 2, 4, 8 and so on: the features move most at the start."""
    return round_number.bit_count() == 1
