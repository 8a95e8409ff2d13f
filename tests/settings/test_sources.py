import tomllib
from pathlib import Path

import pytest

from fmfl_flower.errors import FmflError
from fmfl_flower.settings import Settings, load_settings, settings_from_run_config, to_toml
from fmfl_flower.settings.faults import fields_of
from fmfl_flower.settings.sources import RUN_OPTIONS, presets
from fmfl_flower.settings.template import toml_value

ROOT = Path(__file__).parents[2]

OWN_MECHANISM = """
from fmfl_flower.mechanism.protocol import Mechanism
from fmfl_flower.mechanism.terms import Terms

class FlatTerms(Terms):
    fee: int = 100

class Flat(Mechanism):
    name = "flat"
    terms: FlatTerms

    def price(self, figures):
        return self.terms.fee
"""


@pytest.fixture
def saved(tmp_path):
    def save(content, name="run.toml"):
        file = tmp_path / name
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return file

    return save


@pytest.mark.parametrize("preset", presets())
def test_every_preset_loads_and_survives_being_written_out(preset, saved):
    settings = load_settings(preset)
    assert load_settings(saved(to_toml(settings))) == settings


def test_an_override_takes_its_settings_type_and_leaves_the_rest_of_its_table(saved):
    file = saved("[train]\nsteps = 3\nbatch_size = 4")
    overrides = ["train.steps=5", "train.rate = .5", "data.target_column=2024", "rounds=7"]
    settings = load_settings(file, [*overrides, 'model.targets=["q", "v"]'])
    assert (settings.train.steps, settings.train.batch_size, settings.train.rate) == (5, 4, 0.5)
    assert (settings.data.target_column, settings.rounds) == ("2024", 7)
    assert settings.model.targets == ("q", "v")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("round=3", "round is not a setting. Did you mean rounds?"),
        ("train.batch-size=3", "Did you mean train.batch_size?"),
        ("batch_size=3", "Did you mean train.batch_size?"),
        ("modle.rank=3", "modle.rank is not a setting. Did you mean model.rank?"),
        ("rounds=ten", "rounds must be a whole number, not 'ten'"),
        ("rounds=2.5", "rounds must be a whole number"),
        ("rounds=0", "rounds: Input should be greater than or equal to 1"),
        ("train.rate=nan", "train.rate: Input should be a finite number"),
        ("train.rate=0,01", "train.rate must be a number"),
        ("model=vit", "model must be a table"),
        ("aggregator=fedsgd", "'fedavg', 'fedprox' or 'scaffold'"),
        ("aggregator=scaffold", "train.optimiser=sgd"),
        ("cheaters.horder=0.2", "Did you mean hoarder?"),
        ("cheaters.noise=20", "cheaters.noise: Input should be less than or equal to 1"),
        ("cheaters={noise=0.7, echo=0.7}", "add up to 1.4"),
        ("mechanism.name=verifed", "Did you mean verified?"),
        ("mechanism.curency=EUR", "Did you mean mechanism.currency?"),
        ("mechanism.xi=much", "mechanism.xi must be a number"),
        ("mechanism.name=missing.py", "there is no file missing.py"),
        ("participation.link_cost=[9, 2]", "write the lower bound first"),
        ("rounds", "not of the form KEY=VALUE"),
        ("model.targets=[q", "not valid TOML"),
    ],
)
def test_a_wrong_setting_is_refused_with_what_would_do(override, message):
    with pytest.raises(FmflError) as refusal:
        load_settings(None, [override])
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("rounds = true", "rounds must be a whole number"),
        ("rounds = 3\nrounds = 4\n", "line 2"),
        ("[data]\npath = “digits”", "straight quotes"),
        ('[data]\npath = "C:\\Users\\data.csv"', "backslashes"),
        ("[train]\nsteps = 2\nrounds = 3", "train.rounds is not a setting. Did you mean rounds?"),
        ("rounds = 3".encode("utf-16"), "Save it as UTF-8"),
        ("", "holds no settings"),
        ("#" * 2**21, "too large"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_file_is_refused_with_the_cause(content, message, saved):
    with pytest.raises(FmflError) as refusal:
        load_settings(saved(content))
    assert message in str(refusal.value)


def test_a_file_saved_by_windows_reads_as_the_clean_one(saved):
    clean = "rounds = 3\n[train]\nsteps = 2\n"
    windows = saved(clean.replace("\n", "\r\n").encode("utf-8-sig"), "windows.toml")
    assert load_settings(windows) == load_settings(saved(clean))


def test_a_missing_file_and_a_misspelt_preset_are_told_apart():
    with pytest.raises(FmflError, match="there is no settings file"):
        load_settings("absent.toml")
    with pytest.raises(FmflError, match="Did you mean fedavg"):
        load_settings("fedavgg")


def test_the_demos_cheaters_give_way_to_the_users_own(saved):
    assert load_settings().cheaters
    assert load_settings(None, ["rounds=2"]).cheaters == load_settings().cheaters
    assert load_settings(None, ["cheaters.echo=0.5"]).cheaters == {"echo": 0.5}
    assert load_settings(None, ["data.silo_column=branch"]).cheaters == {}
    assert load_settings(None, ["data.path=mine.csv"]).cheaters == {}
    assert load_settings("paper", ["data.path=mine.csv", "cheaters.echo=0.5"]).cheaters
    assert load_settings(saved("cheaters.echo = 0.5"), ["data.path=mine.csv"]).cheaters
    assert load_settings(saved("rounds = 2")).cheaters == {}


def test_a_files_paths_start_from_its_folder_and_hub_names_stay(saved):
    data = saved("text,label\n", "north.csv")
    settings = load_settings(saved('data.silos.north = "north.csv"\nmodel.name = "org/model"'))
    assert settings.data.silos == {"north": str(data.resolve())}
    assert settings.model.name == "org/model"


def test_a_mechanism_of_ones_own_gets_its_terms_checked(saved):
    saved(OWN_MECHANISM, "flat.py")
    file = saved('[mechanism]\nname = "flat.py"')
    assert load_settings(file, ["mechanism.fee=250"]).mechanism.build().price({}) == 250
    with pytest.raises(FmflError, match=r"Did you mean mechanism\.fee"):
        load_settings(file, ["mechanism.fees=250"])


def test_flowers_run_config_feeds_the_same_model():
    from flwr.common.config import flatten_dict

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    defaults = flatten_dict(project["tool"]["flwr"]["app"]["config"])
    assert defaults.keys() - RUN_OPTIONS <= dict(fields_of(Settings)).keys()
    assert settings_from_run_config(defaults) == load_settings()
    changed = defaults | {"preset": "fedavg", "rounds": 3, "set": "seed=4 cheaters.echo=0.5"}
    expected = load_settings("fedavg", ["rounds=3", "seed=4", "cheaters.echo=0.5"])
    assert settings_from_run_config(changed) == expected


def test_the_manual_lists_every_setting_with_its_default():
    rows = [line.split("|") for line in (ROOT / "docs/settings.md").read_text().splitlines()]
    listed = {row[1].strip(" `"): row[2].strip(" `") for row in rows if len(row) == 5}
    defaults = {name: field.get_default() for name, field in fields_of(Settings)}
    assert listed.keys() - {"Setting", "---"} == defaults.keys()
    for name, default in defaults.items():
        assert listed[name] == ("" if default is None else toml_value(default)), name


@pytest.mark.parametrize("override", ["mechanism.name=auction", "mechanism.p_max=50"])
def test_a_files_list_price_gives_way_to_another_way_to_pay(saved, override):
    file = saved('[mechanism]\nlist_price = 900\ncurrency = "EUR"')
    assert load_settings(file, ["mechanism.kappa=1"]).mechanism.build().tariff.list_price == 900_00
    mechanism = load_settings(file, [override]).mechanism.build()
    assert mechanism.tariff is None and mechanism.terms.currency == "EUR"
