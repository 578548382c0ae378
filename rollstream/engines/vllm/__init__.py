"""vLLM's side of `engines.servers`."""
