"""Telling checkpoints apart by their weights, fine-tunes of one model included, without reading all of them."""

import hashlib
import re
from pathlib import Path

import torch
from safetensors import safe_open

RUNS, RUN_LENGTH = 4, 256  # from each tensor, this many runs of this many values are read


def fingerprint(folder: Path, names: str = "") -> str:
    """A hash of the weights whose names match the regex `names`.

    It stays the same if they are renamed, resharded, or cast between float32 and bfloat16.
    """
    digests = []
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            for name in filter(re.compile(names).search, file.keys()):
                values = file.get_tensor(name).flatten()
                sample = torch.cat([run[:RUN_LENGTH] for run in values.chunk(RUNS)]).bfloat16()
                digests.append(hashlib.sha256(sample.view(torch.uint8).numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(set(digests)))).hexdigest()[:12]
