"""Loading the policy's engine, for the roles that sample from it."""
