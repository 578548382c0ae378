"""Asynchronous reinforcement learning for LLM agents, as a dataflow on Kafka."""

__version__ = "0.1.0"
