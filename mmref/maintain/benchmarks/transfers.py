"""Time a transfer between two processes by each transport, and save what the Dynamo page shows.

python -m mmref.maintain.benchmarks.transfers
"""

import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable
from importlib import metadata
from pathlib import Path

import torch

from mmref.errors import UserError
from mmref.maintain.benchmarks.figures import TRANSFERS, clean_commit, publish
from mmref.maintain.benchmarks.owner import TRANSPORTS, owner
from mmref.server.messages import Handle
from mmref.server.transport import Transport

REPEATS = 21
# SmolVLM-256M in bfloat16: rows of 576 values, and KV of 30 layers with 3 heads of 64.
PAYLOADS = {
    "embeddings of 1 tile": 64 * 576 * 2,
    "embeddings of 13 tiles": 13 * 64 * 576 * 2,
    "KV of 876 tokens": 876 * 2 * 30 * 3 * 64 * 2,
}
WAYS = {"shared memory": ("shared-memory", "all"), "NIXL, one host": ("nixl", "all"), "NIXL, TCP": ("nixl", "tcp")}


def milliseconds(receiver: Transport, offer: Callable[[int], Handle], nbytes: int) -> float:
    """Offering, fetching, and one copy out, because shared memory is not read until it is used."""
    target, times = torch.zeros(nbytes, dtype=torch.uint8), []
    for _ in range(1 + REPEATS):
        handle, start = offer(nbytes), time.perf_counter()
        target.copy_(receiver.fetch(handle)["x"])
        times.append(handle.offer_seconds + time.perf_counter() - start)
    assert target.all()
    return float(f"{1000 * statistics.median(times[1:]):.3g}")


def main() -> None:
    torch.set_num_threads(1)
    commit, load = clean_commit(), os.getloadavg()[0]
    rows: dict[str, dict[str, float]] = {name: {"bytes": nbytes} for name, nbytes in PAYLOADS.items()}
    for way, (name, os.environ["UCX_TLS"]) in WAYS.items():
        receiver = TRANSPORTS[name]()
        with owner(name) as (_, offer):
            for payload, nbytes in PAYLOADS.items():
                rows[payload][way] = milliseconds(receiver, offer, nbytes)
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    about = {
        "hardware": f"{len(os.sched_getaffinity(0))} CPU cores" + (f" ({processor[1]})" if processor else ""),
        "load average before": round(load, 1),
        "versions": {name: metadata.version(name) for name in ("nixl", "torch")},
        "unit": f"milliseconds, the median of {REPEATS}",
    }
    lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in (about | rows).items()]
    print(text := "{\n" + ",\n".join(lines) + "\n}\n")
    publish(TRANSFERS, commit, text.encode())


if __name__ == "__main__":
    try:
        main()
    except UserError as error:
        sys.exit(str(error))
