"""The model APIs: each reads a body into a `ChatRequest`, and writes replies in its shape."""
