"""Sending a run's metrics to TensorBoard, Weights & Biases and Prometheus."""
