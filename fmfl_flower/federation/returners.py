"""Telling which newcomers are silos that have come back under another name.

A node without a registered name goes by its id, and gets a new one whenever it restarts.
"""

from collections.abc import Iterator, Mapping, Sequence, Set

from fmfl_flower.federation.turns import Turn


def returners(
    turns: Mapping[str, Turn], newcomers: Sequence[str], unnamed: Set[str]
) -> Iterator[tuple[str, Turn]]:
    """Yield each newcomer that takes the place of a silo that has gone silent, with that silo.

    A signing key proves who it is. Without one, an unnamed newcomer is taken for an unnamed node
    that has gone, the one that owes least first. If that guess is wrong, it costs the operator a
    catch-up fee; not to guess would charge a silo twice.
    """
    if not newcomers:
        return
    gone = [
        turn
        for name, turn in turns.items()
        if turn.account.silent and not turn.account.replaced and name not in newcomers
    ]
    gone.sort(key=lambda turn: turn.account.missed)
    waiting = [turns[name] for name in newcomers]

    def could_be(new: Turn, old: Turn) -> bool:
        both_sign = new.account.key and old.account.key
        return new.name in unnamed and old.name.isdecimal() and not both_sign

    for matches in (share_a_key, could_be):
        for new in list(waiting):
            if old := next((old for old in gone if matches(new, old)), None):
                waiting.remove(new)
                gone.remove(old)
                yield new.name, old


def share_a_key(first: Turn, second: Turn) -> bool:
    return first.account.key is not None and first.account.key == second.account.key
