#!/usr/bin/env bash
# EPD on Dynamo 1.6.1 + vLLM 0.31.0. Arguments go to every worker; Ctrl-C stops them all.
# Serves audio. A request carries it as {"type": "audio_url", "audio_url": {"url": "https://.../speech.wav"}}.
# Generated from mmref's catalogue. `mmref render` prints it for other models, counts and clusters.
set -euo pipefail

MODEL=${MODEL:-Qwen/Qwen2-Audio-7B-Instruct}
PORT=${PORT:-8000}
LISTEN=${LISTEN:-127.0.0.1}
DEVICE=${DEVICE:-cuda} # or cpu, with vLLM's CPU build

IFS=, read -ra gpus <<<"${CUDA_VISIBLE_DEVICES:-0}"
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

# This model's tokenizer has a chat template for text only, on which Dynamo's frontend fails.
if [[ ${MODEL,,} =~ qwen2-audio ]] || grep -Eqs 'Qwen2AudioForConditionalGeneration' "$MODEL/config.json"; then
  export DYN_CUSTOM_JINJA_TEMPLATE=${DYN_CUSTOM_JINJA_TEMPLATE:-$state/chat.jinja}
  cat >"$state/chat.jinja" <<'JINJA'
{%- set clips = namespace(seen=0) -%}
{%- if messages[0].role != "system" -%}
  {{- "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n" -}}
{%- endif -%}
{%- for turn in messages -%}
  {{- "<|im_start|>" ~ turn.role ~ "\n" -}}
  {%- for part in ([{"type": "text", "text": turn.content}] if turn.content is string else turn.content) -%}
    {%- if part.type in ["audio", "audio_url"] -%}
      {%- set clips.seen = clips.seen + 1 -%}
      {{- "Audio " ~ clips.seen ~ ": <|audio_bos|><|AUDIO|><|audio_eos|>\n" -}}
    {%- elif part.type == "text" -%}
      {{- part.text -}}
    {%- endif -%}
  {%- endfor -%}
  {{- "<|im_end|>\n" -}}
{%- endfor -%}
{{- "<|im_start|>assistant\n" if add_generation_prompt else "" -}}
JINJA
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

# EPD does everything.
CUDA_VISIBLE_DEVICES="${gpus[0]}" \
  python -m dynamo.vllm --model "$MODEL" --enable-multimodal "$@" &
groups+=("-$!")

set +m
await "http://$LISTEN:$PORT/v1/models" '"id"'
echo "Ready: http://$LISTEN:$PORT/v1"
while alive; do wait -n || true; done
