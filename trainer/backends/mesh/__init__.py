"""Tensor, context, expert and pipeline parallelism, on one PyTorch device mesh."""
