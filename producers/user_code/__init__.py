"""Runs the user's code in child processes, where a hang or a crash cannot harm a role.

`child` is the program, and `process` the parent's handle on it. `pool` keeps some for many calls,
and `forks` gives each use a fresh one.
"""
