"""Rows that hold their own replies, as trajectories for SFT, reward models and DPO."""
