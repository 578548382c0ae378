"""Episodes in which the policy calls tools and talks to a simulated user."""
