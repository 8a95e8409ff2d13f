"""A run's settings: one model, fed by presets, TOML files, `--set` and Flower's run config."""

from fmfl_flower.settings.model import Settings
from fmfl_flower.settings.sources import load_settings, settings_from_run_config, to_toml

__all__ = ["Settings", "load_settings", "settings_from_run_config", "to_toml"]
