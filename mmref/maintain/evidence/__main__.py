"""Run the sweeps behind the site's matrices on the real engines, and write their records to docs/records.

It needs Linux, `unshare` and `ip`, because each sweep runs in a network namespace that has only loopback.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path

from mmref.maintain.evidence.peers import PEER
from mmref.maintain.evidence.sweeps import SWEEPS
from mmref.tools.sweep.record import Record, read_record

RECORDS = Path(__file__).parents[3] / "docs" / "records"
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "CUDA_VISIBLE_DEVICES": "",  # the records are of a CPU
    "OMP_NUM_THREADS": "1",  # the workers share cores, where spare threads only spin
    "TORCHDYNAMO_DISABLE": "1",  # or vLLM's first request for logprobs waits for a compiler
    "DYN_MM_ALLOW_INTERNAL": "1",  # the probes serve media from loopback, which Dynamo refuses by default
}


def run(name: str) -> Path:
    """Returns the new record. The sweep's scripts, logs and failed requests stay beside it."""
    out = PEER.with_name("sweeps") / name
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir(parents=True)
    unshare = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
    command = [*unshare, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *SWEEPS[name].command(out)]
    status = subprocess.run(command, env=os.environ | ENVIRONMENT).returncode
    # A sweep that finds a fault ends with 1, and so does a crash, which leaves layouts out.
    record = out / "record.json"
    ran = {layout.name for layout in read_record(record).layouts} if record.exists() else set()
    if status not in (0, 1) or not ran.issuperset(SWEEPS[name].patterns):
        sys.exit(f"The sweep {name} did not finish. Its logs are in {out}")
    return record


def differences(old: Record, new: Record) -> list[str]:
    """Of statuses only, since the figures in a probe's text vary from run to run."""
    was, now = _statuses(old), _statuses(new)
    changed = [key for key in was | now if was.get(key) != now.get(key)]
    return [f"{key}: was {was.get(key, 'absent')}, is {now.get(key, 'absent')}" for key in changed]


def _statuses(record: Record) -> dict[str, str]:
    statuses: dict[str, str] = {}
    for layout in record.layouts:
        statuses[layout.name] = layout.status
        statuses |= {f"{layout.name}, {name}": probe.status for name, probe in layout.probes.items()}
    return statuses


def main() -> int:
    known = sorted({*SWEEPS, *(entry.backend for entry in SWEEPS.values())})
    parser = argparse.ArgumentParser("python -m mmref.maintain.evidence", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"a sweep, or a backend for all of its: {known}")
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a status has changed")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(known):
        parser.error(f"no sweep or backend is called {min(unknown)}; there are {', '.join(known)}")
    changes = []
    for name, entry in SWEEPS.items():
        if arguments.names and not {name, entry.backend}.intersection(arguments.names):
            continue
        committed = RECORDS / f"{name}.json"
        if arguments.check:
            changes += [f"{name}: {each}" for each in differences(read_record(committed), read_record(run(name)))]
        else:
            shutil.copyfile(run(name), committed)
    for change in changes:
        print(change)
    return 1 if changes else 0


if __name__ == "__main__":
    sys.exit(main())
