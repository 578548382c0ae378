"""Recipes, rewards and agents that both sides of a comparison read."""
