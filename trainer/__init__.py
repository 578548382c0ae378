"""The role that turns samples into weight versions."""
