"""Pure functions: advantages, masks, losses and staleness."""
