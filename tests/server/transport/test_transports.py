import asyncio
import os
import subprocess
import sys

import msgspec
import pytest
import torch

from mmref.errors import RequestError
from mmref.maintain.benchmarks.owner import TRANSPORTS
from mmref.server.transport import Transports

TENSORS = {
    "rows": torch.arange(24).view(4, 6).bfloat16().T,
    "grid": torch.tensor([[1, 2, 3]]),
    "flag": torch.tensor(True),
    "count": torch.tensor(7),
    "none": torch.empty(0, 3),
}


async def settled(transports):
    while transports.open:  # noqa: ASYNC110
        await asyncio.sleep(0.001)


@pytest.mark.parametrize("name", ["in-process", *TRANSPORTS])
def test_fetched_tensors_are_equal_and_outlive_the_offer(name):
    between_processes = name in TRANSPORTS
    transports, receiver = [Transports(TRANSPORTS[name]()) for _ in "ab"] if between_processes else [Transports()] * 2

    async def run():
        async with transports.offer(TENSORS, between_processes) as handle:
            assert transports.open == 1
            assert handle.transport == name
            fetched = await receiver.fetch(handle)
        await settled(transports)
        async with transports.offer({"other": torch.ones(999)}, between_processes):  # takes over the old path or slot
            with pytest.raises(RequestError) as error:
                await receiver.fetch(handle)
        assert error.value.status == 502
        torch.testing.assert_close(fetched, TENSORS)

    asyncio.run(run())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_another_process_of_this_user_reads_the_memory_and_nobody_else_may():
    transport = Transports().between_processes
    handle = transport.offer({"x": torch.tensor(list(b"hello"), dtype=torch.uint8)})
    path, offset = handle.address[36:], handle.layout[0][3]
    assert subprocess.check_output(["cat", path])[offset:] == b"hello"
    assert os.stat(path).st_mode & 0o077 == 0  # noqa: PTH116
    assert len(msgspec.msgpack.encode(handle)) < 200
    transport.release(handle)


@pytest.mark.parametrize("name", TRANSPORTS)
def test_an_offer_that_is_cancelled_while_it_is_written_is_released(name):
    transports = Transports(TRANSPORTS[name]())

    async def run():
        async def offer():
            async with transports.offer({"x": torch.ones(1 << 22)}, True):
                await asyncio.sleep(60)

        task = asyncio.create_task(offer())
        await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait_for(settled(transports), 30)
        assert transports.between_processes.offers == {}

    asyncio.run(run())
