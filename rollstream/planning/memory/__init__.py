"""Plans each role's memory from the models' configs, as docs/concepts/memory.md explains."""
