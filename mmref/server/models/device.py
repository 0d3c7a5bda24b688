"""Placing a worker on a device, and sizing its KV pool there."""

import errno
import os
import re
import socket
import sys
from itertools import count

import psutil
import torch

from mmref.errors import UserError
from mmref.limits import MIB
from mmref.server.settings import Settings

GPU_SHARE = 0.8  # of a card's memory, for weights and KV; the rest is for activations and CUDA's own needs
IPC_SHARE = 0.04
CPU_POOL_BYTES = 1024 * MIB


def place_workers(requested: str, workers: int, gpus: int) -> list[torch.device]:
    """Deal the devices out in turn, so that workers share one only when there are too few."""
    names = []
    for name in requested.lower().replace(" ", "").split(","):
        found = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", name)
        if not found:
            raise UserError(f"--device takes auto, cpu, cuda, cuda:N or a list of them, not {name!r}")
        if name.startswith("cuda") and int(found[1] or 0) >= gpus:
            raise UserError(f"--device {name} is not available: PyTorch finds {gpus} GPUs")
        names += [name] if name == "cpu" or found[1] else [f"cuda:{gpu}" for gpu in range(gpus)] or ["cpu"]
    return [torch.device(names[index % len(names)]) for index in range(workers)]


def claim_cores(threads: int) -> None:
    """Keep this worker on the cores that the fewest other workers have claimed. Threads made later inherit this."""
    torch.set_num_threads(threads)
    if sys.platform != "linux":
        return
    cores, claimed = sorted(os.sched_getaffinity(0)), set[int]()
    for others, core in ((others, core) for others in count() for core in cores):
        if len(claimed) == min(threads, len(cores)):
            break
        # A claim is a name in the kernel's abstract socket namespace. It needs no file, and ends with its process.
        with socket.socket(socket.AF_UNIX) as claim:
            if core not in claimed and _bind(claim, f"\0mmref-core-{core}-{others}"):
                claim.detach()
                claimed.add(core)
    os.sched_setaffinity(0, claimed)


def _bind(claim: socket.socket, name: str) -> bool:
    try:
        claim.bind(name)
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


def ipc_budget(device: torch.device, sharers: int) -> int:
    """The bytes that CUDA IPC may hold on the GPU for offers, and again for what it has fetched."""
    return int(torch.cuda.get_device_properties(device).total_memory * IPC_SHARE / sharers)


def kv_capacity(settings: Settings, device: torch.device, sharers: int, token_bytes: int, context: int) -> int:
    """How many tokens of KV to make room for, when `sharers` workers are on the device."""
    if settings.kv_cache_tokens:
        return settings.kv_cache_tokens
    if device.type == "cpu":  # the system commits this memory only as it is used
        budget = min(max(CPU_POOL_BYTES, context * token_bytes), psutil.virtual_memory().total // (4 * sharers))
    else:
        share = torch.cuda.get_device_properties(device).total_memory * GPU_SHARE / sharers
        free = torch.cuda.mem_get_info(device)[0] * GPU_SHARE / sharers  # other programs may be using the card
        budget = int(min(share - torch.cuda.memory_allocated(device), free))
    if budget < 1024 * token_bytes:
        raise UserError(f"{device} has no room for KV beside the weights: use fewer workers, or set --kv-cache-tokens")
    return min(budget // token_bytes, settings.max_running * context)
