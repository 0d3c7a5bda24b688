"""The bridge to transformers, which defines every model: loading a part of one, and preparing its inputs."""
