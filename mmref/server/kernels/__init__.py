"""Attention and other hot spots. Each fast path stands beside a plain twin that it is tested against."""
