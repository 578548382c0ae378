"""A model's files, tokenizer and chat template."""
