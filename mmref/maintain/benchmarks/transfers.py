"""Time a transfer between two processes by each transport, and save what the Dynamo page shows.

python -m mmref.maintain.benchmarks.transfers
"""

import json
import os
import re
import statistics
import time
from importlib import metadata
from pathlib import Path

import torch

from mmref.maintain.benchmarks.owner import TRANSPORTS, owner

RESULTS = Path(__file__).parents[3] / "docs" / "how-to" / "dynamo-transfers.json"
REPEATS = 21
# SmolVLM-256M in bfloat16: rows of 576 values, and KV of 30 layers with 3 heads of 64.
PAYLOADS = {
    "embeddings of 1 tile": 64 * 576 * 2,
    "embeddings of 13 tiles": 13 * 64 * 576 * 2,
    "KV of 876 tokens": 876 * 2 * 30 * 3 * 64 * 2,
}
WAYS = {"shared memory": ("shared-memory", "all"), "NIXL, one host": ("nixl", "all"), "NIXL, TCP": ("nixl", "tcp")}


def milliseconds(receiver, offer, nbytes):
    """Offering, fetching, and one copy out, because shared memory is not read until it is used."""
    target, times = torch.zeros(nbytes, dtype=torch.uint8), []
    for _ in range(1 + REPEATS):
        handle, start = offer(nbytes), time.perf_counter()
        target.copy_(receiver.fetch(handle)["x"])
        times.append(handle.offer_seconds + time.perf_counter() - start)
    assert target.all()
    return float(f"{1000 * statistics.median(times[1:]):.3g}")


def main():
    torch.set_num_threads(1)
    rows, load = {name: {"bytes": nbytes} for name, nbytes in PAYLOADS.items()}, os.getloadavg()[0]
    for way, (name, os.environ["UCX_TLS"]) in WAYS.items():
        receiver = TRANSPORTS[name]()
        with owner(name) as (_, offer):
            for row in rows.values():
                row[way] = milliseconds(receiver, offer, row["bytes"])
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    about = {
        "hardware": f"{len(os.sched_getaffinity(0))} CPU cores" + (f" ({processor[1]})" if processor else ""),
        "load average before": round(load, 1),
        "versions": {name: metadata.version(name) for name in ("nixl", "torch")},
        "unit": f"milliseconds, the median of {REPEATS}",
    }
    lines = [f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in (about | rows).items()]
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    print(RESULTS.read_text())


if __name__ == "__main__":
    main()
