"""What is asked of a run, live or stored: its state, its versions and its rollouts."""
