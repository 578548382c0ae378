"""The three APIs: each reads its requests into an `Ask`, and writes replies in its own shape."""
