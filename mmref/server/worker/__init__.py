"""A worker hosts any run of stages."""
