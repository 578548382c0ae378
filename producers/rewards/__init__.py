"""Running the user's reward function, and the rewards that ship with Rollstream."""
