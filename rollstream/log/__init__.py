"""Kafka: topics, readers, writers, the ledger and the embedded broker."""
