"""Images: reading them, storing each once, and showing them to a vision-language model."""
