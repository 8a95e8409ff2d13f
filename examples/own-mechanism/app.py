"""A least-squares fit under the mechanism. The third node trains on targets of the wrong sign."""

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from mechanism import ThreeStrikes

from fmfl_flower import IncentiveStrategy, Validation

TRUTH = np.linspace(-1, 1, 20)
SABOTEUR = 2

server = ServerApp()
client = ClientApp()


def sample(seed):
    rng = np.random.default_rng(seed)
    inputs = rng.normal(size=(200, len(TRUTH)))
    return inputs, inputs @ TRUTH + rng.normal(scale=0.1, size=len(inputs))


@server.main()
def main(grid, context):
    inputs, targets = sample(seed=0)

    def loss(arrays):
        return np.mean((inputs @ arrays.to_numpy_ndarrays()[0] - targets) ** 2)

    strategy = IncentiveStrategy(
        FedAvg(fraction_evaluate=0),
        Validation(loss=loss),
        ThreeStrikes(fee=8),
        out=f"runs/{context.run_id}",
    )
    strategy.start(grid, ArrayRecord([np.zeros_like(TRUTH)]), context.run_config["rounds"])


@client.train()
def train(message, context):
    index = context.node_config["partition-id"]
    inputs, targets = sample(seed=1 + index)
    targets = -targets if index == SABOTEUR else targets
    [weights] = message.content["arrays"].to_numpy_ndarrays()
    weights = weights - 0.3 * inputs.T @ (inputs @ weights - targets) / len(targets)
    metrics = MetricRecord({"num-examples": len(targets)})
    return Message(RecordDict({"arrays": ArrayRecord([weights]), "m": metrics}), reply_to=message)
