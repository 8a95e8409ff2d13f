"""Time `fmfl verify`, `fmfl report`, a statement and a resume on small and large ledgers.

    python -m benchmarks.books

A real federation of ten silos runs under the default mechanism, each signing its acceptances.
Its lines are then copied under new names and keys until the ledger is as wide as asked, so they
have a real run's figures, prices and length. Each command is timed in a new process.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fmfl_flower.ledger.book import Ledger
from fmfl_flower.ledger.keys import public_hex
from fmfl_flower.ledger.reading import read_entries
from fmfl_flower.ledger.receipts import sign_acceptance
from fmfl_flower.ledger.records import Line, Opening, Round
from tests.books.drafts import START, commit, opening
from tests.books.toy import federate

PATTERN = {f"honest-{n}": "honest" for n in range(8)} | {"rider": "rider", "down": "outage"}
FMFL = [sys.executable, "-c", "from fmfl_flower.cli import main; main()"]
RESUME = (
    "import sys, fmfl_flower.ledger.book as book; book.Ledger(sys.argv[1], resume=True).close()"
)


def copied(line: Line, name: str, key: Ed25519PrivateKey, run: str) -> Line:
    answer = line.answer
    if line.offer and answer and answer.accept:
        signature = sign_acceptance(key, run=run, silo=name, offer=line.offer)
        answer = answer.model_copy(update={"key": public_hex(key), "signature": signature})
    return line.model_copy(update={"silo": name, "answer": answer})


def widen(source: Path, target: Path, *, silos: int) -> tuple[list[float], list[int]]:
    """Write the wide ledger, and return each commit's seconds and the memory in use after it."""
    keys = {f"silo-{number}": Ed25519PrivateKey.generate() for number in range(silos)}
    seconds, memory = [], []
    with Ledger(target) as ledger:
        for entry in read_entries(source):
            if isinstance(entry, Opening):
                ledger.begin(opening(mechanism=entry.mechanism, terms=entry.terms), START)
            elif isinstance(entry, Round):
                lines = [
                    copied(entry.lines[place % len(entry.lines)], name, key, ledger.run_id)
                    for place, (name, key) in enumerate(keys.items())
                ]
                cost = entry.cost * silos // len(entry.lines)
                began = time.perf_counter()
                commit(ledger, entry.round, lines, cost=cost, metrics=entry.metrics)
                seconds.append(time.perf_counter() - began)
                memory.append(psutil.Process().memory_info().rss)
    return seconds, memory


def timed(command: list[str | Path]) -> str:
    before = os.times()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = os.times()
    cpu = sum(after[2:4]) - sum(before[2:4])
    return f"{after.elapsed - before.elapsed:.1f} s ({cpu:.1f} s of CPU)"


def measure(root: Path, size: str) -> None:
    silos, rounds = map(int, size.split("x"))
    pattern = federate(root / f"pattern-{size}", silos=PATTERN, rounds=rounds)
    run = root / size
    seconds, memory = widen(pattern, run, silos=silos)
    tenth = len(memory) // 10
    print(f"{silos} silos × {len(seconds)} rounds")
    print(f"  ledger     {(run / 'ledger.sqlite').stat().st_size / 1e6:.1f} MB")
    print(f"  commit     {1000 * sum(seconds) / len(seconds):.1f} ms a round")
    print(f"  memory     {(memory[-1] - memory[tenth]) / 1e6:+.1f} MB after round {tenth + 1}")
    print(f"  verify     {timed([*FMFL, 'verify', run])}")
    print(f"  report     {timed([*FMFL, 'report', run])}")
    print(f"  statement  {timed([*FMFL, 'statement', run, 'silo-0'])}")
    print(f"  resume     {timed([sys.executable, '-c', RESUME, run])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sizes", nargs="*", default=["10x24", "50x1000", "500x300"])
    parser.add_argument("--keep", type=Path, help="leave the ledgers in this folder")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        root = arguments.keep or Path(scratch)
        os.environ["FMFL_HOME"] = str(root / "home")
        for size in arguments.sizes:
            measure(root, size)


if __name__ == "__main__":
    main()
