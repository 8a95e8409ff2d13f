"""Faults on real containers, each in a run of its own. They take long: `make deploy-drills`.

The drills share one federation and keep to this order, so they also show what lasts across runs.
"""

import hashlib
import subprocess

from fmfl_flower.deploy import operate
from fmfl_flower.deploy.docker import docker
from fmfl_flower.deploy.runs import choose_run
from fmfl_flower.federation.member import Purse
from fmfl_flower.ledger.records import Event, Reply
from fmfl_flower.ledger.summary import summarise
from fmfl_flower.ledger.verify import verify

HONEST = {"silo-1": 1, "silo-2": 2}


def begin(deployment, *, rounds):
    """Start a run, and return its name once it is past round 2."""
    run = choose_run(deployment.folder / "runs", resume=False).name
    deployment.start_run("--set", f"rounds={rounds}", "--set", "compare.alone=false")
    deployment.wait_until(lambda: len(deployment.rounds(run)) >= 2)
    return run


def kill_at_work(deployment, *services):
    """Send SIGKILL while the second silo's trainer has a message, then start them again."""
    trainer = deployment.container("trainer-2")
    containers = [deployment.container(service) for service in services]
    seen = messages_seen(trainer)
    deployment.wait_until(lambda: messages_seen(trainer) > seen)
    docker("kill", *containers, capture=True)
    docker("start", *containers, capture=True)


def messages_seen(trainer):
    return subprocess.run(["docker", "logs", trainer], capture_output=True).stderr.count(b"Round")


def assert_sound(deployment, run, *, rounds):
    """The run is complete, the books balance and match the receipts, and the honest are whole."""
    deployment.finish_run()
    folder, entries = deployment.folder / "runs" / run, deployment.rounds(run)
    summary, run_id = summarise(folder), verify(folder).head.run
    assert [entry.round for entry in entries] == list(range(1, rounds + 1))
    assert {silo.name for silo in summary.silos if silo.status == "suspended"} == {"silo-3"}
    for silo, number in HONEST.items():
        state, lines = deployment.state_of(number), deployment.lines(silo, run)
        account = deployment.agreement(silo, state, run).account
        paid = [(p.kind, p.round) for line in lines for p in line.postings if not p.held]
        final = (state / "models" / run_id / "final.safetensors").read_bytes()
        assert all(line.status != "suspended" for line in lines)
        assert len(paid) == len(set(paid))
        assert account.held == 0
        assert Purse.load(state).runs[run_id].booked == account.paid
        assert hashlib.sha256(final).hexdigest() == deployment.kept(run)


def test_a_killed_trainer_is_asked_again_and_misses_nothing(deployment):
    run = begin(deployment, rounds=5)

    kill_at_work(deployment, "trainer-2")

    assert_sound(deployment, run, rounds=5)
    assert {line.reply for line in deployment.lines("silo-2", run)} == {Reply.AGGREGATED}


def test_a_killed_silo_comes_back_and_settles_its_held_charge(deployment):
    run = begin(deployment, rounds=10)

    kill_at_work(deployment, "node-2", "trainer-2")
    deployment.wait_until(lambda: deployment.lines("silo-2", run)[-1].reply is not Reply.AGGREGATED)
    with deployment.held_up():
        deployment.wait_online("silo-2")

    assert_sound(deployment, run, rounds=10)
    assert any(p.held for line in deployment.lines("silo-2", run) for p in line.postings)


def test_a_silo_cut_off_for_two_rounds_catches_up(deployment):
    run = begin(deployment, rounds=10)
    network, node = f"fmfl-{deployment.federation.roster.id}_silo-2", deployment.container("node-2")

    def missed():
        return sum(line.reply is not Reply.AGGREGATED for line in deployment.lines("silo-2", run))

    docker("network", "disconnect", network, node)
    deployment.wait_until(lambda: missed() >= 2)
    with deployment.held_up():
        docker("network", "connect", network, node)
        deployment.wait_online("silo-2")

    assert_sound(deployment, run, rounds=10)
    assert deployment.lines("silo-2", run)[-1].progress > 0


def test_a_killed_server_resumes_and_nobody_pays_twice(deployment):
    run = begin(deployment, rounds=6)

    kill_at_work(deployment, "superlink", "gateway")
    assert deployment.process.wait(300) == 1
    before = deployment.rounds(run)
    deployment.start_run("--resume")

    assert_sound(deployment, run, rounds=6)
    assert len(before) < 6
    assert deployment.rounds(run)[: len(before)] == before


def test_a_suspension_and_a_spent_budget_outlast_runs_and_containers(deployment):
    spent = Purse.load(deployment.state_of(2)).committed / 100
    file = deployment.folder / "bundles/silo-2/settings/silo.toml"
    file.write_text(file.read_text().replace("budget = 1000", f"budget = {spent + 0.5}"))
    operate.down(deployment.federation)
    operate.up(deployment.federation)

    run = begin(deployment, rounds=3)
    deployment.finish_run()

    assert spent > 0
    assert "budget" in deployment.lines("silo-2", run)[0].answer.reason
    assert Event.SERVED in {line.event for line in deployment.lines("silo-1", run)}
    for silo in ("silo-2", "silo-3"):
        assert Event.SERVED not in {line.event for line in deployment.lines(silo, run)}
    assert deployment.lines("silo-3", run)[0].reply is not Reply.AGGREGATED
