"""One run on real containers, which two more silos join on the way; then the ways in that are shut.

The tests share that run, and keep to this order. Faults are in drills.py.
"""

import hashlib
import json

import pytest

from fmfl_flower.deploy.credentials import write_node_key
from fmfl_flower.deploy.docker import compose, docker, hand_over
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.extract import make_extract
from fmfl_flower.ledger.records import Event
from fmfl_flower.ledger.summary import summarise
from fmfl_flower.ledger.verify import verify

ROUNDS = 6
POST = """
import http.client, json, ssl, sys
host, authority, *paths = sys.argv[1:]
def post(path):
    if authority:
        context = ssl.create_default_context(cafile=authority)
        connection = http.client.HTTPSConnection(host, 8443, context=context)
    else:
        connection = http.client.HTTPConnection(host, 8443)
    connection.request("POST", path, b"", {"Content-Type": "application/protobuf"})
    response = connection.getresponse()
    return response.status, response.read().decode(errors="replace")
print(json.dumps([post(path) for path in paths]))
"""
CONNECT = """
import socket, sys
with socket.socket() as probe:
    probe.settimeout(3)
    print(probe.connect_ex((sys.argv[1], int(sys.argv[2]))) == 0)
"""
LISTEN = """
import os, socket, time
listener = socket.create_server(("", 9999))
if os.fork() == 0:
    os.closerange(0, 3)
    time.sleep(300)
"""


@pytest.fixture(scope="module")
def bundles(deployment):
    """Run the job. Return the bundles of the two silos that join it after round 1."""
    deployment.start_run("--set", f"rounds={ROUNDS}")
    deployment.wait_until(deployment.rounds)
    with deployment.held_up():
        joiners = {
            "joiner": deployment.bundle("joiner", share=4, settings="budget = 500"),
            "thrifty": deployment.bundle(
                "thrifty", share=5, settings="budget=500\nprice_limit=0.5"
            ),
        }
        for bundle in joiners.values():
            started = deployment.silo(bundle, "up")
            assert started.returncode == 0, started.stdout + started.stderr
        deployment.wait_online(*joiners)
    deployment.finish_run()
    return joiners


@pytest.fixture(scope="module")
def run(deployment, bundles):
    return deployment.folder / "runs/run-1"


def exported(deployment, bundle):
    folder = deployment.scratch / f"{bundle.name}-export"
    done = deployment.silo(bundle, "export", folder)
    assert done.returncode == 0, done.stderr
    return folder


def final_hashes(state):
    return [hashlib.sha256(file.read_bytes()).hexdigest() for file in state.glob("models/*/final*")]


def purchases(lines):
    """An honest silo buys every round but the run's first."""
    events = [line.event for line in lines]
    assert set(events[1:]) == {Event.SERVED}
    return events.count(Event.SERVED)


def address_of(deployment, service):
    template = "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}"
    return docker("inspect", "-f", template, deployment.container(service), capture=True).strip()


def test_accuracy_rises_and_only_the_cheater_is_suspended(deployment, run):
    first, *_, last = deployment.rounds()

    assert last.round == ROUNDS
    assert summarise(run).accuracy > max(0.75, first.metrics["accuracy"])
    compared = {silo.name for silo in summarise(run).silos if silo.alone is not None}
    assert compared == {"silo-1", "silo-2", "joiner"}
    assert [silo.name for silo in summarise(run).silos if silo.status == "suspended"] == ["silo-3"]
    assert (run / "adapter/adapter_config.json").is_file()
    assert (run / "report.html").is_file()


def test_honest_silos_hold_the_final_adapter_and_the_books_match_all_receipts(deployment, run):
    found, final = verify(run), deployment.kept()

    assert found.offers["signed"] > 0
    assert found.offers["unsigned"] == 0
    for number, holds in {1: [final], 2: [final], 3: []}.items():
        state = deployment.state_of(number)
        agreement = deployment.agreement(f"silo-{number}", state)
        assert final_hashes(state) == holds
        assert agreement.unconfirmed == 0
        if holds:
            assert agreement.purchases == purchases(deployment.lines(f"silo-{number}"))


def test_a_silo_joins_in_mid_run_pays_for_progress_and_takes_its_adapter_out(deployment, bundles):
    lines, folder = deployment.lines("joiner"), exported(deployment, bundles["joiner"])

    assert len(lines) < ROUNDS
    assert lines[0].event is Event.SERVED  # its first contact goes just before that round's work
    assert {posting.kind for line in lines for posting in line.postings} == {"progress"}
    assert deployment.agreement("joiner", folder).purchases == purchases(lines)
    assert final_hashes(folder) == [deployment.kept()]
    [adapter] = folder.glob("adapters/*/adapter_model.safetensors")
    operators = deployment.folder / "runs/run-1/adapter" / adapter.name
    assert adapter.read_bytes() == operators.read_bytes()
    assert not list(folder.rglob("*.key"))


def test_a_silo_whose_limit_is_below_the_price_never_gets_the_adapter(deployment, bundles):
    lines, folder = deployment.lines("thrifty"), exported(deployment, bundles["thrifty"])

    assert "above its limit" in lines[0].answer.reason
    assert {line.event for line in lines[1:]} == {Event.DECLINED}
    assert deployment.agreement("thrifty", folder).account.paid == 0
    assert not list(folder.rglob("*.safetensors"))


def test_check_finds_a_silo_in_order(deployment, bundles):
    checked = deployment.silo(bundles["joiner"], "check")

    assert checked.returncode == 0, checked.stdout + checked.stderr
    for finding in ("data: 299 examples", "model:", "GPU:", "connection:", "clock:", "key:"):
        assert f"ok    {finding}" in checked.stdout


def test_a_silo_checks_its_bill_with_the_bundle_alone(deployment, run, bundles):
    for silo in ("joiner", "silo-1"):
        (deployment.scratch / f"{silo}.json").write_text(make_extract(run, silo).model_dump_json())

    own = deployment.silo(bundles["joiner"], "bill", deployment.scratch / "joiner.json")
    other = deployment.silo(bundles["joiner"], "bill", deployment.scratch / "silo-1.json")

    assert own.returncode == 0, own.stderr
    assert "Your bill follows from" in own.stdout
    assert "The extract for joiner agrees with your" in own.stdout
    assert other.returncode == 1


def test_a_revoked_key_and_an_unregistered_key_are_refused(deployment, bundles):
    bundle = bundles["thrifty"]
    compose(bundle, "stop", "node", capture=True)  # it signs off, so the key is free to come back
    link_check = ("run", "--rm", "-T", "node", "python", "-m", "fmfl_flower.deploy.check", "link")
    assert "the SuperLink accepts it" in compose(bundle, *link_check, capture=True)

    deployment.federation.revoke("thrifty")
    with pytest.raises(FmflError, match="Failed to activate SuperNode"):
        compose(bundle, "run", "--rm", "-T", "node", capture=True)

    (bundle / "link/node.key").unlink()
    write_node_key(bundle / "link/node.key")
    hand_over(bundle / "link")
    with pytest.raises(FmflError, match="Failed to activate SuperNode"):
        compose(bundle, "run", "--rm", "-T", "node", capture=True)


def test_the_gateway_passes_the_fleet_path_alone_and_only_over_tls(deployment, run):
    def post(service, host, authority, *paths):
        return json.loads(deployment.python(service, POST, host, authority, *paths))

    fleet = "/v1/fleet/pull-messages"
    private = ["/v1/control/list-nodes", "/v1/runtime/get-nodes"]
    detours = [f"/v1/fleet/{up}/control/list-nodes" for up in ("..", "%2e%2e")]

    inside = post("superlink", "127.0.0.1", "/tls/ca.crt", *private)
    unsigned, *outside = post("node-1", "gateway", "/link/ca.crt", fleet, *private, *detours)
    [plain] = post("node-1", "gateway", "", fleet)

    assert [status for status, _ in inside] == [200, 401]
    assert unsigned[0] == 401
    assert [status for status, _ in outside] == [404] * 4
    assert plain[0] == 400
    assert "plain HTTP request" in plain[1]


def test_a_silo_reaches_neither_the_superlink_nor_another_silo(deployment, run):
    deployment.python("node-2", LISTEN)

    for service, port in (("superlink", "8443"), ("node-2", "9999")):
        address = address_of(deployment, service)
        assert deployment.python("gateway", CONNECT, address, port) == "True"
        assert deployment.python("node-1", CONNECT, address, port) == "False"


def test_nothing_runs_as_root_and_the_node_mounts_only_its_key_and_socket(deployment, run):
    ids = compose(deployment.folder, "ps", "--quiet", capture=True).split()
    containers = {
        each["Config"]["Labels"]["com.docker.compose.service"]: each
        for each in json.loads(docker("inspect", *ids, capture=True))
    }

    assert len(containers) == 8
    assert all(int(each["Config"]["User"].split(":")[0]) > 0 for each in containers.values())
    assert [name for name, each in containers.items() if each["HostConfig"]["PortBindings"]] == [
        "gateway"
    ]
    mounts = {mount["Destination"]: mount["RW"] for mount in containers["node-1"]["Mounts"]}
    assert mounts == {"/link": False, "/socket": False}
