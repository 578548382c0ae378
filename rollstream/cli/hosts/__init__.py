"""Where processes run: GPUs, schedulers, and how hosts find each other."""
