"""Planning each role's memory from the models' configs. docs/memory.md explains every term."""
