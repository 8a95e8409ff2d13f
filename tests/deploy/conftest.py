"""Real containers: the federation of docker-compose.yml, and silos that join it from a bundle."""

import os
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import pytest

from fmfl_flower.deploy import operate
from fmfl_flower.deploy.bundle import add_silo
from fmfl_flower.deploy.demo import create_demo, write_digits
from fmfl_flower.deploy.docker import compose, docker, require_docker
from fmfl_flower.deploy.image import build_image, image_tag, is_present
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.extract import check_extract, make_extract
from fmfl_flower.ledger.reading import read_entries
from fmfl_flower.ledger.receipts import ReceiptBox
from fmfl_flower.ledger.records import Round
from fmfl_flower.ledger.summary import summarise

PATIENCE_SECONDS = 900
FMFL = (sys.executable, "-c", "from fmfl_flower.cli import main; main()")
IS_ONLINE = """
import sys, time
from flwr.proto.control_pb2 import ListNodesRequest
from fmfl_flower.deploy.link import control_client
with control_client() as control:
    for _ in range(900):
        nodes = control.ListNodes(ListNodesRequest()).nodes_info
        if set(sys.argv[1:]) <= {node.name for node in nodes if node.status == "online"}:
            sys.exit(0)
        time.sleep(1)
sys.exit("they never connected")
"""


class Deployment:
    def __init__(self, federation, scratch, cleanup):
        self.federation, self.scratch, self._cleanup = federation, scratch, cleanup
        self.folder = federation.folder
        self.log = scratch / "run.log"

    def container(self, service):
        return compose(self.folder, "ps", "--all", "--quiet", service, capture=True).strip()

    def python(self, service, code, *arguments):
        command = ("exec", self.container(service), "python", "-c", code, *arguments)
        return docker(*command, capture=True).strip()

    def start_run(self, *options):
        """Start `fmfl deploy run`, and return its process."""
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*FMFL, "deploy", "run", "--dir", self.folder, "--wait", "900", *options],
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self._cleanup.callback(self.process.kill)
        return self.process

    def finish_run(self):
        assert self.process.wait(2 * PATIENCE_SECONDS) == 0, self.log.read_text()

    def rounds(self, run="run-1"):
        folder = self.folder / "runs" / run
        entries = read_entries(folder) if (folder / "summary.json").exists() else ()
        return [entry for entry in entries if isinstance(entry, Round)]

    def kept(self, run="run-1"):
        """Return the hash of the model that the run delivered."""
        number = summarise(self.folder / "runs" / run).measured_in_round
        return self.rounds(run)[number - 1].model_hash

    def lines(self, silo, run="run-1"):
        return [line for entry in self.rounds(run) for line in entry.lines if line.silo == silo]

    def wait_until(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not condition():
            assert self.process.poll() is None, self.log.read_text()
            assert time.monotonic() < deadline, self.log.read_text()
            time.sleep(0.25)

    def wait_online(self, *silos):
        self.python("superlink", IS_ONLINE, *silos)

    @contextmanager
    def held_up(self):
        """Keep the run in its round, so that no test is a race against it."""
        trainer = self.container("trainer-1")
        docker("pause", trainer, capture=True)
        try:
            yield
        finally:
            docker("unpause", trainer, capture=True)

    def bundle(self, name, *, share, settings, **options):
        """Enrol a silo, and do its administrator's part on a copy of its bundle."""
        sent = add_silo(self.federation, name, **options)
        bundle = shutil.move(sent, self.scratch / name)
        write_digits(bundle / "data", share=share)
        shutil.copytree(self.folder / "models", bundle / "models", dirs_exist_ok=True)
        file = bundle / "settings/silo.toml"
        file.write_text(f"{settings}\n{file.read_text()}")

        # This link stands in for the internet: the silo's own network leads to the gateway.
        network, gateway = (
            f"fmfl-{self.federation.roster.id}-{name}_default",
            self.container("gateway"),
        )
        self._cleanup.callback(compose, bundle, "down", "--volumes", "--timeout=1", capture=True)
        compose(bundle, "up", "--no-start", capture=True)
        docker("network", "connect", "--alias", "gateway", network, gateway)
        self._cleanup.callback(docker, "network", "disconnect", network, gateway)
        return bundle

    @staticmethod
    def silo(bundle, *arguments):
        return subprocess.run(
            [bundle / "silo", *arguments],
            env={**os.environ, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=PATIENCE_SECONDS,
        )

    def state_of(self, number):
        """Return a copy of the volume of one of the three silos."""
        copy = self.scratch / f"state-{number}"
        shutil.rmtree(copy, ignore_errors=True)
        docker("cp", f"{self.container(f'trainer-{number}')}:/state", copy, capture=True)
        return copy

    def agreement(self, silo, state, run="run-1"):
        """Hold the ledger against the receipts that the silo kept."""
        return check_extract(make_extract(self.folder / "runs" / run, silo), ReceiptBox(state))


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    try:
        require_docker()
    except FmflError as error:
        pytest.skip(str(error))
    if not is_present(image_tag()):
        pytest.skip("the image takes minutes to build: run `make image` first")
    build_image(os.environ.get("FMFL_BASE"))  # brings its last layers up to date
    scratch = tmp_path_factory.mktemp("deployment")
    federation = create_demo(scratch / "federation")
    with ExitStack() as cleanup:
        cleanup.callback(compose, federation.folder, "down", "--volumes", "--timeout=1")
        operate.up(federation)
        yield Deployment(federation, scratch, cleanup)
