"""A round with warm trainers beside a round with a usual PEFT ClientApp, in one deployment.

    python -m benchmarks.deployment

Both train the same model for the same steps in the same three silos, behind the same gateway.
Ours also screens, prices and keeps books; the baseline does not. Round 1 is left out of both.
"""

import json
import os
import re
import shutil
import tempfile
from datetime import datetime
from pathlib import Path

from fmfl_flower.deploy import operate
from fmfl_flower.deploy.demo import SILOS, create_demo
from fmfl_flower.deploy.docker import compose
from fmfl_flower.deploy.folder import Federation
from fmfl_flower.deploy.image import build_image
from fmfl_flower.ledger.reading import Reading
from fmfl_flower.ledger.records import Reply, Round
from fmfl_flower.settings import Settings, load_settings

OUR_ROUNDS = 9
USUAL_ROUNDS = 4
TARGET = 3


def main() -> None:
    build_image(os.environ.get("FMFL_BASE"))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FMFL_HOME"] = scratch
        federation = create_demo(Path(scratch, "federation"))
        _prepare(federation.folder)
        try:
            operate.up(federation)
            run = operate.run(federation, ["recipe=paper", f"rounds={OUR_ROUNDS}"], wait=900)
            ours, load = _mean_gap(_our_round_ends(run)), os.getloadavg()[0]
            usual = _mean_gap(_usual_round_ends(federation, load_settings(run / "settings.toml")))
        finally:
            compose(federation.folder, "down", "--volumes", "--timeout=1")
    print(f"Warm trainers      {ours:5.1f} s a round (load average {load:.1f})")
    print(f"Usual PEFT client  {usual:5.1f} s a round (load average {os.getloadavg()[0]:.1f})")
    print(f"Ratio              {usual / ours:5.1f} (target {TARGET}), on {os.cpu_count()} cores")


def _prepare(folder: Path) -> None:
    """Make every silo honest, and give the nodes the data and model that the baseline reads."""
    services = {}
    for name in SILOS:
        bundle = folder / "bundles" / name
        settings = bundle / "settings/silo.toml"
        settings.write_text(re.sub(r"(?m)^behaviour = .*\n", "", settings.read_text()))
        services[name.replace("silo", "node")] = {
            "volumes": [f"{bundle}/data:/data:ro", f"{folder}/models:/models:ro"],
            "environment": {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "${FMFL_THREADS}"},
        }
    override = folder / "baseline.yml"
    override.write_text(json.dumps({"services": services}))
    env = folder / ".env"
    env.write_text(env.read_text().replace(".yml'", f".yml{os.pathsep}{override}'"))
    shutil.copytree(Path(__file__).with_name("deployment_baseline"), folder / "data/usual-peft")


def _our_round_ends(run: Path) -> list[float]:
    rows = [row for row in Reading(run) if isinstance(row.entry, Round)]
    replies = [line.reply for row in rows for line in row.entry.lines]
    # An audit is the same training, though it is not aggregated.
    trained = sum(reply in (Reply.AGGREGATED, Reply.MEASURED) for reply in replies)
    assert trained == OUR_ROUNDS * len(SILOS), "a silo missed a round, so the work differs"
    return [datetime.fromisoformat(row.written).timestamp() for row in rows]


def _usual_round_ends(federation: Federation, settings: Settings) -> list[float]:
    config = {
        "rounds": USUAL_ROUNDS,
        "model": settings.model.name,
        "rank": settings.model.rank,
        "resolution": settings.model.resolution,
        "steps": settings.train.steps,
        "batch-size": settings.train.batch_size,
        "rate": settings.train.rate,
    }
    pairs = " ".join(f"{key}={json.dumps(value)}" for key, value in config.items())
    command = ("flwr", "run", "/data/usual-peft", "--stream", "-c", pairs)
    log = compose(federation.folder, "exec", "-T", "superlink", *command, capture=True)
    ends = [float(stamp) for stamp in re.findall(r"round ended at ([\d.]+)", log)]
    assert len(ends) == USUAL_ROUNDS, log
    return ends


def _mean_gap(ends: list[float]) -> float:
    return (ends[-1] - ends[0]) / (len(ends) - 1)


if __name__ == "__main__":
    main()
