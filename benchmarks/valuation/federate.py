"""One consortium through the real strategy, with ordinary clients that train a linear head."""

from dataclasses import dataclass, field, replace

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from scipy.special import log_softmax

from benchmarks.valuation.recipes import RECIPES
from fmfl_flower import IncentiveStrategy, Validation
from fmfl_flower.federation.notices import Cargo
from fmfl_flower.mechanism.verified import Verified
from fmfl_flower.simulation.grid import LocalGrid
from fmfl_flower.strategy.mod import notice_in

LIST_PRICE, OPERATOR_COST = 1000, 1000


@dataclass(frozen=True)
class Cheat:
    """A member that recognises every test, first contact included, and holds back otherwise."""

    steps: float = 1.0  # the share that it takes
    data: float = 1.0  # the share that it trains on
    disguised: bool = False  # it scales its update to the norm that full work would have had
    echo: float = 0.0  # it adds the model's last step, at this multiple of its update's norm
    mimic: float = 0.0  # it adds the model itself, likewise

    def __str__(self):
        changed = {key: value for key, value in vars(self).items() if value != getattr(Cheat, key)}
        return ", ".join(f"{key}={value}" for key, value in changed.items())


@dataclass
class Federated:
    consortium: object
    recipe: str = "sgd"
    rounds: int = 20
    seed: int = 0
    claims: dict = field(default_factory=dict)  # member -> the size that it states
    cheats: dict = field(default_factory=dict)  # member -> Cheat
    mods: dict = field(default_factory=dict)  # member -> a client mod
    basis: str = "labels"  # what the server validates by: "labels", "loss" or "size" (nothing)

    def run(self):
        """Run it. Returns itself, with the summary's `silos`, and `bills` in list prices.

        A suspended member's bill includes the list price of the progress that it went without.
        """
        count = len(self.consortium.members)
        self.names, self._seen = [f"member-{i}" for i in range(count)], {}
        recipe, validation = RECIPES[self.recipe], self.consortium.validation
        features = recipe.features(validation)
        self._members = [replace(rows, x=features(rows.x)) for rows in self.consortium.members]
        terms = {"list_price": LIST_PRICE, "operator_cost": OPERATOR_COST, "currency": "EUR"}
        self.strategy = IncentiveStrategy(
            recipe.strategy(),
            self._validation(replace(validation, x=features(validation.x))),
            Verified(**terms),
            seed=self.seed,
            keep_best=recipe.tuned,
            names=lambda grid: dict(zip(grid.get_node_ids(), self.names, strict=True)),
        )
        grid = LocalGrid(self._client_app(), [{"member": member} for member in range(count)])
        start = np.zeros((self.consortium.test.x.shape[1], self.consortium.classes), np.float32)
        self.strategy.start(grid, ArrayRecord([start]), self.rounds)
        ledger = self.strategy.federation.ledger
        self.silos = ledger.summary().silos
        self.bills = np.array([silo.paid for silo in self.silos]) / LIST_PRICE
        progress = np.array([ledger.account(name).progress for name in self.names])
        suspended = np.array([silo.status == "suspended" for silo in self.silos])
        self.bills += suspended * (progress.max() - progress)
        return self

    def _validation(self, rows):
        def predict(arrays):
            return rows.x @ arrays["0"].numpy()

        def loss(arrays):
            return -log_softmax(predict(arrays), axis=1)[np.arange(len(rows)), rows.y].mean()

        return {"labels": Validation(predict, rows.y), "loss": Validation(loss=loss)}.get(
            self.basis
        )

    def _client_app(self):
        def own_mod(message, context, call_next):
            mod = self.mods.get(context.node_config["member"])
            return mod(message, context, call_next) if mod else call_next(message, context)

        app = ClientApp(mods=[own_mod])

        @app.train()
        def train(message, context):
            member, weights = context.node_config["member"], message.content["arrays"]["0"].numpy()
            notice = notice_in(message)
            cheat = self.cheats.get(member) if notice.cargo is Cargo.CURRENT else None
            # An audit comes with the config of round 1, and so with its learning rate.
            elapsed = (message.content["config"]["server-round"] - 1) / self.rounds
            update = self._update(
                member, weights, cheat or Cheat(), number=notice.round, elapsed=elapsed
            )
            size = self.claims.get(member, len(self.consortium.members[member]))
            metrics = MetricRecord({"num-examples": size})
            content = RecordDict({"arrays": ArrayRecord([weights + update]), "metrics": metrics})
            return Message(content, reply_to=message)

        return app

    def _update(self, member, weights, cheat, *, number, elapsed):
        recipe, rows = RECIPES[self.recipe], self._members[member]

        def trained(part, steps):
            rng = np.random.default_rng([self.seed, member, number])
            return recipe.update(
                weights, part, steps=max(1, round(steps)), elapsed=elapsed, rng=rng
            )

        steps = recipe.steps(len(rows))
        update = trained(rows[: max(2, round(cheat.data * len(rows)))], cheat.steps * steps)
        norm = np.linalg.norm(update)
        if cheat.echo:
            step, self._seen[member] = weights - self._seen.get(member, 0), weights
            update += cheat.echo * norm * step / (np.linalg.norm(step) + 1e-30)
        if cheat.mimic:
            update += cheat.mimic * norm * weights / np.linalg.norm(weights)
        if cheat.disguised:
            # Granted for nothing here, although a real cheater would have to guess it.
            update *= np.linalg.norm(trained(rows, steps)) / np.linalg.norm(update)
        return update
