"""The role that issues tickets."""
