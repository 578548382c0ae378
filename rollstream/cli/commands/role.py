"""`rollstream run ROLE`: one role, until the run stops."""

from rollstream.runtime.role_process import run_role as command

__all__ = ["command"]
