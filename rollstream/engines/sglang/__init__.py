"""SGLang's side of `engines.servers`."""
