"""mmref against vLLM: the cases that have requirements, and some that have none."""

import re
import subprocess
import sys
from contextlib import ExitStack

from msgspec.structs import replace

from mmref.maintain.benchmarks import cases as c
from mmref.maintain.benchmarks.figures import Row
from mmref.maintain.benchmarks.servers import HOME, KV_TOKENS, settle, watching_memory
from mmref.maintain.testbed.server import ROOT, SMOLVLM, SMOLVLM2

SIDES = ("vLLM", "mmref")
START = Row("Start to ready, second launch", "s", "time", 4, 10)
MEMORY = Row("Peak memory of all processes", "MiB", "share", 1 / 2, 1 / 3)
SHORT = replace(c.PHOTO, output_tokens=32)
TEN, LONG = replace(c.PHOTO, images=10), replace(c.PHOTO, images=0, prompt_tokens=7400)

# A row, its number of rounds, and what gives one round's figures from a session and a seed.
TUNED = [
    (Row("First token, new image", "ms", "time", 1.5, 2), 5, lambda s, seed: c.first_token_ms(s.new(seed, 1))),
    (Row("First token, known image", "ms", "time", 1.5, 3), 5, lambda s, seed: c.first_token_ms(s.known(seed, 3, 1))),
    (Row("Per token, one stream", "ms", "time", 1.5, 2), 9, lambda s, seed: c.per_token_ms(s.known(seed, 1, 128))),
    (
        Row("Throughput, 8 streams on one image", "tokens/s", "rate", 1.5, 2),
        5,
        lambda s, seed: [c.throughput(s, seed, 8, 128)],
    ),
    (
        Row("Longest pause while a new image is served", "ms", "time", 15, 50),
        3,
        lambda s, seed: [c.longest_pause_ms(s, seed)],
    ),
]
UNTUNED = [
    (
        Row("Throughput, 32 streams on one image", "tokens/s", "rate"),
        3,
        lambda s, seed: [c.throughput(s, seed, 32, 64)],
    ),
    (
        Row("First token, ten images of one tile", "ms"),
        3,
        lambda s, seed: c.first_token_ms(s.new(seed, 1, TEN, c.ONE_TILE)),
    ),
    (
        Row("First token, text that fills 90% of the context", "ms"),
        3,
        lambda s, seed: c.first_token_ms(s.new(seed, 1, LONG)),
    ),
    (
        Row("Per token, sampling with penalties", "ms"),
        3,
        lambda s, seed: c.per_token_ms(s.known(seed, 1, 48, fields=c.PENALTIES)),
    ),
]


def tuned(rig):
    return _smolvlm(rig, "tuned")


def untuned(rig):
    video = replace(SHORT, images=0, video_seconds=4)
    return [
        *_smolvlm(rig, "untuned"),
        *_other(rig, "float32, one tile", lambda: SMOLVLM, SHORT, "--dtype", "float32", fields=c.ONE_TILE),
        *_other(rig, "Qwen-shaped model", _qwen, replace(SHORT, image_sizes=((640, 480),))),
        *_other(rig, "SmolVLM2, 4 s of video", lambda: SMOLVLM2, video, no_peer="vLLM takes no video for SmolVLM2."),
    ]


def _in_turns(servers, name, rounds, measure):
    """Each server's figures. They take turns, since a shared machine's speed drifts by a tenth within minutes."""
    figures = [[] for _ in servers]
    for number in range(rounds):
        for server, own in zip(servers, figures, strict=True):
            settle()
            own += measure(c.Session(server), f"{name} {number}")
    return figures


def _filled(row, ours, base=()):
    return replace(row, ours=ours, base=list(base))


def _smolvlm(rig, section):
    """One launch of each server serves both sections, if both were asked for."""
    if section in rig.done:
        return rig.done[section]
    tunes = "tuned" in rig.sections
    launches = [lambda: rig.mmref(SMOLVLM, "--kv-cache-tokens", KV_TOKENS), lambda: rig.vllm(SMOLVLM)]
    with ExitStack() as running:
        servers = []
        for launch in launches[: 1 + rig.with_peer]:
            if tunes and rig.wants(START.name):  # the first launch fills the caches
                with launch():
                    pass
            servers.append(server := running.enter_context(launch()))
            with watching_memory(server, every=0.1):
                (session := c.Session(server)).warm_up()
                c.throughput(session, "warm-up", 8, 16)
        for peer in servers[1:]:
            held = int(re.search(r"KV cache size: ([\d,]+) tokens", peer.log)[1].replace(",", ""))
            assert held == KV_TOKENS, f"vLLM holds {held} tokens of KV, and mmref {KV_TOKENS}"

        def measured(cases):
            return [_filled(row, *_in_turns(servers, row.name, *how)) for row, *how in cases if rig.wants(row.name)]

        if tunes:
            rig.done["tuned"] = measured(TUNED)
            for server in servers:
                with watching_memory(server, every=0.1):
                    c.Session(server).new("memory", 1)
            last = [
                _filled(START, *([server.seconds_to_ready] for server in servers)),
                _filled(MEMORY, *([server.peak / 2**20] for server in servers)),
            ]
            rig.done["tuned"] += [row for row in last if rig.wants(row.name)]
        if "untuned" in rig.sections:
            rig.done["untuned"] = measured(UNTUNED)
    return rig.done[section]


def _other(rig, name, model, workload, *flags, fields=None, no_peer=""):
    rows = {f"First token, {name}": c.first_token_ms, f"Per token, {name}": c.per_token_ms}
    if not rig.wants(*rows):
        return []
    with ExitStack() as running:
        servers = [running.enter_context(rig.mmref(model(), *flags))]
        if rig.with_peer and not no_peer:  # this start is not timed, and profiling only sizes a pool that is fixed here
            servers.append(running.enter_context(rig.vllm(model(), *flags, "--skip-mm-profiling")))
        samples = _in_turns(servers, name, 6, lambda session, seed: session.new(seed, 1, workload, fields))
    # The first round only warms them up.
    return [
        _filled(Row(row, "ms", note=no_peer), *(figure(own[1:]) for own in samples)) for row, figure in rows.items()
    ]


def _qwen():
    """Written by another process, because PSS would split the pages of torch between this one and the server."""
    if not ((folder := HOME / "bench" / "qwen-shaped") / "preprocessor_config.json").exists():
        subprocess.run([sys.executable, "-m", "mmref.maintain.benchmarks.qwen_shaped", folder], cwd=ROOT, check=True)
    return str(folder)
