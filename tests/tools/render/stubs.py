"""Runs a rendered script under real bash, with stand-ins for the engines, Slurm, Docker and curl."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

import psutil

# A server leaves its environment and arguments in a file, starts a child that it never stops, and stays.
SERVER = """
sleep 600 &
{ env -0; printf '%s\\0' "CHILD=$!" "SERVER=$$" --- "${0##*/}" "$@"; } >"$STUBS/$$.part"
mv "$STUBS/$$.part" "$STUBS/$$.started"
exec sleep 600
"""
# SGLang's router is healthy while it has no worker. Only /readiness waits for one.
# Dynamo's frontend can list a model for which it has no chat route yet.
CURL = """
echo "${*: -1}" >>"$STUBS/probed"
[[ ${*: -1} != */readiness || ! -e $STUBS/unregistered ]] || exit 22
[[ ${*: -1} != */chat/completions || ! -e $STUBS/unregistered ]] || exec echo 404
[[ ! -e $STUBS/loading ]] && echo '{"data": [{"id": "m"}]}'
"""
PROGRAMS = {
    **dict.fromkeys(["vllm", "vllm-router", "sglang", "trtllm-serve", "etcd", "mmref", "docker"], SERVER),
    "python": f'[[ $1 != -c ]] || exec "{sys.executable}" "$@"{SERVER}',  # the event broker is the real one
    "trtllm-llmapi-launch": 'exec "$@"',
    "scontrol": 'printf "%s\\n" ${3//,/ }',
    "srun": 'while [[ $1 == --* ]]; do export SRUN+="$1 "; shift; done; exec "$@"',
    "curl": CURL,
}


@dataclass
class Started:
    argv: list[str]
    env: dict[str, str]

    def after(self, flag):
        """The value that an argparse parser would take: the last one."""
        return self.argv[len(self.argv) - self.argv[::-1].index(flag)]

    @property
    def pids(self):
        return int(self.env["SERVER"]), int(self.env["CHILD"])

    @property
    def node(self):
        return self.env["SRUN"].partition("--nodelist=")[2].split()[0]


def until(condition, what):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return result


def running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Host:
    def __init__(self, folder):
        self.folder = folder
        (folder / "bin").mkdir()
        for name, body in PROGRAMS.items():
            (folder / "bin" / name).write_text(f"#!/bin/bash\n{body}\n")
            (folder / "bin" / name).chmod(0o755)

    def started(self, count):
        """In the order in which they started, once there are that many. Process ids wrap around."""
        until(lambda: len(list(self.folder.glob("*.started"))) >= count, f"{count} servers")
        found = []
        for record in sorted(self.folder.glob("*.started"), key=lambda path: (int(path.stem) - self.pid) % 2**32):
            env, argv = (part.split("\0") for part in record.read_text().removesuffix("\0").split("\0---\0", 1))
            found.append(Started(argv, dict(item.split("=", 1) for item in env)))
        assert len(found) == count
        return found

    @property
    def output(self):
        return (self.folder / "output").read_text()

    @contextmanager
    def run(self, script, *arguments, **env):
        """`script` is a path or a text."""
        if isinstance(script, str):
            (self.folder / "launch.sh").write_text(script)
            script = self.folder / "launch.sh"
        folder = str(self.folder)
        env = {"PATH": f"{folder}/bin:{os.environ['PATH']}", "STUBS": folder, "HOME": folder, "TMPDIR": folder} | env
        with (self.folder / "output").open("w") as output:
            process = subprocess.Popen(
                ["bash", script, *arguments],
                env=env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
                # If pytest runs as a background job, SIGINT is ignored, and bash could not trap it.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self.pid = process.pid
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGTERM)
                process.wait(60)
