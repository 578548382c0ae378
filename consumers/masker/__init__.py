"""The role that drops stale groups and masks off-policy tokens."""
