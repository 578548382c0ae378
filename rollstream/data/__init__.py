"""Reading the user's tasks."""
