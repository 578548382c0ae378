"""The role that turns samples into weight versions. Begin with step.py, and then loop.py."""
