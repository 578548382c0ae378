"""Child processes, signals, exit codes and log files."""
