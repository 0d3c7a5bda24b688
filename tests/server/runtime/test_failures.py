"""The failure contract, against real processes that are killed and frozen."""

import json
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from mmref.maintain.testbed.media import blotches, image_part, saved, turns
from mmref.maintain.testbed.server import CHECKED, Server, at_once, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

TALK = [blotches(1), "What is this?"]
STALL_SECONDS = 6
LONG = {"max_tokens": 1500, "ignore_eos": True}


def pids(server):
    return {worker["name"]: worker["pid"] for worker in server.get("/workers")}


def open_transfers(pid):
    links = [os.path.realpath(path) for path in Path(f"/proc/{pid}/fd").iterdir()]
    return sum("mmref-transfer" in link for link in links)


@contextmanager
def frozen(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        if psutil.pid_exists(pid):
            os.kill(pid, signal.SIGCONT)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def streaming(server, **fields):
    """Yields an iterator of the stream's events."""
    body = {"messages": turns(TALK), "stream": True} | CHECKED | fields
    with server.http.stream("POST", "/v1/chat/completions", json=body) as response:
        assert response.status_code == 200
        yield (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))


@pytest.fixture(scope="module")
def running(tiny):
    flags = ["--device", "cpu", "--stall-timeout", STALL_SECONDS, "--max-requests", 32, "--kv-cache-tokens", 2048]
    server = Server.serve(tiny("idefics3"), *flags, "--allowed-media-host", "127.0.0.1", pattern="E/P/D")
    server.first_health = wait_until(server.health)
    with server:
        yield server


@pytest.fixture
def server(running, oracle):
    """Whatever a test did, the server must come back, hold nothing, and answer rightly."""
    yield running
    running.wait_until_ready().wait_until_idle()
    wait_until(lambda: not any(map(open_transfers, pids(running).values())), 10)
    oracle("idefics3").expect(TALK).check(running.ask(TALK))


def test_health_is_503_while_starting(server):
    assert server.first_health == 503


def test_a_burst_gets_answers_or_429(server, oracle):
    expected = oracle("idefics3").expect(TALK)
    responses = at_once(lambda _: server.post(TALK), range(200))
    assert {response.status_code for response in responses} <= {200, 429}
    answered = [expected.check(response.json()) for response in responses if response.status_code == 200]
    assert len(answered) >= 32


def test_a_full_server_refuses_at_once_and_says_when_to_retry(server):
    with frozen(pids(server)["D0"]), server.raw_post(TALK, n=32):
        wait_until(lambda: open_transfers(pids(server)["P0"]))
        response = server.post(TALK)
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")


def test_a_tiny_pool_under_load_with_a_slow_decoder_loses_no_kv(server, oracle):
    talks = [[blotches(seed, (100, 100)), "Go"] for seed in range(100, 130)]  # more than either pool holds
    with ThreadPoolExecutor(len(talks)) as pool:
        with frozen(pids(server)["D0"]):
            answers = [pool.submit(server.ask, talk) for talk in talks]
            wait_until(lambda: open_transfers(pids(server)["P0"]) >= 12)
        for talk, answer in zip(talks, answers, strict=True):
            oracle("idefics3").expect(talk).check(answer.result())


@pytest.mark.parametrize("stage", ["upload", "fetch", "encode", "prefill", "transfer", "decode"])
def test_hanging_up_at_any_stage_leaves_nothing_behind(server, host, stage):
    workers, before, release = pids(server), server.metrics(), threading.Event()
    if stage == "upload":
        with server.raw_post(TALK, length=10**6):
            wait_until(lambda: server.metrics()["mmref_requests_in_flight"])
    elif stage == "fetch":
        host.answers["/slow"] = lambda _: release.wait(60)
        with server.raw_post([image_part(f"{host.url}/slow")]):
            wait_until(lambda: host.seen)
            server.ask(TALK)  # a slow host holds up nobody else
    elif stage == "encode":
        with server.raw_post([blotches(seed, (100, 100)) for seed in range(200, 216)], **LONG):
            wait_until(lambda: server.metrics()["mmref_encodes_total"] > before["mmref_encodes_total"])
    elif stage == "prefill":
        with server.raw_post(["a b " * 400], **LONG):
            wait_until(lambda: server.metrics()["mmref_kv_pages_in_use"])
    elif stage == "transfer":
        with frozen(workers["D0"]):
            with server.raw_post(TALK, **LONG):
                wait_until(lambda: open_transfers(workers["P0"]))
            wait_until(lambda: not open_transfers(workers["P0"]))
    else:
        with streaming(server, **LONG) as events:
            next(events), next(events)
    server.wait_until_idle()
    release.set()
    after = server.metrics()
    assert after["mmref_requests_total", "499"] == before.get(("mmref_requests_total", "499"), 0) + 1
    assert after["mmref_decode_tokens_total"] - before["mmref_decode_tokens_total"] < LONG["max_tokens"] - 1


def test_a_client_that_does_not_read_holds_up_nobody(server):
    with server.raw_post(TALK, stream=True, n=4, max_tokens=400, ignore_eos=True, logprobs=True, top_logprobs=20):
        server.ask(TALK)
        server.wait_until_idle()  # its answer is finished, and its pages are free, with not a byte read


@pytest.mark.parametrize("name", ["E0", "P0", "D0"])
def test_a_killed_worker_is_a_502_and_is_replaced(server, name):
    before = pids(server)
    with ThreadPoolExecutor() as pool, frozen(before[name]):
        response = pool.submit(server.post, [blotches(300), "New"])
        holding = (
            (lambda: open_transfers(before["P0"]))
            if name == "D0"
            else lambda: server.metrics()["mmref_requests_in_flight"]
        )
        wait_until(holding)
        os.kill(before[name], signal.SIGKILL)
    assert response.result().status_code == 502
    assert f"worker {name} stopped" in response.result().json()["error"]["message"]
    assert server.health() == server.post(TALK).status_code == 503
    assert name != "E0" or server.ask(["Text needs no encoder"])
    server.wait_until_ready()
    assert [each for each, pid in pids(server).items() if pid != before[each]] == [name]


def test_frozen_workers_are_a_504_and_are_replaced(server):
    before = pids(server)
    with streaming(server, **LONG) as events, ThreadPoolExecutor() as pool:
        next(events), next(events)
        with frozen(before["D0"]), frozen(before["E0"]):
            encoding = pool.submit(server.refusal, [blotches(301), "New"], status=504)
            transferring = pool.submit(server.refusal, ["Text"], status=504, ignore_eos=True)
            wait_until(lambda: open_transfers(before["P0"]))
            assert "D0 made no progress" in list(events)[-1]["error"]["message"]
            assert "E0 made no progress" in encoding.result()
            assert "D0 made no progress" in transferring.result()
    server.wait_until_ready()
    with frozen(before["P0"]):
        assert "P0 made no progress" in server.refusal(TALK, status=504)


def test_logs_hold_no_prompts_or_media(server, host):
    host.answers["/private-address"] = saved(blotches(1))[:-200]
    server.ask(["private words"])
    server.refusal([image_part(f"{host.url}/private-address"), "private words"])
    assert "private" not in server.log
    assert "base64" not in server.log


def test_replicas_take_over_a_stream_then_sigterm_drains(tiny):
    fields = {"max_tokens": 300, "ignore_eos": True, "temperature": 1, "seed": 5, "frequency_penalty": 0.2}
    with Server.serve(tiny("idefics3"), "--device", "cpu", pattern="EP/2D") as server:
        workers, whole = pids(server), server.ask(TALK, **fields)
        decoder = whole["timings"]["timeline"][-1]["worker"]  # the same image goes to it again
        with streaming(server, **fields) as stream:
            events = [next(stream) for _ in range(5)]
            os.kill(workers[decoder], signal.SIGKILL)
            events += stream
        assert [token for event in events for token in event["choices"][0]["token_ids"]] == whole["choices"][0][
            "token_ids"
        ]
        assert events[-1]["timings"]["timeline"][-1]["worker"] != decoder
        assert server.health() == 200

        with streaming(server, **fields) as stream:
            events, workers = [next(stream)], pids(server)
            os.killpg(server.process.pid, signal.SIGTERM)
            events += stream
        assert (
            "".join(event["choices"][0]["delta"]["content"] for event in events)
            == whole["choices"][0]["message"]["content"]
        )
        assert server.process.wait(60) == 0
        assert all(map(gone, workers.values()))


def test_nothing_outlives_a_supervisor_that_is_killed_mid_transfer(tiny):
    with Server.serve(tiny("idefics3"), "--device", "cpu", pattern="EP/D") as server:
        workers = pids(server)
        with frozen(workers["D0"]), server.raw_post(TALK, **LONG):
            wait_until(lambda: open_transfers(workers["EP0"]))
            shared = [os.path.realpath(path) for path in Path(f"/proc/{workers['EP0']}/fd").iterdir()]
            assert any(path.startswith("/memfd:mmref-transfer") for path in shared)  # it dies with its last user
            server.process.kill()
            wait_until(lambda: all(map(gone, workers.values())), 30)
