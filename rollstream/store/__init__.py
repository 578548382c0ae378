"""Weight files, deltas and checksums, in the run's folder or in a store."""
