"""Loading recipes, writing them for `init`, and translating AReaL's configs."""
