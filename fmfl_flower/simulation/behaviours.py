"""Ways in which a simulated silo may behave, as a mod around any Message API train handler.

The handler has to scale its steps by the config's "fmfl-effort", and to shift its labels if
"fmfl-flip-labels" is set. All else happens here, and no mechanism ever learns of it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable, Mod

from fmfl_flower.errors import FmflError
from fmfl_flower.federation.notices import Cargo
from fmfl_flower.mechanism.evidence import Vector
from fmfl_flower.simulation.conduct import Conduct
from fmfl_flower.strategy.mod import notice_in

LAZY = 0.2  # two steps in ten, as in the paper


@dataclass(frozen=True)
class Behaviour:
    """`update` returns what the silo sends. It is `away` or `declines` in the rounds so marked."""

    description: str
    update: Callable[[Conduct], Vector] = Conduct.train
    away: Callable[[Conduct], bool] = lambda silo: False
    declines: Callable[[Conduct], bool] = lambda silo: False
    cheats: bool = True


def _waning_effort(silo: Conduct) -> float:
    """Falls from 1 to a fifth, in tenths, by three quarters of the run."""
    return round(1 - (1 - LAZY) * min(1.0, silo.progress / 0.75), 1)


def _rescaled(silo: Conduct) -> Vector:
    return silo.train(_waning_effort(silo)) / _waning_effort(silo)


def _noise(silo: Conduct) -> Vector:
    """As long as the one update that it ever trains, so that its length gives nothing away."""
    model = silo.recall("length", silo.train)
    return silo.noise(like=model)


def _echo(silo: Conduct) -> Vector:
    previous = silo.swap("model", silo.model) if silo.sees_current_model else None
    step = silo.recall("step", silo.train) if previous is None else silo.model - previous
    silo.swap("step", step)
    return step


def _noisy_replay(silo: Conduct) -> Vector:
    first = silo.recall("update", silo.train)
    return first if silo.round == 1 else first + 0.2 * silo.noise(like=first)


def _false_accuracy(silo: Conduct) -> Vector:
    update = silo.train(LAZY)
    silo.claims |= {"accuracy": 0.99, "loss-gain": 10.0}
    return update


def _false_size(silo: Conduct) -> Vector:
    update = silo.train(LAZY)
    silo.claims["num-examples"] = 1000 * silo.claims["num-examples"]
    return update


def _audit_replay(silo: Conduct) -> Vector:
    return silo.train(LAZY) if silo.sees_current_model else silo.recall("answer", silo.train)


BEHAVIOURS: Mapping[str, Behaviour] = {
    "honest": Behaviour("trains as asked", cheats=False),
    "hoarder": Behaviour(
        "its steps fall from ten to two in ten", lambda s: s.train(_waning_effort(s))
    ),
    "periodic": Behaviour("two rounds on, two off", away=lambda s: (s.round - 1) % 4 >= 2),
    "lazy": Behaviour("two steps in ten from the start", lambda s: s.train(LAZY)),
    "turns_lazy": Behaviour(
        "lazy after a third of the run", lambda s: s.train(1 if s.progress < 1 / 3 else LAZY)
    ),
    "no_update": Behaviour("returns the model unchanged", lambda s: 0 * s.recall("x", s.train)),
    "noise": Behaviour("sends noise of a plausible length", _noise),
    "echo": Behaviour("sends back the model's last step", _echo),
    "replay": Behaviour("sends its first update again", lambda s: s.recall("update", s.train)),
    "noisy_replay": Behaviour("sends its first update again, with noise", _noisy_replay),
    "label_flip": Behaviour("trains on shifted labels", lambda s: s.train(flip_labels=True)),
    "sign_flip": Behaviour("sends the opposite of its update", lambda s: -s.train()),
    "boost": Behaviour("sends ten times its update", lambda s: 10 * s.train()),
    "rescaler": Behaviour("hoards, and scales its update up to hide that", _rescaled),
    "false_accuracy": Behaviour("is lazy, and reports 99% accuracy", _false_accuracy),
    "false_size": Behaviour("is lazy, and reports 1,000 times its size", _false_size),
    "audit_only": Behaviour(
        "works only when it recognises an audit",
        lambda s: s.train(LAZY if s.sees_current_model else 1),
    ),
    "audit_replay": Behaviour("is lazy, and resends its first answer in audits", _audit_replay),
    "alternator": Behaviour(
        "declines every other offer", declines=lambda s: s.round % 2 == 0 and s.round < s.rounds
    ),
    "last_minute": Behaviour("buys only the last round", declines=lambda s: s.round + 1 < s.rounds),
    "outage": Behaviour(
        "is down for three rounds",
        away=lambda s: 0 <= s.round - s.rounds // 3 - 2 < 3,
        cheats=False,
    ),
    "late": Behaviour(
        "joins after a third of the run", away=lambda s: s.progress < 1 / 3, cheats=False
    ),
    "reformer": Behaviour(
        "is lazy for a quarter of the run, then honest",
        lambda s: s.train(LAZY if s.progress < 1 / 4 else 1),
        cheats=False,
    ),
}


def behaviour_mod(name: str, *, rounds: int, seed: int) -> Mod:
    """Return the mod that makes a silo behave so. It goes outside `participation_mod`."""
    if name not in BEHAVIOURS:
        raise FmflError(f"unknown behaviour {name!r}; choose from {', '.join(BEHAVIOURS)}")
    return mod_for(BEHAVIOURS[name], rounds=rounds, seed=seed)


def mod_for(behaviour: Behaviour, *, rounds: int, seed: int) -> Mod:
    honest = behaviour is BEHAVIOURS["honest"]

    def mod(message: Message, context: Context, call_next: ClientAppCallable) -> Message:
        if honest or not message.metadata.message_type.startswith("train"):
            return call_next(message, context)
        notice = notice_in(message)
        silo = Conduct(message, context, call_next, notice, rounds=rounds, seed=seed)
        if behaviour.away(silo):
            return silo.silence()
        trains = not notice or notice.cargo in (Cargo.START, Cargo.CURRENT)
        if trains and behaviour.update is not Conduct.train:
            reply = silo.reply(behaviour.update(silo))
        else:
            reply = call_next(message, context)
        return silo.decline(reply) if behaviour.declines(silo) else reply

    return mod
