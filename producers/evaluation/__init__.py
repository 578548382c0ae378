"""Measuring versions on held-out data."""
