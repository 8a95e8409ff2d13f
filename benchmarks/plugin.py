"""Time a round under each plug-in face beside the bare FedAvg that it wraps.

Clients take one full-batch step of softmax regression, which is nearly free, so the ratio is close
to the worst that a project can see. The wrapper validates, and writes its ledger to disk.
"""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig
from flwr.server.compat.app import start_grid
from flwr.server.strategy import FedAvg as LegacyFedAvg
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.run import Run

from benchmarks.timing import RoundClock, report
from fmfl_flower import IncentiveStrategy, LegacyIncentiveStrategy, Validation
from fmfl_flower.simulation.grid import RUN_ID, LocalGrid

ROUNDS, ROWS, CLASSES = 8, 200, 100
SIZES = ((10, 100), (20, 10_000))  # silos, features


class Problem:
    def __init__(self, silos: int, features: int) -> None:
        rng = np.random.default_rng(0)
        self.silos = silos
        self.labels = rng.integers(CLASSES, size=(silos + 1, ROWS))  # the last part is the server's
        centres = rng.standard_normal((CLASSES, features), dtype=np.float32)
        noise = rng.standard_normal((silos + 1, ROWS, features), dtype=np.float32)
        self.inputs = (centres[self.labels] + noise) / np.float32(features**0.5)
        self.start = np.zeros((features, CLASSES), np.float32)

    def step(self, silo: int, weights: np.ndarray) -> np.ndarray:
        errors = np.exp(self.inputs[silo] @ weights)
        errors /= errors.sum(axis=1, keepdims=True)
        errors[np.arange(ROWS), self.labels[silo]] -= 1
        return weights - self.inputs[silo].T @ errors / ROWS

    def grid(self, app: ClientApp) -> LocalGrid:
        grid = LocalGrid(app, [{"silo": silo} for silo in range(self.silos)])
        grid.set_run(Run.create_empty(RUN_ID))
        return grid

    def validation(self, arrays_of) -> Validation:
        return Validation(lambda model: self.inputs[-1] @ arrays_of(model)[0], self.labels[-1])


def message_api(problem: Problem, out: Path | None) -> float:
    app, clock = ClientApp(), RoundClock()

    @app.train()
    def train(message, context):
        [weights] = message.content["arrays"].to_numpy_ndarrays()
        arrays = ArrayRecord([problem.step(context.node_config["silo"], weights)])
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": ROWS})})
        return Message(content, reply_to=message)

    strategy = FedAvg(fraction_evaluate=0)
    if out:
        validation = problem.validation(ArrayRecord.to_numpy_ndarrays)
        strategy = IncentiveStrategy(strategy, validation, out=out)
    strategy.start(problem.grid(app), ArrayRecord([problem.start]), ROUNDS, evaluate_fn=clock)
    return clock.mean


def legacy_api(problem: Problem, out: Path | None) -> float:
    class Client(NumPyClient):
        def __init__(self, silo):
            self.step = partial(problem.step, silo)

        def fit(self, parameters, config):
            return [self.step(parameters[0])], ROWS, {}

    app = ClientApp(client_fn=lambda context: Client(context.node_config["silo"]).to_client())
    clock, start = RoundClock(), ndarrays_to_parameters([problem.start])
    strategy = LegacyFedAvg(fraction_evaluate=0, initial_parameters=start, evaluate_fn=clock)
    if out:
        validation = problem.validation(list)
        strategy = LegacyIncentiveStrategy(strategy, validation, out=out, num_rounds=ROUNDS)
    start_grid(grid=problem.grid(app), config=ServerConfig(ROUNDS), strategy=strategy)
    return clock.mean


def main() -> None:
    for silos, features in SIZES:
        problem = Problem(silos, features)
        for name, face in (("Message API", message_api), ("Legacy API", legacy_api)):
            with tempfile.TemporaryDirectory() as out:
                bare, wrapped = face(problem, None), face(problem, Path(out))
            what = f"{name}, a round of {silos} silos and {problem.start.size:,} parameters"
            report(what, ours=wrapped, baseline=bare, target="none")


if __name__ == "__main__":
    main()
