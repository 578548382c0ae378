"""Models that are asked for one reply at a time: behind a URL, in this process, or a script."""
