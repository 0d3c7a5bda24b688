"""Runs a command, and ends all that it started as soon as standard input closes.

The sweep holds the other end of that pipe. The kernel closes it however the sweep ends, even by SIGKILL.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import psutil

PR_SET_CHILD_SUBREAPER = 36  # orphans of the command become this process's children, and so can still be found
STOP_SECONDS = 30


def guard(command: list[str]) -> int:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1)
    done = threading.Event()
    # A script cannot trap a signal that it inherits as ignored, as under nohup. A handler is not inherited.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda *_: done.set())
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def watch_the_pipe() -> None:
        os.read(0, 1)
        done.set()

    threading.Thread(target=watch_the_pipe, daemon=True).start()
    while process.poll() is None and not done.wait(0.1):
        pass

    started = psutil.Process().children(recursive=True)
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_SECONDS)
    for each in (left := {*started, *psutil.Process().children(recursive=True)}):
        with suppress(psutil.NoSuchProcess):
            each.kill()
    psutil.wait_procs(left, STOP_SECONDS)  # the next layout needs their GPU memory and ports
    return process.returncode or 0


if __name__ == "__main__":
    sys.exit(guard(sys.argv[1:]))
