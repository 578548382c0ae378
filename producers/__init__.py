"""Roles that put work on the log: dispatcher, rollout worker, gateway and evaluator."""
