"""The role that joins trajectories into groups, and gives them advantages."""
