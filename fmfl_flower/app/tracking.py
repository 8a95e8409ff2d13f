"""Each round's metrics, sent to the experiment tracker that the user named."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fmfl_flower.errors import FmflError

Log = Callable[[Mapping[str, float], int], None]

PROJECT = "fmfl"


def require_tracker(name: str | None) -> None:
    """accelerate would pass over a tracker that is not installed without a word."""
    if name is None:
        return
    from accelerate.tracking import get_available_trackers

    if name not in map(str, get_available_trackers()):
        raise FmflError(f"track is {name!r}, which is not installed. Run: pip install {name}")


@contextmanager
def tracking(name: str | None, run: Path) -> Iterator[Log]:
    """Yield a function that logs a round's metrics. Its files go in the run's folder."""
    if name is None:
        yield lambda metrics, round_number: None
        return
    from accelerate import Accelerator

    folder = run / "tracking"
    folder.mkdir(exist_ok=True)
    accelerator = Accelerator(log_with=name, project_dir=folder)
    options = {"wandb": {"name": run.name, "dir": str(folder)}, "mlflow": {"run_name": run.name}}
    accelerator.init_trackers(PROJECT, init_kwargs=options)
    try:
        yield lambda metrics, round_number: accelerator.log(dict(metrics), step=round_number)
    finally:
        accelerator.end_training()
