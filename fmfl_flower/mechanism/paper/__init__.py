"""The Stackelberg paper's mechanism as printed, for reproduction."""

from fmfl_flower.mechanism.paper.mechanism import Paper, PaperTerms

__all__ = ["Paper", "PaperTerms"]
