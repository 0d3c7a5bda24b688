"""What is particular to NIXL. `test_transports.py` holds it to the rules that all transports share."""

import os
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psutil
import pytest
import torch

from mmref.errors import RequestError
from mmref.maintain.benchmarks.owner import nixl_on_loopback, owner
from mmref.maintain.testbed.server import wait_until


def test_a_slot_is_used_again():
    transport = nixl_on_loopback()
    for size in (100_000, 120_000, 70_000):
        transport.release(transport.offer({"x": torch.ones(size, dtype=torch.uint8)}))
    assert [len(slot.data) for slots in transport.free.values() for slot in slots] == [1 << 17]


def test_a_read_that_overlaps_the_end_of_its_offer_never_gives_other_data():
    giver, taker, done = nixl_on_loopback(), nixl_on_loopback(), threading.Event()
    latest, outcomes = [], set()

    def churn():
        for number in range(1 << 30):
            latest[:] = [(number, handle := giver.offer({"x": torch.full((1 << 18,), number)}))]
            stop = done.wait(number % 20 / 1000)
            giver.release(handle)
            if stop:
                return

    def read():
        number, handle = latest[0]
        try:
            assert (taker.fetch(handle)["x"] == number).all()
            outcomes.add(number)
        except RequestError:
            outcomes.add("ended")
        return "ended" in outcomes and len(outcomes) > 10

    (thread := threading.Thread(target=churn)).start()
    try:
        wait_until(lambda: latest and read())
    finally:
        done.set()
        thread.join()


@pytest.mark.slow
def test_a_frozen_owner_and_a_dead_one_are_errors():
    taker = nixl_on_loopback(timeout_seconds=3)
    with owner("nixl") as (process, offer):
        expected = taker.fetch(handle := offer(1000))
        process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)
        with pytest.raises(RequestError, match="did not deliver") as frozen:
            taker.fetch(handle)
        process.send_signal(signal.SIGCONT)
        torch.testing.assert_close(taker.fetch(handle), expected)
    for _ in range(2):  # the second has to connect afresh
        with pytest.raises(RequestError) as dead:
            taker.fetch(handle)
    assert (frozen.value.status, dead.value.status) == (504, 502)
    assert not taker.reads


def test_reads_resume_after_the_connection_to_a_living_owner_breaks():
    taker = nixl_on_loopback()
    with owner("nixl") as (process, offer), ThreadPoolExecutor(4) as threads:
        expected = taker.fetch(handle := offer(1 << 20))

        for _ in range(5):
            theirs = {each.laddr for each in psutil.Process(process.pid).net_connections()}
            ours = [each for each in psutil.Process().net_connections() if each.raddr in theirs]
            assert ours
            for each in ours:
                with suppress(OSError), socket.fromfd(each.fd, each.family, each.type) as connection:
                    connection.shutdown(socket.SHUT_RDWR)
            for fetched in threads.map(taker.fetch, [handle] * 8):
                assert torch.equal(fetched["x"], expected["x"])
