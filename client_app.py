"""Flower's entry point for the simulated silos."""

from fmfl_flower.simulation.flower_apps import client_app

app = client_app
