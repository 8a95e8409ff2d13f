"""Studies: a grid of settings and seeds, run to tables and figures."""
