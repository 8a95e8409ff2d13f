"""Starting a federation's containers, and a run in them."""

from collections.abc import Sequence
from pathlib import Path

from fmfl_flower.deploy.docker import compose, hand_over
from fmfl_flower.deploy.folder import MOUNTED, Federation
from fmfl_flower.deploy.runs import choose_run
from fmfl_flower.deploy.submit import Job
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.reading import read_entries
from fmfl_flower.ledger.records import Reply, Round


def up(federation: Federation) -> None:
    hand_over(*(federation.folder / name for name in MOUNTED))
    compose(federation.folder, "up", "--detach")


def down(federation: Federation) -> None:
    """Remove the containers and networks. The volumes stay."""
    compose(federation.folder, "down")


def run(
    federation: Federation,
    overrides: Sequence[str] = (),
    *,
    resume: bool = False,
    timeout: float = 3600,
    wait: float = 120,
) -> Path:
    """Run a job to its end on a federation that is up, and return the run's folder."""
    if not federation.roster.silos:
        raise FmflError("The federation has no silos. `fmfl deploy add` enrols one.")
    if not compose(federation.folder, "ps", "--quiet", "superlink", capture=True).strip():
        raise FmflError("The federation is down. `fmfl deploy up` starts it.")
    out = choose_run(federation.folder / "runs", resume=resume)
    job = Job(run=out.name, overrides=tuple(overrides), resume=resume, timeout=timeout, wait=wait)
    submit = ("python", "-m", "fmfl_flower.deploy.submit", job.model_dump_json())
    try:
        compose(federation.folder, "exec", "-T", "superlink", *submit)
    except FmflError:
        raise FmflError(
            "The run was refused or cut short. Every whole round is in its ledger, and "
            "`fmfl deploy run --resume` goes on from the last."
        ) from None
    require_trained(out)
    return out


def require_trained(run: Path) -> None:
    rounds = (entry for entry in read_entries(run) if isinstance(entry, Round))
    if not any(line.reply is Reply.AGGREGATED for entry in rounds for line in entry.lines):
        raise FmflError(
            f"No silo's update reached the model, so the adapter in {run} is untrained. Its report "
            "has each silo's reason. A silo that failed finds the cause with `./silo check`."
        )
