"""What is settled before a run starts: checks, the memory plan and placement."""
