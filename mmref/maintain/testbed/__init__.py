"""What the tests and the benchmarks share: tiny checkpoints, media, the transformers reference and real servers."""
