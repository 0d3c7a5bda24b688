import re
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

from mmref.maintain.testbed.media import blotches, saved
from mmref.maintain.testbed.server import ROOT, SMOLVLM, Server


def mebibytes(pid):
    """Of what cannot be paged out: the heap and shared memory, but not mapped libraries."""
    return sum(map(int, re.findall(r"Rss(?:Anon|Shmem):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))) // 1024


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_peak_memory_of_sixteen_images_is_what_the_page_says():
    photos = [saved(blotches(seed, (4000, 3000)), "JPEG", quality=95) for seed in range(16)]
    with Server.serve(SMOLVLM, "--device", "cpu", "--dtype", "bfloat16", pattern="E/P/D") as server:
        pids = {"Frontend": server.process.pid} | {worker["stages"]: worker["pid"] for worker in server.get("/workers")}
        idle = peak = {name: mebibytes(pid) for name, pid in pids.items()}
        with ThreadPoolExecutor() as pool:
            asking = pool.submit(
                server.ask, [*photos, "What changes?"], mm_processor_kwargs={"size": {"longest_edge": 1024}}
            )
            while not wait([asking], 0.01).done:
                peak = {name: max(peak[name], mebibytes(pid)) for name, pid in pids.items()}
    print(asking.result()["usage"], idle, peak)
    page = (ROOT / "docs/internals/feature-memory.md").read_text()
    stated = {name: int(more) for name, more in re.findall(r"(?m)^\| (Frontend|[EPD]) \| [\d,]+ \| (\d+) \|$", page)}
    assert {name: peak[name] - idle[name] for name in pids} == pytest.approx(stated, rel=0.3, abs=20)
