"""What SGLang and vLLM share: routing requests, and keeping each server on the right version."""
