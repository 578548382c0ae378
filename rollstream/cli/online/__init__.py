"""Commands for a run that learns from use."""
