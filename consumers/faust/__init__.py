"""All that touches Faust: the app around a stage, and its table."""
