"""From plain messages to the exact tokens that were sampled. It needs no broker and no engine."""
