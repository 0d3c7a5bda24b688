#!/usr/bin/env bash
# One part of an E/P/D deployment over several hosts: host.sh frontend|encode|prefill|decode [ARGUMENTS]
# HEAD is the address of the host that runs `frontend`, and INTERFACE is this host's on the private network.
set -euo pipefail
PATH="$(dirname "${BASH_SOURCE[0]}")/../../../.venv/bin:$PATH" # where `make setup` installs mmref and Dynamo

part=${1:?say which part to run: frontend, encode, prefill or decode}
shift
MODEL=${MODEL:-HuggingFaceTB/SmolVLM-256M-Instruct}
HEAD=${HEAD:?set HEAD to the private address of the host that runs the frontend}
INTERFACE=${INTERFACE:?set INTERFACE to the interface on the private network, such as eth1}
read -r _ _ _ address _ < <(ip -oneline -4 address show dev "$INTERFACE") ||
  { echo "$INTERFACE has no IPv4 address" >&2 && exit 2; }
address=${address%/*}

export DYN_DISCOVERY_BACKEND=etcd ETCD_ENDPOINTS=http://$HEAD:2379
export DYN_TCP_RPC_HOST=$address DYN_TCP_RESPONSE_STREAM_HOST=$INTERFACE DYN_EVENT_PLANE_HOST=$address
export UCX_NET_DEVICES=${UCX_NET_DEVICES:-$INTERFACE} # for RDMA, name its device too: mlx5_0:1,eth1

if [[ $part != frontend ]]; then
  # This port serves /metrics, and the tokenizer for a frontend that cannot see this host's files.
  export DYN_SYSTEM_HOST=$address DYN_SYSTEM_PORT=${DYN_SYSTEM_PORT:-8081}
  [[ $part != prefill ]] || set -- --route-to-encoder "$@"
  exec python -m mmref.dynamo --model "$MODEL" --enable-multimodal --disaggregation-mode "$part" "$@"
fi

command -v etcd >/dev/null || { echo "Install etcd: Debian's etcd-server, or conda-forge's etcd" >&2 && exit 2; }
state=$(mktemp -d)
trap 'jobs -p | xargs -r kill; wait; rm -rf "$state"' EXIT
trap 'exit 130' INT TERM HUP

etcd --data-dir "$state" --listen-client-urls "$ETCD_ENDPOINTS" --advertise-client-urls "$ETCD_ENDPOINTS" \
  --listen-peer-urls http://127.0.0.1:2380 --logger zap --log-level error &
# Without this, the frontend waits for ever on a worker whose link is cut. A live one is never silent for so long.
export DYN_HTTP_BACKEND_STREAM_TIMEOUT_SECS=${DYN_HTTP_BACKEND_STREAM_TIMEOUT_SECS:-15}
python -m dynamo.frontend --http-host "${LISTEN:-127.0.0.1}" --http-port "${PORT:-8000}" "$@" &
wait -n
