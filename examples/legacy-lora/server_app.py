"""Flower's legacy FedAvg, with the mechanism inside `configure_fit` and `aggregate_fit`."""

import task
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.serverapp import ServerApp

from fmfl_flower import LegacyIncentiveStrategy, Validation


def server_fn(context):
    rounds = context.run_config["rounds"]
    images, labels = task.examples()
    strategy = LegacyIncentiveStrategy(
        FedAvg(initial_parameters=ndarrays_to_parameters(task.get_adapter()), fraction_evaluate=0),
        Validation(predict=lambda arrays: task.logits(arrays, images), labels=labels.numpy()),
        out=f"runs/{context.run_id}",
        num_rounds=rounds,  # the legacy server never says when a run ends
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(num_rounds=rounds))


app = ServerApp(server_fn=server_fn)
