"""Writing a run's versions and rollouts as files that other libraries load."""
