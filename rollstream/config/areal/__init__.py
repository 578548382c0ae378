"""Reading an AReaL config, and turning it into a recipe."""
