"""`up` and `run`: starting a run's processes, keeping them alive, and reporting on them."""
