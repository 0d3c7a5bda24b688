"""Compiles the Triton kernels for an H100, and prints how many bytes of shared memory each variant takes."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from mmref.server.kernels import triton_paged, triton_vision


def report(kernel, types, constants, **options):
    signature = dict(zip(kernel.arg_names, [*types, *["constexpr"] * len(constants)], strict=True))
    compiled = triton.compile(ASTSource(kernel, signature, constants), GPUTarget("cuda", 90, 32), options)
    assert compiled.asm["cubin"]
    print(compiled.metadata.shared)


for name, itemsize in (("*bf16", 2), ("*fp32", 4)):
    constants = {"size": 80, "padded": 128, "block": triton_vision.BLOCK}
    report(
        triton_vision.packed_attention_kernel, [*[name] * 4, "*i32", "fp32"], constants, num_stages=triton_vision.STAGES
    )
    for size in (64, 128, 256):
        for rows, output in ((triton_paged.PREFILL_ROWS, name), (triton_paged.DECODE_ROWS, "*fp32")):
            constants = {"group": 7, "page_size": 16, "rows": rows} | triton_paged.launch_options(size, itemsize)
            types = [*[name] * 3, output, "*fp32", *["*i64"] * 4, "fp32", "i32", "i32", "i32"]
            report(triton_paged.paged_attention_kernel, types, constants, num_stages=constants.pop("num_stages"))
