"""Reputation that lasts from run to run, in a file and optionally on an EVM chain."""

from fmfl_flower.reputation.lasting import lasting_reputation
from fmfl_flower.reputation.settings import ReputationSettings

__all__ = ["ReputationSettings", "lasting_reputation"]
