"""Single-host scripts on the real engines: they answer as soon as they say so, and listen on loopback only."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mmref.maintain.evidence import peers
from mmref.maintain.evidence.peers import PEER, QWEN_2_5, QWEN_AUDIO, SGLANG_PEER, SMOLVLM, folder_of, in_peer, install
from mmref.tools.render import Options, render
from mmref.topology import PATTERNS

pytestmark = [pytest.mark.upstream, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]
# An address and a route that lead nowhere, for an engine that binds what it takes for the host's own address.
NETWORK = """ip link set lo up && ip link add eth0 type veth peer name eth1 && ip address add 192.0.2.2/24 dev eth0 &&
ip link set eth0 up && ip link set eth1 up && ip route add default via 192.0.2.1 && exec "$@" """


def served(backend, script, model, kind="image"):
    if backend == "mmref-dynamo":
        command = [script, "--mm-processor-kwargs", '{"do_image_splitting":false}']
    elif backend == "vllm":
        command = in_peer(script, "--max-model-len", "2048", peer=install(PEER))
    else:
        command = in_peer(script, *peers.sglang_cpu_flags(), peer=SGLANG_PEER)
    env = os.environ | {"MODEL": str(folder_of(model)), "DEVICE": "cpu", "HF_HUB_OFFLINE": "1"}
    unshare = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else []), "sh", "-c", NETWORK, "sh"]
    command = [*unshare, sys.executable, "-m", "tests.upstream.listeners", kind, *command]
    done = subprocess.run(command, env=env, cwd=ROOT, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    assert done.returncode == 0
    result = json.loads(done.stdout.splitlines()[-1])
    assert len(set(result["answers"])) == 2, "the answer does not depend on the media"
    return result["exposed"]


@pytest.mark.parametrize("pattern", PATTERNS, ids=lambda each: each.file_name)
@pytest.mark.parametrize("backend", ["mmref-dynamo", "vllm", "sglang"])
def test_an_example_keeps_to_loopback(backend, pattern):
    script = ROOT / "examples" / backend.replace("-", "/") / f"{pattern.file_name}.sh"
    exposed = served(backend, script, SMOLVLM if backend == "mmref-dynamo" else QWEN_2_5)
    # The one port that the docs name. When upstream closes it, this fails, and that caveat can go.
    known = backend == "sglang" and "E" in pattern.workers
    assert ["--disaggregation-mode encode" in owner for owner in exposed] == [True] * known


@pytest.mark.parametrize(
    ("backend", "pattern"),
    [("vllm", PATTERNS[0]), *(("sglang", each) for each in PATTERNS)],
    ids=lambda each: getattr(each, "file_name", each),
)
def test_a_standalone_script_keeps_to_loopback(backend, pattern, tmp_path):
    script = tmp_path / "launch.sh"
    script.write_text(render(Options(backend, pattern, str(folder_of(QWEN_2_5)), standalone=True)))
    script.chmod(0o700)
    exposed = served(backend, script, QWEN_2_5)
    assert ["--encoder-only" in owner for owner in exposed] == [True] * ("E" in pattern.workers)


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_the_audio_example_hears(backend):
    assert served(backend, ROOT / "examples" / backend / "audio.sh", QWEN_AUDIO, "audio") == []
