"""An ordinary NumPyClient. The mod gives it a price limit and a budget."""

import task
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from fmfl_flower import participation_mod


class LoraClient(NumPyClient):
    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def fit(self, parameters, config):
        return task.fit(parameters, self.images, self.labels), len(self.labels), {}


def client_fn(context):
    own = task.examples(context.node_config["partition-id"], context.node_config["num-partitions"])
    return LoraClient(*own).to_client()


app = ClientApp(client_fn=client_fn, mods=[participation_mod(price_limit=25, budget=200)])
