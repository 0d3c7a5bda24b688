#!/usr/bin/env bash
# E/PD on Dynamo 1.6.1 + vLLM 0.31.0. Arguments go to every worker; Ctrl-C stops them all.
# Note: the encode worker serves only Qwen2-VL, Qwen2.5-VL, Qwen3-VL and Qwen3.5.
# Generated from mmref's catalogue. `mmref render` prints it for other models, counts and clusters.
set -euo pipefail

MODEL=${MODEL:-Qwen/Qwen2.5-VL-3B-Instruct}
PORT=${PORT:-8000}
LISTEN=${LISTEN:-127.0.0.1}
DEVICE=${DEVICE:-cuda} # or cpu, with vLLM's CPU build

IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES:-0,1}"
((${#gpus[@]} >= 2)) || { echo "CUDA_VISIBLE_DEVICES must list 2 GPUs" >&2 && exit 2; }
state=$(mktemp -d)
groups=()

stop() {
  trap '' INT TERM HUP
  for pid in $(jobs -p); do kill -- "-$pid" 2>/dev/null || true; done
  for _ in {1..100}; do [[ -z $(jobs -pr) ]] || sleep 0.2; done
  kill -KILL -- "${groups[@]}" 2>/dev/null || true
  rm -rf "$state"
}
trap stop EXIT
trap 'exit 130' INT TERM HUP

alive() { (($(jobs -pr | wc -l) == ${#groups[@]})) || { echo "A process has stopped" >&2 && exit 1; }; }
await() { # URL [TEXT]: wait for an answer that holds the text, as long as every process lives
  until reply=$(curl -fs --noproxy '*' --max-time 10 "$1") && [[ $reply == *"${2:-}"* ]]; do sleep 1 && alive; done
}

# One host needs neither etcd nor NATS.
export DYN_DISCOVERY_BACKEND=file DYN_FILE_KV=$state/discovery
export DYN_TCP_RPC_HOST=127.0.0.1 DYN_TCP_RESPONSE_STREAM_HOST=lo DYN_SYSTEM_HOST=${DYN_SYSTEM_HOST:-127.0.0.1}
events=ipc://@${state##*/}
export DYN_ZMQ_BROKER_URL="xsub=$events-in,xpub=$events-out"
export GLOO_SOCKET_IFNAME=lo NCCL_SOCKET_IFNAME=lo UCX_NET_DEVICES=lo
export VLLM_HOST_IP=127.0.0.1 VLLM_NIXL_SIDE_CHANNEL_HOST=127.0.0.1

if [[ $DEVICE == cpu ]]; then
  export VLLM_CPU_OMP_THREADS_BIND=nobind VLLM_CPU_KVCACHE_SPACE=${VLLM_CPU_KVCACHE_SPACE:-1}
  set -- --enforce-eager "$@"
fi

# Without this, a separate encoder gives Qwen2-VL and Qwen2.5-VL nearly the same embeddings for every image:
# Dynamo's encode worker rescales and normalises the pixels, and vLLM's vision tower does both again. So turn
# off the first pass, on the encode worker only and for these models only: Qwen3-VL's tower needs it.
fix=()
if [[ ${MODEL,,} =~ qwen2(\.5)?-vl ]] ||
  grep -Eqs 'Qwen2VLForConditionalGeneration|Qwen2_5_VLForConditionalGeneration' "$MODEL/config.json"; then
  fix=(--mm-processor-kwargs '{"do_rescale":false,"do_normalize":false}')
  if [[ ${*//_/-} == *--mm-processor-kwargs* ]]; then
    echo "The encoder would lose your --mm-processor-kwargs. Give them to mmref render --extra instead." >&2 && exit 2
  fi
fi

set -m # each process leads a group, so that stop reaches its children

# Relays Dynamo's events. With no broker, each publisher binds every interface.
python -c '
import sys, zmq
context = zmq.Context()
context.rcvhwm = context.sndhwm = 100_000
inlet, outlet = context.socket(zmq.XSUB), context.socket(zmq.XPUB)
inlet.bind(sys.argv[1] + "-in")
outlet.bind(sys.argv[1] + "-out")
zmq.proxy(inlet, outlet)
' "$events" &
groups+=("-$!")

# The OpenAI API.
python -m dynamo.frontend --http-host "$LISTEN" --http-port "$PORT" &
groups+=("-$!")

# E fetches and encodes images.
CUDA_VISIBLE_DEVICES="${gpus[0]}" \
  python -m dynamo.vllm --model "$MODEL" --enable-multimodal --disaggregation-mode encode \
  --embedding-transfer-mode nixl-read "$@" "${fix[@]}" &
groups+=("-$!")

# PD calls the encoder, prefills and generates.
CUDA_VISIBLE_DEVICES="${gpus[1]}" \
  python -m dynamo.vllm --model "$MODEL" --enable-multimodal --disaggregation-mode pd --route-to-encoder \
  --enable-mm-embeds --embedding-transfer-mode nixl-read "$@" &
groups+=("-$!")

set +m
await "http://$LISTEN:$PORT/v1/models" '"id"'
echo "Ready: http://$LISTEN:$PORT/v1"
while alive; do wait -n || true; done
