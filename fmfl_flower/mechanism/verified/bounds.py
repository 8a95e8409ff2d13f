"""The bound on a live update's norm, which holds in the same round and takes no evidence."""

from fmfl_flower.mechanism.evidence import Evidence
from fmfl_flower.mechanism.verified.cohort import typical
from fmfl_flower.mechanism.verified.dossier import VerifiedState


def clipped(evidence: Evidence, state: VerifiedState, *, clip: float) -> dict[str, float]:
    """Return the factor that cuts each live update to `clip` times a long but ordinary one."""
    scales = dict.fromkeys(evidence.live, 1.0)
    norms = {n: u.norm for n, u in evidence.live.items() if u.norm > evidence.rounding}
    if not norms:
        return scales
    ordered = sorted(norms.values())
    last = len(ordered) - 1
    # The upper quartile, held to twice the median, or a few boosters would vouch for one another.
    long = min(ordered[3 * last // 4], 2 * ordered[last // 2])
    weights = {name: evidence.silos[name].weight or 1.0 for name in norms}
    firsts = {name: first.norm for name in norms if (first := state.dossier(name).baseline)}
    usual_weight = sorted(weights.values())[last // 2]
    usual_first = -typical(-norm for norm in firsts.values())
    for name, norm in norms.items():
        # A large silo may take more steps, as far as its first answer bears that out.
        borne_out = firsts[name] / usual_first if usual_first and name in firsts else 1.0
        allowed = max(1.0, min(weights[name] / usual_weight, borne_out))
        scales[name] = min(1.0, clip * long * allowed / norm)
    return scales
