"""A worker process, as the supervisor starts it: `python -m mmref.server.runtime.local.worker NAME SOCKET`."""

import asyncio
import ctypes
import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import AsyncGenerator

import uvloop

from mmref.errors import UserError
from mmref.server import messages as m
from mmref.server.frontend.route import Peer
from mmref.server.runtime.local.wire import answer_calls

PR_SET_PDEATHSIG = 1  # have the kernel send a signal when the parent dies


class CallHandler:
    worker: Peer

    def handle(self, call: m.Call) -> AsyncGenerator[m.Reply]:
        return self._start(call) if isinstance(call, m.Start) else self.worker.call(call)

    async def _start(self, call: m.Start) -> AsyncGenerator[m.Reply]:
        # In a thread, so that the process still exits at once if the supervisor dies meanwhile.
        yield await asyncio.to_thread(self._load, call)

    def _load(self, call: m.Start) -> m.ModelInfo:
        gc.disable()  # importing transformers makes a million objects that never die, and would be scanned many times
        from mmref.server.worker.build import build_worker

        try:
            worker = self.worker = build_worker(call.settings, call.index)
        except UserError:
            raise
        except Exception as error:
            logging.debug("loading failed", exc_info=True)
            raise UserError(f"cannot load {call.settings.model}: {' '.join(str(error).split())}") from error
        gc.freeze()
        gc.enable()
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # glibc keeps what packing the weights has freed
            trim(0)
        return worker.info


async def main(name: str, descriptor: str) -> None:
    if sys.platform == "linux":  # a frozen worker would not notice that its socket has closed
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    logging.basicConfig(format=f"mmref worker {name}: %(message)s")
    reader, writer = await asyncio.open_connection(sock=socket.socket(fileno=int(descriptor)), limit=1 << 22)
    await answer_calls(reader, writer, CallHandler().handle)
    os._exit(0)  # a model may be mid-step, and nothing here needs tidying


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
