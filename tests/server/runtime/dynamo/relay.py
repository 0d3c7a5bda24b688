"""Holds a network namespace open, and lets a test outside it reach one of its loopback ports by a Unix socket."""

import asyncio
import sys
from contextlib import closing, suppress


async def copy(reader, writer):
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def main(path, port):
    async def relay(reader, writer):
        with closing(writer), suppress(ConnectionError):
            answers, requests = await asyncio.open_connection("127.0.0.1", int(port))
            await asyncio.gather(copy(reader, requests), copy(answers, writer))

    async with await asyncio.start_unix_server(relay, path):
        print("listening", flush=True)
        await asyncio.to_thread(sys.stdin.read)  # until the test closes the pipe, or dies


asyncio.run(main(*sys.argv[1:]))
