"""τ²-bench, run from the user's own install of it."""
