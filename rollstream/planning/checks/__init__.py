"""Trying a recipe before anything starts."""
