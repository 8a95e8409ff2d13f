"""An ordinary ServerApp, but for the three marked lines."""

import task
from flwr.app import ArrayRecord
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

from fmfl_flower import IncentiveStrategy, Validation  # 1

app = ServerApp()


@app.main()
def main(grid, context):
    features, labels = task.validation_data()

    def predict(arrays):
        return features @ arrays.to_numpy_ndarrays()[0]

    strategy = FedAvg(fraction_evaluate=0)
    validation = Validation(predict=predict, labels=labels)  # 2
    strategy = IncentiveStrategy(strategy, validation, out=f"runs/{context.run_id}")  # 3
    strategy.start(grid, ArrayRecord([task.initial_weights()]), context.run_config["rounds"])
