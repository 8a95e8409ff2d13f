"""Simulated silos: their data, their behaviour, and the engines that run them."""
