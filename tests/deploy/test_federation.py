"""Creating a federation, adding silos and revoking them. None of it needs Docker."""

import shutil
import socket
import ssl
import stat
import subprocess
import tomllib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from flwr.app import ArrayRecord
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg
from typer.testing import CliRunner

from benchmarks.training_models import save_random_model
from fmfl_flower import IncentiveStrategy
from fmfl_flower.cli import app
from fmfl_flower.deploy import operate
from fmfl_flower.deploy.bundle import add_silo
from fmfl_flower.deploy.credentials import (
    Address,
    read_public_key,
    write_certificates,
    write_node_key,
)
from fmfl_flower.deploy.docker import compose
from fmfl_flower.deploy.folder import Federation
from fmfl_flower.deploy.runs import choose_run
from fmfl_flower.deploy.silo_settings import SiloSettings
from fmfl_flower.errors import FmflError
from fmfl_flower.ledger.keys import operator_key, public_hex
from fmfl_flower.settings import load_settings
from fmfl_flower.simulation.grid import LocalGrid
from fmfl_flower.training.export import export
from fmfl_flower.training.settings import ModelSettings, TrainSettings
from fmfl_flower.training.task import TaskSpec
from fmfl_flower.training.trainer import Trainer
from tests.books.drafts import write


def fmfl(*arguments):
    result = CliRunner().invoke(app, ["deploy", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


@pytest.fixture
def validation(tmp_path):
    file = tmp_path / "reviews.csv"
    rows = [f"review number {n} was {word},{word}" for n in range(20) for word in ("good", "bad")]
    file.write_text("\n".join(["text,label", *rows]))
    return file


@pytest.fixture
def federation(tmp_path, validation):
    folder = tmp_path / "it's here"
    fmfl("create", "--address", "fl.example.org", "--validation", validation, "--dir", folder)
    return Federation(folder)


def secrets_in(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".py"]
    return {
        path.relative_to(folder).as_posix()
        for path in files
        if b"PRIVATE KEY-" in path.read_bytes()
    }


def test_a_federation_has_its_own_copy_of_the_data_and_plants_no_cheaters(federation, validation):
    settings = load_settings(federation.folder / "settings/run.toml")

    assert settings.validation.path == "/data/reviews.csv"
    assert (federation.folder / "data/reviews.csv").read_text() == validation.read_text()
    assert settings.model.name == "sentence-transformers/all-MiniLM-L6-v2"
    assert settings.cheaters == {}


def test_secrets_are_private_and_stay_out_of_git(federation, tmp_path):
    add_silo(federation, "clinic")
    subprocess.run(["git", "init", "-q", tmp_path], check=True)

    secrets = secrets_in(federation.folder)
    untracked = subprocess.check_output(["git", "status", "-suall"], cwd=tmp_path, text=True)

    assert secrets == {"tls/link.key", "keys/operator.key", "bundles/clinic/link/node.key"}
    assert {stat.S_IMODE((federation.folder / each).stat().st_mode) for each in secrets} == {0o600}
    assert untracked == "?? reviews.csv\n"


def test_a_bundle_names_its_operator_and_model_and_accepts_no_price(federation):
    bundle = add_silo(federation, "clinic")

    settings = SiloSettings.read(bundle / "settings")
    assert settings.budget == 0
    assert "pays at most 20.00 credits" in (bundle / "settings/silo.toml").read_text()
    assert settings.models == ("sentence-transformers/all-MiniLM-L6-v2",)
    assert (bundle / "settings/operator.pub").read_text().strip() == public_hex(operator_key())
    assert "FMFL_ADDRESS='fl.example.org:8443'" in (bundle / ".env").read_text()
    assert (bundle / "image/fmfl/fmfl_flower/presets/verified.toml").is_file()
    assert "torch==" in (bundle / "image/requirements.txt").read_text()


def test_every_commented_setting_in_the_bundle_is_a_real_one(federation):
    file = add_silo(federation, "clinic") / "settings/silo.toml"
    lines = file.read_text().splitlines()
    file.write_text(
        "\n".join(line[2:] if line[:2] == "# " and " = " in line else line for line in lines)
    )

    assert SiloSettings.read(file.parent).budget == tomllib.loads(file.read_text())["budget"] > 0


def test_a_silo_that_makes_its_own_key_gets_a_bundle_with_no_secret(federation, tmp_path):
    fmfl("keygen", tmp_path / "own.key")
    public = tmp_path / "own.key.pub"

    fmfl("add", "lab", "--public-key", public, "--size", 700, "--dir", federation.folder)

    member = federation.roster.silos["lab"]
    assert (member.node_key, member.enrolment.size) == (public.read_text().strip(), 700)
    assert secrets_in(federation.folder / "bundles/lab") == set()
    with pytest.raises(FmflError, match="never overwritten"):
        fmfl("keygen", tmp_path / "own.key")


def test_a_key_has_one_name_for_good(federation, tmp_path):
    key = write_node_key(tmp_path / "node.key")
    add_silo(federation, "lab", public_key=key)

    with pytest.raises(FmflError, match="already belongs to lab"):
        add_silo(federation, "fresh-start", public_key=key)
    fmfl("revoke", "lab", "--dir", federation.folder)
    with pytest.raises(FmflError, match="revoked already"):
        federation.revoke("lab")
    with pytest.raises(FmflError, match="revoked for good"):
        add_silo(federation, "fresh-start", public_key=key)

    assert fmfl("list", "--dir", federation.folder) == "lab (revoked)\n"
    assert [path.name for path in (federation.folder / "bundles").iterdir()] == ["lab"]


def test_a_revoked_silo_can_come_back_under_its_name_with_a_new_key(federation, tmp_path):
    add_silo(federation, "lab")
    with pytest.raises(FmflError, match="revoke it first"):
        add_silo(federation, "lab")
    federation.revoke("lab")

    add_silo(federation, "lab", out=tmp_path / "again")

    assert federation.roster.silos["lab"].node_key not in federation.roster.revoked


def test_changes_to_the_roster_at_one_time_are_all_kept(federation):
    add_silo(federation, "old")
    with ThreadPoolExecutor() as pool:
        changes = [pool.submit(add_silo, federation, name) for name in "abc"]
        changes.append(pool.submit(federation.revoke, "old"))

    assert [change.exception() for change in changes] == [None] * 4
    assert sorted(federation.roster.silos) == ["a", "b", "c"]


@pytest.mark.parametrize("name", ["", "../up", "Two Words", "-flag", "$HOME", "a\n", "x" * 41])
def test_a_name_that_could_mean_something_else_is_refused(federation, name):
    with pytest.raises(FmflError, match="will not do"):
        add_silo(federation, name)


def test_creating_overwrites_nothing_and_leaves_nothing_half_made(federation, validation, tmp_path):
    before, create = federation.roster, ("create", "--address", "host", "--validation", validation)
    with pytest.raises(FmflError, match="in the way"):
        fmfl(*create, "--dir", federation.folder)
    validation.write_text("")
    with pytest.raises(FmflError, match="reviews"):
        fmfl(*create, "--dir", tmp_path / "other")

    assert federation.roster == before
    assert {path.name for path in tmp_path.iterdir()} == {"reviews.csv", "it's here"}


@pytest.mark.parametrize("form", ["{}", "\ufeff{}\r\n", "\n  {} admin@lab \n\n"])
def test_a_public_key_is_the_same_however_it_was_saved(tmp_path, form):
    key = write_node_key(tmp_path / "node.key")
    (tmp_path / "sent").write_text(form.format(key), newline="")

    assert read_public_key(tmp_path / "sent") == key


def test_a_private_key_or_another_kind_of_key_is_named(tmp_path):
    write_node_key(tmp_path / "node.key")
    (tmp_path / "other").write_text("ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAI" + "A" * 43)

    with pytest.raises(FmflError, match="is a private key"):
        read_public_key(tmp_path / "node.key")
    with pytest.raises(FmflError, match="not an ECDSA public key"):
        read_public_key(tmp_path / "other")


@pytest.mark.parametrize(
    ("text", "address"),
    [("Host.org", "host.org:8443"), (" https://192.0.2.7:443/ ", "192.0.2.7:443")],
)
def test_addresses_as_people_type_them(text, address):
    assert str(Address.parse(text)) == address


@pytest.mark.parametrize("text", ["", "http://host", "host:0", "host:99999", "a b", "host/path"])
def test_what_is_no_address_is_refused(text):
    with pytest.raises(FmflError, match="not an address"):
        Address.parse(text)


@pytest.mark.parametrize("host", ["fl.example.org", "192.0.2.7"])
def test_the_certificate_passes_strict_checks_for_its_own_host_alone(tmp_path, host):
    write_certificates(tmp_path, host)
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(tmp_path / "link.crt", tmp_path / "link.key")
    client = ssl.create_default_context(cafile=tmp_path / "ca.crt")
    client.verify_flags |= ssl.VERIFY_X509_STRICT

    def handshake(name):
        near, far = socket.socketpair()
        with ThreadPoolExecutor() as pool, near, far:
            pool.submit(server.wrap_socket, far, server_side=True)
            with client.wrap_socket(near, server_hostname=name) as connection:
                return connection.version()

    assert handshake(host) == "TLSv1.3"
    with pytest.raises(ssl.SSLCertVerificationError):
        handshake("elsewhere.example.org")


def test_runs_are_numbered_and_only_the_latest_is_resumed(tmp_path):
    with pytest.raises(FmflError, match="no run to resume"):
        choose_run(tmp_path, resume=True)
    for name in ("run-9", "run-10", "run-10 copy"):
        write(tmp_path / name, [])

    assert choose_run(tmp_path, resume=True).name == "run-10"
    assert choose_run(tmp_path, resume=False).name == "run-11"

    (tmp_path / "run-10/ledger.sqlite").unlink()
    with pytest.raises(FmflError, match="run-10 is missing or empty"):
        choose_run(tmp_path, resume=True)
    assert choose_run(tmp_path, resume=False).name == "run-11"


@pytest.mark.skipif(not shutil.which("docker"), reason="needs Docker")
def test_the_operators_and_the_silos_compose_files_hold_with_a_gpu(federation):
    for project in (federation.folder, add_silo(federation, "clinic")):
        assert "nvidia" not in compose(project, "config", capture=True)
        env = project / ".env"
        env.write_text(env.read_text().replace("# COMPOSE_FILE", "COMPOSE_FILE"))
        assert compose(project, "config", capture=True).count("driver: nvidia") >= 1


@pytest.mark.skipif(not shutil.which("docker"), reason="needs Docker")
def test_a_run_on_a_federation_that_is_down_says_so(federation):
    add_silo(federation, "clinic")

    with pytest.raises(FmflError, match="federation is down"):
        operate.run(federation)


def test_a_run_in_which_every_silo_failed_is_no_success(tmp_path):
    grid, start = LocalGrid(ClientApp(), [{}, {}]), ArrayRecord([np.ones(3)])
    IncentiveStrategy(FedAvg(fraction_evaluate=0), out=tmp_path).start(grid, start, 2)

    with pytest.raises(FmflError, match="is untrained"):
        operate.require_trained(tmp_path)


def test_an_earlier_runs_model_reaches_the_operator_and_no_bundle(tmp_path, validation):
    kind, shape = "text-classification", {"hidden_size": 8, "num_attention_heads": 1}
    base = save_random_model(tmp_path / "base", kind, "bert", num_hidden_layers=1, **shape)
    task = TaskSpec(kind=kind, classes=("bad", "good"))
    trainer = Trainer(ModelSettings(name=base), TrainSettings(), task)
    trainer.save(trainer.initial_adapter(0) + 1, tmp_path / "first")
    export(tmp_path / "first", tmp_path / "merged")
    create = ["create", "--address", "fl.example.org", "--validation", validation]
    with pytest.raises(FmflError, match="Name it in start_from"):
        fmfl(*create, "--dir", tmp_path / "leaky", f"--set=model.name={tmp_path / 'merged'}")

    folder = tmp_path / "federation"
    fmfl(*create, "--dir", folder, f"--set=start_from={tmp_path / 'merged'}")
    settings = tomllib.loads((folder / "settings/run.toml").read_text())
    assert (folder / settings["start_from"][1:] / "adapter_model.safetensors").is_file()
    bundle = add_silo(Federation(folder), "newcomer")
    [weights] = bundle.rglob("*.safetensors")
    assert weights.read_bytes() == (tmp_path / "base/model.safetensors").read_bytes()
