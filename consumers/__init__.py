"""The Faust stream processors: the grouper and the masker."""
