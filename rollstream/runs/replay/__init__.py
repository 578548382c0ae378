"""Training again from the log: to compare, or to fork."""
