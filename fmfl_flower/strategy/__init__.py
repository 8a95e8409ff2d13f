"""The faces that Flower sees: a strategy for each of its two APIs, and the client mod."""
