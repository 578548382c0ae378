"""Tasks and dialogues that a model writes, checks, and learns to write better."""
