"""No mechanism at all: the control in every comparison."""

from fmfl_flower.mechanism.protocol import Mechanism


class FedAvg(Mechanism):
    """Serves every silo for nothing, and aggregates every well-formed reply."""

    name = "fedavg"
    gated = False
    reads_claims = False
