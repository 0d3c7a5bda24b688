"""`mmref plan`: from a model, GPUs and traffic to a layout. Only `checkpoint` imports torch."""
