"""The four example scripts on a generated checkpoint, with no network. `make test-gpu` runs this on a GPU."""

import subprocess
import sys

import psutil
import pytest

from mmref.maintain.testbed.media import Clip, blotches
from mmref.maintain.testbed.reference import Reference
from mmref.maintain.testbed.server import ROOT, Server, at_once
from mmref.topology import PATTERNS

OFFLINE = {"HF_HUB_OFFLINE": "1", "NVIDIA_TF32_OVERRIDE": "0"}
TALKS = [
    [[blotches(1, (200, 90)), "What is this?"]],
    [[blotches(2, (200, 90)), "What is this?"]],
    [["Compare", blotches(3), " with ", blotches(4, (60, 140)), "."]],
    [["Only text."]],
    [[blotches(1, (200, 90)), "What is this?"], ["A thing."], ["Are you sure?"]],
    [[Clip([blotches(seed) for seed in range(4)]), "What happens?"]],
]


@pytest.fixture(scope="module")
def expected(tiny, device):
    reference = Reference(tiny("qwen2_5_vl"), device)
    return [reference.expect(*talk, max_tokens=24) for talk in TALKS]


@pytest.mark.parametrize("pattern", PATTERNS, ids=str)
def test_an_example_script_agrees_with_transformers(pattern, tiny, device, expected, tmp_path):
    with Server.example(pattern, tiny("qwen2_5_vl"), "--dtype", "float32", "--device", device, env=OFFLINE) as server:
        workers = server.get("/workers")
        assert [worker["stages"] for worker in workers] == pattern.workers
        assert all(worker["ready"] and worker["device"].startswith(device) for worker in workers)
        assert len({server.process.pid, *(worker["pid"] for worker in workers)}) == 1 + len(workers)

        for right, answer in zip(expected, at_once(lambda talk: server.ask(*talk, max_tokens=24), TALKS), strict=True):
            right.check(answer)
        for right, talk in zip(expected, TALKS, strict=True):
            right.check(server.ask(*talk, max_tokens=24))
        server.wait_until_idle()

        blotches(5).save(image := tmp_path / "image.png")
        client = [sys.executable, ROOT / "examples/mmref/client.py", image, "What is this?"]
        printed = subprocess.run(
            client, env={"PORT": str(server.port), "PYTHONPATH": ":".join(sys.path)}, capture_output=True, check=True
        )
        answer = server.ask([blotches(5), "What is this?"], max_tokens=128)
        assert printed.stdout.decode() == answer["choices"][0]["message"]["content"] + "\n"
    assert server.process.returncode == 0
    assert not any(psutil.pid_exists(worker["pid"]) for worker in workers)
