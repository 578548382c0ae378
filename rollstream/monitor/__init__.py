"""The one reading of a run's log, from which the terminal, the page, sinks and Python all draw."""
