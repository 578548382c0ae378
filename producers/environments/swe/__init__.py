"""Software-engineering tasks: a coding agent in the sandbox, and tests that it cannot edit."""
