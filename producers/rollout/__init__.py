"""The role that turns tickets into trajectories."""
