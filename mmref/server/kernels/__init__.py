"""Attention and other hot spots. Each fast path is tested against a plain PyTorch version."""
