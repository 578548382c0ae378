"""Roles that put work on the log: the dispatcher and the rollout worker."""
