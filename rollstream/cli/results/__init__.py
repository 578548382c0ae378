"""Taking a run's weights and rollouts elsewhere."""
