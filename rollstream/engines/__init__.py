"""Engines turn token ids into token ids with log-probs, and follow the weights."""
