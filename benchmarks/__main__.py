"""Run each speed target beside its baseline, and print the ratios.

    python -m benchmarks [ROW ...]

With no row named, it runs those for the hardware at hand, except `deployment` and `books`.
"""

import argparse
import os
import subprocess
import sys
import tempfile

from fmfl_flower.privacy import NO_CALLS_HOME

# Each runs in a process of its own, so that none inherits another's warm caches or memory.
ROWS = {
    "gpu-round": "training paper",
    "gpu-silo": "training silo",
    "paper-size": "paper_size",
    "cpu-round": "training demo text",
    "cpu-silo": "training demo photos text chat --silos=1 --repeats=2",
    "cpu-run": "whole_runs",
    "scale": "scale",
    "start-up": "start_up",
    "plug-in": "plugin",
    "deployment": "deployment",
    "books": "books",
}
ON_A_GPU = ("gpu-round", "gpu-silo", "paper-size")
ON_A_CPU = ("cpu-round", "cpu-silo", "cpu-run", "paper-size", "scale", "start-up", "plug-in")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    rows = parser.parse_args().rows
    if unknown := set(rows) - ROWS.keys():
        parser.error(f"there is no row {min(unknown)}; choose from {', '.join(ROWS)}")
    if not rows:
        import torch

        rows = ON_A_GPU if torch.cuda.is_available() else ON_A_CPU
    failed = []
    with tempfile.TemporaryDirectory() as home:
        env = os.environ | NO_CALLS_HOME | {"FMFL_HOME": home, "FLWR_LOG_LEVEL": "ERROR"}
        for row in rows:
            print(f"\n== {row}", flush=True)
            script, *arguments = ROWS[row].split()
            if subprocess.call([sys.executable, "-m", f"benchmarks.{script}", *arguments], env=env):
                failed.append(row)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
