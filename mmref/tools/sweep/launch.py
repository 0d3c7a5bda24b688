"""Starting a launch script on this host or through Slurm, waiting until it serves, and stopping it."""

import re
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path

POLL_SECONDS = 0.25
LOG_TAIL_BYTES, REASON_LINES = 1 << 20, 8
CAUSE = re.compile(
    r"\w(Error|Exception)\b|\b(error|fatal|panicked)\b|not found|No such file|No module"
    r"|out of memory|must list|^mmref: ",
    re.IGNORECASE,
)
PROGRESS = re.compile(r"^mmref: (starting|loading|worker \S+ loaded)|^\s*(File \"|raise |except )")

# Submits a job, and stands in for it: it lasts as long as the job, and its end cancels the job.
THROUGH_SLURM = """
job=$(sbatch --parsable --output="$2" --open-mode=append "$1") || exit
job=${job%%;*}
listed() { [[ $(squeue --noheader --jobs="$job" --states="$1" --format=%B 2>/dev/null) ]]; }
trap 'scancel "$job"; while listed COMPLETING; do sleep 1; done' EXIT
trap 'exit 130' INT TERM
while listed PENDING,CONFIGURING; do sleep 1; done
node=$(squeue --noheader --jobs="$job" --format=%B)
address=$(scontrol show node "$node" | sed -n 's/.*NodeAddr=\\([^ ]*\\).*/\\1/p')
echo "Slurm started job $job on $node at ${address:-$node}"
while listed RUNNING,SUSPENDED; do sleep 1; done
"""


class LaunchError(Exception):
    """A layout did not start, or did not last. The lines say why."""

    def __init__(self, *lines: str) -> None:
        super().__init__(*lines)
        self.lines = list(lines)


class LayoutLaunch:
    def __init__(self, script: Path, log: Path, env: dict[str, str], slurm: bool) -> None:
        self.script, self.log, self.slurm = script, log, slurm
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        # A job runs on another machine, so it has to listen beyond loopback.
        self.env = env | {"PORT": str(self.port), "LISTEN": "0.0.0.0" if slurm else "127.0.0.1"}
        self.nodes: set[str] = set()

    @contextmanager
    def serving(self, timeout_seconds: float) -> Iterator[str]:
        """Yields the endpoint's address. When the block ends, so has every process of the layout."""
        command = ["-c", THROUGH_SLURM, "bash", self.script, self.log] if self.slurm else [self.script]
        self.log.write_bytes(b"")
        with self.log.open("ab") as log:
            # In a session of its own, so that Ctrl-C reaches only the sweep, which then stops it in order.
            self.guard = subprocess.Popen(
                [sys.executable, "-P", "-m", "mmref.tools.sweep.guard", "bash", *map(str, command)],
                env=self.env,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            yield self._wait_until_ready(timeout_seconds)
        finally:
            self.guard.communicate()

    def check_alive(self) -> None:
        if self.guard.poll() is not None:
            raise LaunchError(*self.causes() or [f"the script ended with status {self.guard.returncode}"])

    def causes(self) -> list[str]:
        """The first lines of the log that name an error, since later ones tend to follow from them. Or its end."""
        lines = [" ".join(line.split())[:400] for line in self._text().splitlines() if line.strip()]
        errors = [line for line in lines if CAUSE.search(line) and not PROGRESS.search(line)]
        errors = list(dict.fromkeys(errors))
        if len(errors) > REASON_LINES:
            errors[REASON_LINES // 2 : -REASON_LINES // 2] = []
        return errors or lines[-REASON_LINES:]

    def _text(self) -> str:
        with self.log.open("rb") as file:
            file.seek(max(0, self.log.stat().st_size - LOG_TAIL_BYTES))
            return re.sub(r"\x1b\[[0-9;]*[A-Za-z]", "", file.read().decode(errors="replace"))

    def _wait_until_ready(self, timeout_seconds: float) -> str:
        host = self._wait_for_node() if self.slurm else "127.0.0.1"
        url, deadline = f"http://{host}:{self.port}", time.monotonic() + timeout_seconds
        # A frontend may list its model before its workers are there. A rendered script waits for both, and says so.
        announces = 'echo "Ready: ' in self.script.read_text(errors="replace")
        while not ("Ready: http" in self._text() if announces else _serves(url)):
            self.check_alive()
            if time.monotonic() > deadline:
                raise LaunchError(f"it was not ready within --start-timeout, {timeout_seconds:g} s", *self.causes())
            time.sleep(POLL_SECONDS)
        return url

    def _wait_for_node(self) -> str:
        """Time in Slurm's queue does not count against the timeout."""
        while not (started := re.search(r"Slurm started job \d+ on (\S+) at (\S+)", self._text())):
            self.check_alive()
            time.sleep(POLL_SECONDS)
        self.nodes = set(started.groups())
        return started[2]


def _serves(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        direct.open(f"{url}/health", timeout=10).close()
        with direct.open(f"{url}/v1/models", timeout=10) as models:
            return b'"id"' in models.read()
    except (OSError, HTTPException):
        return False
