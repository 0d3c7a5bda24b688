"""mmref against vLLM: the cases that have requirements, and some that have none."""

import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import TypeVar

from msgspec.structs import replace

from mmref.maintain.benchmarks import cases as c
from mmref.maintain.benchmarks.figures import Row
from mmref.maintain.benchmarks.servers import HOME, KV_TOKENS, Rig, WatchedServer, settle, watching_memory
from mmref.maintain.testbed.server import ROOT, SMOLVLM, SMOLVLM2
from mmref.tools.bench.workload import Workload

T = TypeVar("T")
Launch = Callable[[], AbstractContextManager[WatchedServer]]
# A row, its number of rounds, and what gives one round's figures from a caller and a seed.
Case = tuple[Row, int, Callable[[c.Caller, str], list[float]]]

SIDES = ("vLLM", "mmref")
START = Row("Start to ready, second launch", "s", "time", 4, 10)
MEMORY = Row("Peak memory of all processes", "MiB", "share", 1 / 2, 1 / 3)
SHORT = replace(c.PHOTO, output_tokens=32)
TEN, LONG = replace(c.PHOTO, images=10), replace(c.PHOTO, images=0, prompt_tokens=7400)

TUNED: list[Case] = [
    (Row("TTFT, new image", "ms", "time", 1.5, 2), 5, lambda s, seed: c.ttft_ms(s.new(seed, 1))),
    (Row("TTFT, known image", "ms", "time", 1.5, 3), 5, lambda s, seed: c.ttft_ms(s.known(seed, 3, 1))),
    (Row("TPOT, one stream", "ms", "time", 1.5, 2), 9, lambda s, seed: c.tpot_ms(s.known(seed, 1, 128))),
    (
        Row("Throughput, 8 streams on one image", "tokens/s", "rate", 1.5, 2),
        5,
        lambda s, seed: [c.throughput(s, seed, 8, 128)],
    ),
    (
        Row("Longest ITL while a new image is served", "ms", "time", 15, 50),
        3,
        lambda s, seed: [c.longest_itl_ms(s, seed)],
    ),
]
UNTUNED: list[Case] = [
    (
        Row("Throughput, 32 streams on one image", "tokens/s", "rate"),
        3,
        lambda s, seed: [c.throughput(s, seed, 32, 64)],
    ),
    (
        Row("TTFT, ten images of one tile", "ms"),
        3,
        lambda s, seed: c.ttft_ms(s.new(seed, 1, TEN, c.ONE_TILE)),
    ),
    (
        Row("TTFT, text that fills 90% of the context", "ms"),
        3,
        lambda s, seed: c.ttft_ms(s.new(seed, 1, LONG)),
    ),
    (
        Row("TPOT, sampling with penalties", "ms"),
        3,
        lambda s, seed: c.tpot_ms(s.known(seed, 1, 48, fields=c.PENALTIES)),
    ),
]


def tuned(rig: Rig) -> list[Row]:
    return _smolvlm(rig, "tuned")


def untuned(rig: Rig) -> list[Row]:
    video = replace(SHORT, images=0, video_seconds=4)
    return [
        *_smolvlm(rig, "untuned"),
        *_other(rig, "float32, one tile", lambda: SMOLVLM, SHORT, "--dtype", "float32", fields=c.ONE_TILE),
        *_other(rig, "Qwen-shaped model", _qwen, replace(SHORT, image_sizes=((640, 480),))),
        *_other(rig, "SmolVLM2, 4 s of video", lambda: SMOLVLM2, video, no_peer="vLLM takes no video for SmolVLM2."),
    ]


def _in_turns(
    servers: list[WatchedServer], name: str, rounds: int, measure: Callable[[c.Caller, str], list[T]]
) -> list[list[T]]:
    """Each server's figures. They take turns, since a shared machine's speed drifts by a tenth within minutes."""
    figures: list[list[T]] = [[] for _ in servers]
    for number in range(rounds):
        for server, own in zip(servers, figures, strict=True):
            settle()
            own += measure(c.Caller(server), f"{name} {number}")
    return figures


def _filled(row: Row, ours: list[float], base: Sequence[float] = ()) -> Row:
    return replace(row, ours=ours, base=list(base))


def _smolvlm(rig: Rig, section: str) -> list[Row]:
    """One launch of each server serves both sections, if both were asked for."""
    if section in rig.done:
        return rig.done[section]
    tunes = "tuned" in rig.sections
    launches: list[Launch] = [lambda: rig.mmref(SMOLVLM, "--kv-cache-tokens", KV_TOKENS), lambda: rig.vllm(SMOLVLM)]
    with ExitStack() as running:
        servers = []
        for launch in launches[: 1 + rig.with_peer]:
            if tunes and rig.wants(START.name):  # the first launch fills the caches
                with launch():
                    pass
            servers.append(server := running.enter_context(launch()))
            with watching_memory(server, every=0.1):
                (caller := c.Caller(server)).warm_up()
                c.throughput(caller, "warm-up", 8, 16)
        for peer in servers[1:]:
            held = int(re.findall(r"KV cache size: ([\d,]+) tokens", peer.log)[0].replace(",", ""))
            assert held == KV_TOKENS, f"vLLM holds {held} tokens of KV, and mmref {KV_TOKENS}"

        def measured(cases: list[Case]) -> list[Row]:
            return [
                _filled(row, *_in_turns(servers, row.name, rounds, measure))
                for row, rounds, measure in cases
                if rig.wants(row.name)
            ]

        if tunes:
            rig.done["tuned"] = measured(TUNED)
            for server in servers:
                with watching_memory(server, every=0.1):
                    c.Caller(server).new("memory", 1)
            last = [
                _filled(START, *([server.seconds_to_ready] for server in servers)),
                _filled(MEMORY, *([server.peak_bytes / 2**20] for server in servers)),
            ]
            rig.done["tuned"] += [row for row in last if rig.wants(row.name)]
        if "untuned" in rig.sections:
            rig.done["untuned"] = measured(UNTUNED)
    return rig.done[section]


def _other(
    rig: Rig,
    name: str,
    model: Callable[[], str],
    workload: Workload,
    *flags: str,
    fields: c.Fields = None,
    no_peer: str = "",
) -> list[Row]:
    rows = {f"TTFT, {name}": c.ttft_ms, f"TPOT, {name}": c.tpot_ms}
    if not rig.wants(*rows):
        return []
    with ExitStack() as running:
        servers = [running.enter_context(rig.mmref(model(), *flags))]
        if rig.with_peer and not no_peer:  # this start is not timed, and profiling only sizes a pool that is fixed here
            servers.append(running.enter_context(rig.vllm(model(), *flags, "--skip-mm-profiling")))
        samples = _in_turns(servers, name, 6, lambda caller, seed: caller.new(seed, 1, workload, fields))
    # The first round only warms them up.
    return [
        _filled(Row(row, "ms", note=no_peer), *(figure(own[1:]) for own in samples)) for row, figure in rows.items()
    ]


def _qwen() -> str:
    """Written by another process, because PSS would split the pages of torch between this one and the server."""
    if not ((folder := HOME / "bench" / "qwen-shaped") / "preprocessor_config.json").exists():
        subprocess.run([sys.executable, "-m", "mmref.maintain.benchmarks.qwen_shaped", folder], cwd=ROOT, check=True)
    return str(folder)
