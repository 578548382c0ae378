"""Sampling from SGLang servers, and keeping each of them on the right version."""
