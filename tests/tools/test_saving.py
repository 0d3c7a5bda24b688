"""What the commands save survives a full disk and a reader that leaves."""

import json
import os
import resource
import subprocess
import sys

import pytest
import safetensors.torch
from PIL import Image

from tests.tools.bench.paced import Paced

BENCH = ("--image-size", "64x48", "--output-tokens", "2", "--requests", "1")
SCRIPT = 'python -m dynamo.vllm --store-kv file\nrm -rf "$HOME/scratch/run-1"\n'


def mmref(*words, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, "-B", "-m", "mmref", *words], text=True, **options)


@pytest.fixture
def commands(upstream, tiny, tmp_path):
    """Each lacks only the file to write."""
    Image.new("RGB", (64, 64)).save(image := tmp_path / "a.png")
    with Paced() as paced:
        yield {
            "check": lambda: ("check", "--fix"),
            "plan": lambda: ("plan", "Qwen3-VL-2B", "--gpus", "H100", "--plot"),
            "bench": lambda: ("bench", paced.url, *BENCH, "--save"),
            "verify": lambda: ("verify", upstream("tiny").url, "--only", "baseline", "--save"),
            "embed": lambda: ("embed", tiny("qwen2_5_vl"), image, "-o"),
        }


@pytest.mark.parametrize("name", ["check", "plan", "bench", "verify", "embed"])
def test_a_full_disk_leaves_the_old_file(commands, tmp_path, name):
    (path := tmp_path / "old").write_text(SCRIPT)
    limit = len(SCRIPT), len(SCRIPT)
    done = mmref(*commands[name](), path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit))
    assert path.read_text() == SCRIPT
    assert (done.returncode, f"cannot write {path}: File too large" in done.stderr) == (2, True)
    assert bool(done.stdout) == (name in ("bench", "verify")), "a run that took long is still shown"


@pytest.mark.parametrize("name", ["bench", "verify"])
def test_a_run_is_saved_when_the_reader_has_left(commands, tmp_path, name):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        mmref(*commands[name](), tmp_path / "run.json", stdout=pipe, stderr=pipe)  # as in `2>&1 | head`
    assert json.loads((tmp_path / "run.json").read_text())


def test_names_that_are_not_utf8_are_saved(commands, tmp_path):
    first = tmp_path / "run.json"
    assert mmref(*commands["bench"](), first, "--label", b"caf\xe9").returncode == 0
    assert json.loads(first.read_text())["ranking"] == ["caf\ufffd"]


def test_embeddings_can_be_piped(commands):
    done = subprocess.run([sys.executable, "-m", "mmref", *commands["embed"](), "/dev/stdout"], capture_output=True)
    assert safetensors.torch.load(done.stdout)
