"""The default mechanism: the paper's four stages, resting on what the server measures itself."""

from fmfl_flower.mechanism.verified.mechanism import Verified
from fmfl_flower.mechanism.verified.own_signal import Signal
from fmfl_flower.mechanism.verified.terms import VerifiedTerms

__all__ = ["Signal", "Verified", "VerifiedTerms"]
