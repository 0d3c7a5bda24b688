"""Failures that leave a process alive, and shutting down."""

import asyncio
import socket
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch

from mmref.errors import WorkerLost
from mmref.maintain.testbed.server import wait_until
from mmref.server import messages as m
from mmref.server.frontend.router import Router
from tests.support.threaded import ThreadedServer


def refuse(*_):
    raise RuntimeError("CUDA error: an illegal memory access was encountered\nMore advice")


@pytest.mark.parametrize("fault", ["a sticky device error", "a crash of the engine's loop"])
def test_a_worker_that_can_serve_no_more_is_restarted(fault, tiny, monkeypatch):
    with ThreadedServer(tiny("llava")) as server:
        expected, worker = server.tokens(["Hi"]), server.worker("P")
        if fault == "a sticky device error":
            monkeypatch.setattr(worker.engine.runner, "forward", refuse)
            monkeypatch.setattr(torch.cpu, "synchronize", refuse)
        else:
            monkeypatch.setattr(worker.engine.scheduler, "complete", refuse)
        assert server.post(["Hi"]).status_code in (500, 502)
        wait_until(lambda: worker.compute.failure, 10)
        monkeypatch.undo()
        wait_until(lambda: [(each["restarts"], each["ready"]) for each in server.get("/workers")] == [(1, True)])
        assert server.tokens(["Hi"]) == expected


def test_the_server_ends_with_its_supervisors_error(tiny):
    async def watch():
        raise ZeroDivisionError

    async def run(deployment):
        deployment.supervisor.watch = watch
        async with deployment.running():
            await asyncio.sleep(30)

    with pytest.raises(ZeroDivisionError):
        asyncio.run(run(ThreadedServer(tiny("llava")).deployment))


def test_clients_that_stop_reading_or_sending_do_not_hold_up_a_shutdown(tiny, monkeypatch):
    monkeypatch.setattr("mmref.server.runtime.local.server.LINGER_SECONDS", 0.2)
    server = ThreadedServer(tiny("llava"))
    server.deployment.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    long = {"stream": True, "n": 8, "max_tokens": 150, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
    with server:
        stalled = [server.raw_post(["Hi"], **long), server.raw_post(["Hi"], length=10**6)]
        wait_until(lambda: server.metrics().get(("mmref_requests_total", "200")))
    assert server.stopped
    for connection in stalled:
        connection.close()


def test_an_answer_that_has_finished_is_not_retried():
    async def call(_):
        calls.append(_)
        yield m.Token(5, finish_reason="length")
        raise WorkerLost("lost before it could end the call")

    async def run():
        workers = [SimpleNamespace(stages="EPD", load=0, info=SimpleNamespace(context_length=9), call=call)] * 2
        with suppress(WorkerLost):
            async for reply in Router(workers, lambda _: True).generate("Hi", [], m.Sampling(max_tokens=1), False):
                tokens.append(reply.id)

    calls, tokens = [], []
    asyncio.run(run())
    assert (tokens, len(calls)) == ([5], 1)
