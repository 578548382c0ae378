"""The Python API. `rollstream` exports its names."""
