"""Starting a run's processes, keeping them alive, and reporting their progress."""
