#!/usr/bin/env bash
# Sets up SGLang's own wheel, with Dynamo and NIXL, to run on a CPU in a throwaway environment.
# Its compiled kernels are left out and a few files are patched, so this shows behaviour, never speed.
#
#   mmref/maintain/evidence/sglang-cpu.sh DIR
#   . DIR/env.sh                        then: examples/sglang/e_pd.sh "${SGLANG_CPU_FLAGS[@]}"
#
# Run it in a network namespace with no way out: SGLang looks outward for its own address.
set -euo pipefail
dir=$(realpath -m "${1:?usage: sglang-cpu.sh DIR}")

pin() {
  python3 -c 'import sys, tomllib; print(tomllib.load(sys.stdin.buffer)[sys.argv[1]][sys.argv[2]])' "$@" \
    <"$(dirname "$0")/../../tools/catalogue/snapshots/pins.toml"
}
dynamo=$(pin dynamo ai-dynamo)

python3 -m venv "$dir"
pip() { "$dir/bin/pip" -q "$@"; }
pip install torch==2.13.0 torchvision==0.28.0 transformers==5.12.1 triton accelerate aiohttp anthropic blake3 \
  compressed-tensors dill einops fastapi gguf ipython jsonschema 'kubernetes<33' msgspec num2words nvidia-ml-py openai \
  openai-harmony orjson partial-json-parser prometheus-client psutil pybase64 python-multipart pyzmq 'redis<9' scipy \
  sentencepiece setproctitle "sglang-router==$(pin standalone sglang-router)" soundfile tiktoken \
  uvicorn uvloop watchfiles xgrammar xxhash zstandard
pip install --no-deps "sglang==$(pin dynamo sglang)" "ai-dynamo==$dynamo" "ai-dynamo-runtime==$dynamo" \
  nixl==1.5.2 nixl-cu12==1.5.2 av decord2 torchaudio==2.11.1
site=$("$dir/bin/python" -c 'import site; print(site.getsitepackages()[0])')

# torchvision's CUDA operators do not load beside CPU-only torch. Serving images needs none of them.
sed -i '/register_fake("torchvision::q\?nms")/d' "$site/torchvision/_meta_registrations.py"

# Without AMX, SGLang takes its plain PyTorch paths, but it still imports the kernels' names.
cat >"$site/sgl_kernel.py" <<'PY'
"""Stands in for SGLang's compiled kernels: any name imports, and a call fails loudly."""
import torch


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*args, **kwargs):
        raise NotImplementedError(f"sgl_kernel.{name} is not built")

    return missing


for _name in """apply_rotary_pos_emb_cpu conv3d_embed_cpu flash_attn_varlen_func fused_gdn_gating_cpu
    fused_qk_gemma_rmsnorm_cpu fused_qk_gemma_rmsnorm_with_gate_cpu fused_qkvzba_split_reshape_cat_contiguous_cpu
    fused_sigmoid_gating_delta_rule_update_cpu fused_sigmoid_mul_cpu""".split():
    setattr(torch.ops.sgl_kernel, _name, __getattr__(_name))
PY

# KV is registered with NIXL as GPU memory whatever the device.
sed -i 's/"VRAM"/"DRAM"/g' "$site"/sglang/srt/disaggregation/{nixl/conn,decode}.py
# torchaudio's compiled part needs CUDA too. SGLang uses it only to resample, which is plain PyTorch.
rm -f "$site"/torchaudio/lib/*.so
# Dynamo's receiver of embeddings would fill 8 GiB of host memory at start-up.
sed -i 's/buffer_size=2 \* 8 \* 1024 \* 1024 \* 256 \* 2/buffer_size=1 << 28/' "$site/dynamo/common/multimodal/embedding_transfer.py"

cat >"$dir/env.sh" <<ENV
. "$dir/bin/activate"
export SGLANG_USE_CPU_ENGINE=1 TORCHDYNAMO_DISABLE=1
SGLANG_CPU_FLAGS=(--device cpu --attention-backend torch_native --mm-attention-backend sdpa --sampling-backend pytorch
  --disable-cuda-graph --disable-overlap-schedule --max-total-tokens 4096 --mem-fraction-static 0.5
  --disaggregation-decode-retraction-backup cpu_tensor --sleep-on-idle)
ENV
echo "ready: . $dir/env.sh"
