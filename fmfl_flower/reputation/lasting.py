"""Carries an auction's reputations into a run, and the run's scores out of it."""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from fmfl_flower.errors import FmflError
from fmfl_flower.mechanism.protocol import Mechanism
from fmfl_flower.reputation.settings import ReputationSettings

if TYPE_CHECKING:
    from fmfl_flower.reputation.store import ReputationStore

DIGITS = 4  # a chain charges by the byte


@contextmanager
def lasting_reputation(
    source: "ReputationSettings | ReputationStore", mechanism: Mechanism
) -> Iterator[None]:
    """Wrap one run. Its scores are recorded only if it ends well; a resumed run is one task."""
    if isinstance(source, ReputationSettings) and source.store is None:
        yield
        return
    from fmfl_flower.mechanism.auction.procurement import Procurement
    from fmfl_flower.mechanism.auction.reputation import Standings, after_tasks
    from fmfl_flower.reputation.records import TaskRecord
    from fmfl_flower.reputation.store import ReputationStore

    if not isinstance(mechanism, Procurement):
        raise FmflError(f"reputation.store is for the auctions; {mechanism.name} keeps none")
    store = ReputationStore.of(source) if isinstance(source, ReputationSettings) else source
    earlier = after_tasks(store.checked().tasks, recency=mechanism.terms.recency)
    # Resuming replaces this with the state that the run was saved with.
    mechanism.state.standings = Standings(task=uuid.uuid4().hex, earlier=earlier)
    yield
    standings = mechanism.state.standings
    scores = {name: round(score, DIGITS) for name, score in sorted(standings.scores.items())}
    store.add(TaskRecord(task=standings.task or uuid.uuid4().hex, scores=scores))
