"""Loading the user's Python functions, and running them where they can do no harm to a role."""
