"""What each update is worth on the server's data, at a cost linear in their number."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fmfl_flower.mechanism.evidence import Referee, Vector


def marginal_benefits(referee: Referee, vectors: Sequence[Vector]) -> NDArray[np.float64]:
    """Estimate the Banzhaf value of each update, less the mean of these values.

    A coalition is worth the fall in validation loss under the mean of its updates. A typical one
    holds half of the N silos and sits near the mean ū of them all, so one more silo moves it by
    2(uᵢ − ū)/N. To second order, the silo's own curvature term cancels between the coalitions that
    hold it and those that do not, which leaves

        valueᵢ ≈ −∇L(w + ū) · 2(uᵢ − ū)/N.

    That takes one gradient, or N passes as finite differences. Updates are not weighted by
    size, since size is only a claim.
    """
    count = len(vectors)
    mean = sum(vectors[1:], start=vectors[0]) / count
    gradient = referee.gradient(mean)
    if gradient is not None:
        changes = np.array([2 / count * float(gradient @ vector) for vector in vectors])
    else:
        # A short step, as a long one would bring the curvature term back.
        reach = 0.25 / count
        losses = [referee.loss(mean + reach * (vector - mean)) for vector in vectors]
        changes = np.array(losses) * (2 / count / reach)
    # A model that the project cannot score is worth no more than the worst one that it can.
    sound = np.isfinite(changes)
    changes[~sound] = changes[sound].max(initial=-np.inf) if sound.any() else 0.0
    return changes.mean() - changes
