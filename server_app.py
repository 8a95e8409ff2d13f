"""Flower's entry point for the server."""

from fmfl_flower.simulation.flower_apps import server_app

app = server_app
