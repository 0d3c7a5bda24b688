"""Seeded, mixed traffic on 2E/2P/2D while workers are killed and frozen and clients hang up."""

import os
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest

from mmref.limits import MIB
from mmref.maintain.testbed.media import Clip, blotches, saved
from mmref.maintain.testbed.server import Server

STALL_SECONDS = 5
TOKENS = 16
FLAGS = ["--device", "cpu", "--dtype", "float32", "--encoder-cache-mib", 1, "--kv-cache-tokens", 1024]


def conversation(number):
    kinds = [
        lambda: [blotches(number), f"What is {number}?"],
        lambda: [f"Only text, {number}."],
        lambda: [blotches(number % 5), " and ", blotches(number, (60, 140))],
        lambda: [Clip([blotches(number + frame) for frame in range(2)]), "What happens?"],
    ]
    return kinds[number % len(kinds)]()


def cause_trouble(server, done, pause, most, faults):
    rng = random.Random(1)
    while faults.total() < most and not done.wait(pause * rng.uniform(0.5, 1.5)):
        fault = ["kill", "stutter", "freeze"][faults.total() % 3]
        pid = rng.choice([worker["pid"] for worker in server.get("/workers") if worker["ready"]] or [None])
        faults[fault] += 1
        with suppress(ProcessLookupError, TypeError):
            os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
            if fault == "stutter":
                time.sleep(0.5)
                os.kill(pid, signal.SIGCONT)


def memory(server):
    pids = [server.process.pid, *(worker["pid"] for worker in server.get("/workers"))]
    return [psutil.Process(pid).memory_full_info().uss for pid in pids]


def recovered(server):
    deadline = time.monotonic() + 300
    while not all(worker["ready"] for worker in server.get("/workers")):
        assert time.monotonic() < deadline
        time.sleep(0.2)
    server.wait_until_idle()


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("requests", "pause", "most"), [(160, 0.3, 3), pytest.param(2000, 6, 999, marks=pytest.mark.slow)]
)
def test_soak(requests, pause, most, tiny, oracle):
    talks = [conversation(number) for number in range(requests // 10)]
    expected = [oracle("qwen2_5_vl").expect(talk, max_tokens=TOKENS) for talk in talks]

    def send(seed):
        rng = random.Random(seed)
        number, kind = rng.randrange(len(talks)), rng.choices(["good", "damaged", "hang up"], [8, 1, 1])[0]
        if kind == "hang up":
            with server.raw_post(talks[number], stream=True, max_tokens=200, ignore_eos=True):
                time.sleep(rng.random() * 0.1)
            return kind
        talk = talks[number] if kind == "good" else [saved(blotches(seed), "JPEG")[:-300]]
        response = server.post(talk, max_tokens=TOKENS)
        if response.status_code in (502, 503, 504):
            assert "worker" in response.json()["error"]["message"]
            time.sleep(1)  # as a client would, rather than using up the run while a stage is down
            return "worker lost"
        if kind == "good":
            expected[number].check(response.raise_for_status().json())
        else:
            assert response.status_code == 400
        return kind

    with Server.serve(tiny("qwen2_5_vl"), *FLAGS, "--stall-timeout", STALL_SECONDS, pattern="2E/2P/2D") as server:
        done, faults = threading.Event(), Counter()
        with ThreadPoolExecutor(9) as pool:
            list(pool.map(send, range(requests, requests + 24)))
            before, trouble = memory(server), pool.submit(cause_trouble, server, done, pause, most, faults)
            try:
                outcomes = Counter(pool.map(send, range(requests)))
            finally:
                done.set()
            trouble.result()
            time.sleep(STALL_SECONDS + 1)  # until the last freeze is noticed
        recovered(server)
        print(outcomes, faults, [(after - then) // MIB for after, then in zip(memory(server), before, strict=True)])
        assert faults["kill"] and outcomes["good"] > requests / 2
        assert all(after < then + 96 * MIB for after, then in zip(memory(server), before, strict=True))


@pytest.mark.slow
def test_memory_levels_off_over_two_thousand_distinct_images(tiny):
    def send(seed):
        server.ask([blotches(seed, (150 + seed % 50, 100 + seed % 70)), "What?"], max_tokens=2)

    with Server.serve(tiny("qwen2_5_vl"), *FLAGS, pattern="E/P/D") as server, ThreadPoolExecutor(8) as pool:
        list(pool.map(send, range(500)))
        before = memory(server)
        list(pool.map(send, range(500, 2000)))
        server.wait_until_idle()
        assert (
            server.metrics()["mmref_embeddings_bytes_received_total"]
            > 10 * MIB
            >= 10 * server.metrics()["mmref_encoder_cache_bytes"]
        )
        assert all(after < then + 16 * MIB for after, then in zip(memory(server), before, strict=True))
