"""Code that runs inside a vLLM server. It imports nothing of Rollstream, which is not there."""
