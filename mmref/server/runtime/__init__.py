"""How workers are started and reached. Each runtime implements the pipeline's `Runtime` protocol."""
