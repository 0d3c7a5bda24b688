"""The GPUs and the releases that a launch script will find here."""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import psutil

from mmref.tools.catalogue import BACKENDS
from mmref.tools.sweep.record import Hardware

LIBRARIES = ("torch", "transformers")
# Run by the engine's own Python, which need not be the one that runs mmref.
LIST_VERSIONS = (
    "import importlib.metadata as m, json;"
    "print(json.dumps({(d.name or '').lower().replace('_', '-'): d.version for d in m.distributions()}))"
)


def find_hardware() -> Hardware:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError):
        cpu = next(iter(re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())), cpu)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else psutil.cpu_count() or 1
    gpus = _visible_gpus()
    return Hardware(cpu, cores, " and ".join(dict.fromkeys(gpus)), len(gpus))


def _visible_gpus() -> list[str]:
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=index,uuid,name", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True).stdout
    cards = re.findall(r"(?m)^(\d+), (\S+), (.+)$", listing)
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return [name for *_, name in cards]
    wanted = [each.strip() for each in visible.split(",") if each.strip()]
    return [name for index, uuid, name in cards if any(each == index or uuid.startswith(each) for each in wanted)]


def environment(backend: str, hardware: Hardware) -> dict[str, str]:
    """For a launch script. mmref's own workers come from this install, and an engine's from PATH."""
    env = {"DEVICE": "cuda" if hardware.gpus else "cpu", **os.environ}
    if BACKENDS[backend].distribution == "mmref":
        env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env.get("PATH", os.defpath)])
    return env


def find_releases(backend: str, standalone: bool, env: dict[str, str]) -> dict[str, str]:
    installed: dict[str, str] = {}
    if python := shutil.which("python", path=env.get("PATH")) or shutil.which("python3", path=env.get("PATH")):
        listing = subprocess.run([python, "-c", LIST_VERSIONS], capture_output=True, text=True, env=env).stdout
        installed = json.loads(listing or "{}")
    engine = BACKENDS[backend].distribution
    dynamo = () if standalone or backend == "mmref" else ("ai-dynamo",)
    names = (engine, f"{engine}-cpu", *dynamo, *(("nixl",) if backend != "mmref" else ()), *LIBRARIES)
    return {name: installed[name] for name in names if name in installed} | {"mmref": metadata.version("mmref")}
