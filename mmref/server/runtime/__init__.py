"""How workers are started and reached. Each runtime is a `Runtime` to the pipeline."""
