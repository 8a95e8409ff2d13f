"""The ServerApp's and ClientApp's work, the same in simulation and in deployment."""
