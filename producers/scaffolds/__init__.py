"""Ways to spend several calls on one task, and a search tool. Each nests within any other."""
