"""HTTP, one request's life from its first byte to its last token, and routing. Nothing here imports torch."""
