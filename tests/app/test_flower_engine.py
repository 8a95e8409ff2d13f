"""The simulation under Flower's own engine, with a real SuperLink and real Ray."""

import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.timing import FMFL
from fmfl_flower.ledger.reading import read_entries
from fmfl_flower.ledger.summary import summarise
from fmfl_flower.simulation import flower_apps
from fmfl_flower.simulation.flower_engine import run_on_flower
from fmfl_flower.simulation.local import run_local
from fmfl_flower.simulation.sandbox import end_tree, private_environment

ROOT = Path(__file__).parents[2]
# Prints the cluster's address, waits for a line, and prints how many nodes have held an actor.
TWO_RAY_NODES = """
import ray
from ray.cluster_utils import Cluster
cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
cluster.add_node(num_cpus=1)
print(cluster.address, flush=True)
input()
ray.init(cluster.address)
print(len({actor["Address"]["NodeID"] for actor in ray._private.state.actors().values()}), flush=True)
input()
"""  # noqa: E501


@pytest.fixture
def cluster(tmp_path_factory, monkeypatch):
    """Two Ray nodes of one core each, on loopback, at $RAY_ADDRESS."""
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    env = private_environment(tmp_path_factory.mktemp("home"))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    nodes = psutil.Popen([sys.executable, "-c", TWO_RAY_NODES], env=env, **pipes)
    try:
        address = nodes.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        monkeypatch.setenv("RAY_ADDRESS", address)
        yield nodes
    finally:
        end_tree(nodes)


def test_flwr_run_gives_each_of_ten_nodes_a_silo(flower, small_job, tmp_path):
    config = f"rounds=2 set='{' '.join(s for s in small_job if not s.startswith('rounds'))}'"
    outcome = flower.run(ROOT, "-c", config, "--federation-config", "num-supernodes=10")
    assert outcome.succeeded, outcome.log
    [run] = (tmp_path / "runs").iterdir()
    summary = summarise(run)
    assert (summary.rounds_completed, len(summary.silos)) == (2, 10)
    assert "one silo for each of Flower's 10 nodes" in outcome.log
    assert str(run) in outcome.log
    assert (run / "report.html").exists()


def test_a_ray_cluster_takes_up_a_local_run_and_ends_as_the_local_engine_does(
    cluster, small, tmp_path
):
    job = ["silos=4", "cheaters={replay=0.25}", "participation.budget=40"]
    job += ["schedule=constant", "mechanism.p_max=20"]  # so that the run's length changes nothing
    run_local(small(*job, "rounds=6"), tmp_path / "local")
    run_local(small(*job, "rounds=2"), tmp_path / "flower")
    run_on_flower(small(*job, "rounds=6"), tmp_path / "flower", resume=True)

    def books(folder):
        rounds = [entry for entry in read_entries(folder) if entry.kind == "round"]
        return [(line.event, line.status, line.postings) for r in rounds for line in r.lines]

    assert books(tmp_path / "flower") == books(tmp_path / "local")
    assert summarise(tmp_path / "flower").loss == pytest.approx(
        summarise(tmp_path / "local").loss, rel=1e-3
    )
    print(file=cluster.stdin, flush=True)
    assert int(cluster.stdout.readline()) == 2


def test_a_failed_run_exits_non_zero_and_leaves_no_process(small_options, tmp_path):
    options = [*small_options, "--set=model.targets=['absent']", "--engine=flower"]
    command = psutil.Popen(
        [*FMFL, "run", *options], cwd=tmp_path, stderr=subprocess.PIPE, text=True
    )
    started = set()
    while command.poll() is None:
        with suppress(psutil.Error):
            started.update(command.children(recursive=True))
        with suppress(psutil.TimeoutExpired):
            command.wait(0.1)
    message = command.stderr.read()
    assert command.returncode == 1
    assert "the model has no layer 'absent'" in message
    assert "Traceback" not in message
    assert len(started) > 3
    assert not [p for p in started if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("server_has", "silos_have", "says"), [(True, False, 1), (True, True, 0), (False, False, 0)]
)
def test_a_run_says_so_when_a_gpu_goes_unused(server_has, silos_have, says, small, capsys):
    wanted = small().model_copy(update={"train": small().train.model_copy(update={"device": None})})
    settings = flower_apps.on_silos_device(wanted, server_has=server_has, silos_have=silos_have)
    assert capsys.readouterr().out.count("client-resources-num-gpus") == says
    assert settings.train.device == ("cpu" if says else None)
