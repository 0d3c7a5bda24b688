"""Each test deployment lives in network namespaces of its own, since Dynamo may bind every interface."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from mmref.maintain.testbed.media import turns
from mmref.maintain.testbed.server import IDLE_GAUGES, ROOT, wait_until

EXAMPLES = ROOT / "examples" / "mmref" / "dynamo"
NEW_NETWORK = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
# No /proc, /dev/shm or System V segment in common with any other process. UCX finds the host's interfaces in /sys.
OWN_MEMORY = [
    *("unshare", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'mount -t tmpfs tmpfs /dev/shm && mount -t sysfs sysfs /sys && exec "$@"', "sh"),
]
CHECKED = {
    "temperature": 0,
    "max_tokens": 8,
    "logprobs": True,
    "top_logprobs": 3,
    "nvext": {"extra_fields": ["completion_token_ids", "engine_data"]},
}


@cache
def obstacle(*command):
    try:
        tried = subprocess.run([*NEW_NETWORK, *command], capture_output=True, text=True)
    except FileNotFoundError as error:
        return str(error)
    return tried.stderr.strip() or "it failed" if tried.returncode else None


def require(*command):
    if not (find_spec("dynamo") and find_spec("nixl")):
        pytest.skip("Dynamo and NIXL are not installed")
    if reason := obstacle(*command):
        pytest.skip(f"cannot make the namespaces: {reason}")


class Program:
    def __init__(self, command, env):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = psutil.Popen(
            list(map(str, command)),
            env=os.environ | {"HF_HUB_OFFLINE": "1", "DYN_SDK_DISABLE_ANSI_LOGGING": "1"} | env,
            cwd=tempfile.gettempdir(),
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
            # A background job inherits an ignored SIGINT, which a script then cannot trap.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 26, 0).decode(errors="replace")

    def wait_for(self, text):
        def logged():
            assert self.process.poll() is None, self.log
            return text in self.log

        wait_until(logged, 300)

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def stop(self):
        """As Ctrl-C does, which must leave nothing behind."""
        children = []
        if self.process.poll() is None:
            children = self.process.children(recursive=True)
            self.signal(signal.SIGINT)
        _, alive = psutil.wait_procs([self.process, *children], timeout=60)
        left = [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
        for each in left:
            each.kill()
        print(self.log)
        self._log.close()
        assert not left


class Host(ExitStack):
    """A network namespace that has only loopback until it is wired up. `http` reaches its port 8000."""

    def __init__(self, beside=None):
        require("ip", "link", "set", "lo", "up")
        super().__init__()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        new = [*beside.enter, "unshare", "--net"] if beside else NEW_NETWORK
        relay = [sys.executable, Path(__file__).with_name("relay.py"), self.folder / "http", "8000"]
        holder = self.enter_context(subprocess.Popen([*new, *relay], stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert holder.stdout.readline()
        self.pid = holder.pid
        self.enter = ["nsenter", f"--target={self.pid}", "--net"]
        self.enter += ["--user", "--preserve-credentials"] if os.geteuid() else []
        self.run("ip", "link", "set", "lo", "up")
        transport = httpx.HTTPTransport(uds=str(self.folder / "http"))
        self.http = self.enter_context(httpx.Client(base_url="http://frontend", transport=transport, timeout=120))

    def run(self, *command):
        done = subprocess.run([*self.enter, *map(str, command)], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def start(self, *command, **env):
        program = Program([*self.enter, *command], {name: str(value) for name, value in env.items()})
        self.callback(program.stop)
        return program

    def metrics(self, address):
        families = text_string_to_metric_families(self.run("curl", "-fsS", "--noproxy", "*", f"{address}/metrics"))
        return {sample.name: sample.value for family in families for sample in family.samples}

    def wait_until_idle(self, address):
        wait_until(lambda: not any(map(self.metrics(address).__getitem__, IDLE_GAUGES)), 60)


class Client:
    """Of the frontend on `host`."""

    def __init__(self, host, *programs):
        self.http = host.http

        def models():
            for program in programs:
                assert program.process.poll() is None, program.log
            with suppress(httpx.HTTPError):
                return self.http.get("/v1/models").raise_for_status().json()["data"]

        self.model = wait_until(models, 300)[0]["id"]

    def body(self, *conversation, **fields):
        return {"model": self.model, "messages": turns(*conversation)} | CHECKED | fields

    def post(self, *conversation, **fields):
        return self.http.post("/v1/chat/completions", json=self.body(*conversation, **fields))

    def ask(self, *conversation, **fields):
        """The answer, with its ids and timings where `mmref serve` puts them."""
        response = self.post(*conversation, **fields)
        assert response.status_code == 200, response.text
        answer = response.json()
        answer["choices"][0]["token_ids"] = answer["nvext"]["completion_token_ids"]
        return answer | answer["nvext"]["engine_data"]

    def refusal(self, *conversation, status=400, **fields):
        response = self.post(*conversation, **fields)
        assert response.status_code == status, response.text
        return response.json()["message"]

    def events(self, *conversation, **fields):
        with self.http.stream(
            "POST", "/v1/chat/completions", json=self.body(*conversation, stream=True, **fields)
        ) as r:
            for line in r.iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line[6:])
