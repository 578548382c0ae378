"""What shards a model and steps its optimizer: DeepSpeed's ZeRO, or a PyTorch device mesh."""
