"""Running the user's own agent on a task, against the gateway."""
