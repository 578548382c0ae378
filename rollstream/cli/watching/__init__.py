"""Commands that read a run's log and show it."""
