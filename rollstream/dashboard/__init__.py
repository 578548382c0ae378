"""A web page over a run's topics."""
