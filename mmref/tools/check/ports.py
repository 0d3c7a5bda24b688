"""Two servers on one port."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from mmref.tools.catalogue.snapshots.old import KV, SGLANG, SGLANG_ALONE, TRTLLM, VLLM
from mmref.tools.check.arguments import Arguments
from mmref.tools.check.notes import Note
from mmref.tools.check.text import UNKNOWN

EVERYWHERE = "0.0.0.0"
# With these a rank moves its ports by itself, or opens none.
MOVES_PORTS = re.compile("data-parallel|dp-|-dp|node-rank|headless|uds|help")


@dataclass(frozen=True)
class Listener:
    worker: Arguments
    port: str
    address: str
    setting: str  # what moves it
    at: int


def clashes(workers: list[Arguments]) -> Iterator[Note]:
    running: dict[tuple[int, str], list[Listener]] = defaultdict(list)
    for worker in workers:
        host, job = worker.launch.host, worker.launch.job
        for new in _listeners(worker):
            if host is None or not re.fullmatch("[1-9][0-9]*", new.port) or UNKNOWN in new.address:
                continue
            for other in running[host, new.port][:16]:
                overlaps = new.address == other.address or {new.address, other.address} & {EVERYWHERE, "::"}
                if overlaps and other.worker.launch.job != job:
                    message = f"port {new.port} is already taken by the `{other.worker.launch.command}` before this"
                    note = Note(new.at, "port-clash", message, f"give each its own `{new.setting}`")
                    # No flag, however hidden, moves a port that a variable sets.
                    yield note.unless(worker.hidden or other.worker.hidden) if new.setting[0] == "-" else note
                    break
            if job is not None:
                running[host, new.port].append(new)


def _listeners(worker: Arguments) -> Iterator[Listener]:
    launch, flags = worker.launch, worker.snapshot.flags

    def variable(name: str, default: str = "") -> str:
        return launch.variables[name].chars if name in launch.variables else default

    if dynamo_worker := launch.command in (VLLM, SGLANG, TRTLLM, "mmref.dynamo"):
        address = variable("DYN_SYSTEM_HOST", EVERYWHERE)
        yield Listener(worker, variable("DYN_SYSTEM_PORT"), address, "DYN_SYSTEM_PORT", launch.at)
    if any(MOVES_PORTS.search(use.name) for use in worker.uses):
        return

    port, host = ("--http-port", "--http-host") if "--http-port" in flags else ("--port", "--host")
    if port in flags and not dynamo_worker:  # a Dynamo worker takes its engine's server flags, and starts no server
        default = "127.0.0.1" if launch.command in (*SGLANG_ALONE, "mmref serve") else EVERYWHERE
        address = (worker.text(host) or default).replace("localhost", "127.0.0.1")
        number = worker.text(port) if worker.setting(port) else flags[port].default
        yield Listener(worker, number, address, port, worker.at(port))
    if worker.json(KV).get("kv_connector") == "NixlConnector":
        name = "VLLM_NIXL_SIDE_CHANNEL_PORT"
        yield Listener(
            worker, variable(name, "5600"), variable("VLLM_NIXL_SIDE_CHANNEL_HOST", EVERYWHERE), name, launch.at
        )
    events = worker.json("--kv-events-config")
    bound = re.fullmatch(r"tcp://\*:(\d+)", str(events.get("endpoint")))
    if bound and events.get("enable_kv_cache_events", "sglang" in launch.command):
        yield Listener(worker, bound[1], EVERYWHERE, "--kv-events-config", worker.at("--kv-events-config"))
