"""Plain FedAvg, which measures nothing. It polls as quickly as our server does."""

import time

import numpy as np
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from fmfl_flower.deploy.grid import PromptGrid

SILOS = 3

app = ServerApp()


class TimedFedAvg(FedAvg):
    def aggregate_train(self, server_round, replies):
        assert sum(reply.has_content() for reply in replies) == SILOS
        aggregated = super().aggregate_train(server_round, replies)
        print(f"round ended at {time.time()}", flush=True)
        return aggregated


@app.main()
def main(grid, context):
    strategy = TimedFedAvg(fraction_evaluate=0, min_train_nodes=SILOS, min_available_nodes=SILOS)
    nothing = ArrayRecord([np.zeros(1, np.float32)])
    strategy.start(PromptGrid(grid), nothing, context.run_config["rounds"])
