"""The two kinds of linear layer that transformers' models use."""

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

Dense = nn.Linear | Conv1D


def matrix_of(layer: Dense) -> Tensor:
    """The weight as (outputs, inputs). GPT-2's layer keeps it the other way round."""
    return oriented(layer.weight, layer)


def oriented(matrix: Tensor, layer: nn.Module) -> Tensor:
    """Turn a matrix from (outputs, inputs) to the way that `layer` keeps its weight, or back."""
    return matrix.T if isinstance(layer, Conv1D) else matrix
