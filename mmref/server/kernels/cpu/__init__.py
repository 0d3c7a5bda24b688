"""Whole transformer layers in one compiled call, for CPUs with AVX-512.

On a CPU, a small model's decode step spends more time between PyTorch's operations than in them. Here one matrix
tile (`tile`) makes up every product, attention included; `layers` builds a transformer layer from it; and `stack`
packs the weights of a vision tower or a language model for that.
"""

import ctypes
import sys

import torch


def suits(weight: torch.Tensor) -> bool:
    """Whether this machine can run the kernels on such weights. They borrow PyTorch's OpenMP threads."""
    return (
        weight.device.type == "cpu"
        and sys.platform == "linux"
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and hasattr(ctypes.CDLL(None), "GOMP_parallel_loop_guided")
        and (
            weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
        )
    )
