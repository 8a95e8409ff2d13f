"""Time importing the package and `fmfl --help` beside importing Flower's strategies."""

import statistics
import subprocess
import sys
import time

from benchmarks.timing import FMFL, report

REPEATS = 5
BASELINE = "import flwr.serverapp.strategy"
IMPORTS = (BASELINE, "import fmfl_flower", "from fmfl_flower import IncentiveStrategy")
COMMANDS = {code: [sys.executable, "-c", code] for code in IMPORTS} | {
    "fmfl --help": [*FMFL, "--help"]
}


def seconds(command: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    # The commands take turns, so that a slow moment on the machine hits them alike.
    turns = [{name: seconds(command) for name, command in COMMANDS.items()} for _ in range(REPEATS)]
    medians = {name: statistics.median(turn[name] for turn in turns) for name in COMMANDS}
    baseline = medians.pop(BASELINE)
    for name, ours in medians.items():
        report(name, ours=ours, baseline=baseline, target="at most 1.5x as long")


if __name__ == "__main__":
    main()
