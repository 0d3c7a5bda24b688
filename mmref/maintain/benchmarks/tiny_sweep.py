"""Sweeps mmref's four patterns on a generated checkpoint, with no network. Other options go to `mmref sweep`."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from mmref.maintain.testbed.checkpoints import write_checkpoint
from mmref.topology import PATTERNS


def main() -> None:
    parser = argparse.ArgumentParser("python -m mmref.maintain.benchmarks.tiny_sweep", description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for record.json")
    parser.add_argument("--device", default="cuda")
    arguments, more = parser.parse_known_args()
    (record := arguments.out / "record.json").unlink(missing_ok=True)  # or the sweep would resume an earlier one
    with tempfile.TemporaryDirectory() as folder:
        model = write_checkpoint("qwen2_5_vl", Path(folder, "tiny-qwen2.5-vl"))
        command = [sys.executable, "-m", "mmref", "sweep", str(model), "--backend", "mmref", "--random-weights"]
        command += [word for pattern in PATTERNS for word in ("--pattern", pattern.name)]
        command += ["--out", str(arguments.out), "--extra", f"--device {arguments.device} --dtype float32", *more]
        # TF32 rounds differently for each size of batch, and the probes compare answers.
        done = subprocess.run(command, env=os.environ | {"HF_HUB_OFFLINE": "1", "NVIDIA_TF32_OVERRIDE": "0"})
    if done.returncode:
        sys.exit(done.returncode)
    # The sweep itself succeeds as long as it can recommend one layout.
    if bad := [each["pattern"] for each in json.loads(record.read_bytes())["layouts"] if each["status"] != "ok"]:
        sys.exit(f"{', '.join(bad)} did not pass: see {arguments.out / 'report.html'}")


if __name__ == "__main__":
    main()
