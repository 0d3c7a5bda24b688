"""Telling checkpoints apart by their weights, fine-tunes of one model included, without reading all of them."""

import hashlib
import re
from pathlib import Path

import torch
from safetensors import safe_open

ENCODER_WEIGHTS = "vision|visual|audio|connector|projector|image_newline"  # as checkpoint files name them
RUNS, RUN_LENGTH = 4, 256  # of values that are read from each tensor


def fingerprint(folder: Path, names: str = "") -> str:
    """Of the weights whose names match. It survives renaming, resharding, and a cast between float32 and bfloat16."""
    digests = []
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in filter(re.compile(names).search, file.keys()):
                values = file.get_tensor(name).flatten()
                sample = torch.cat([run[:RUN_LENGTH] for run in values.chunk(RUNS)]).bfloat16()
                digests.append(hashlib.sha256(sample.view(torch.uint8).numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(set(digests)))).hexdigest()[:12]
