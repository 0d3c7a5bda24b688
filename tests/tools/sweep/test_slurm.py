"""The rendered Slurm jobs, through `sbatch` on two nodes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.timeout(1800)
def test_a_job_on_two_nodes_answers_as_one_worker_does(tiny, tmp_path):
    if os.geteuid() or not all(map(shutil.which, ("slurmctld", "slurmd", "sbatch", "munged", "etcd"))):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client, munge and etcd-server")
    alone = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
    sweep = ["sweep", tiny("smolvlm"), "--backend", "mmref-dynamo", "--pattern", "E/P/D", "--out", tmp_path / "out"]
    sweep += ["--format", "slurm", "--gpus", "4xCPU", "--gpus-per-node", "2", "--verify-only", "--start-timeout", "400"]
    # The namespace has only loopback, which Dynamo and UCX would not choose by themselves.
    loopback = {"DYN_TCP_RPC_HOST": "127.0.0.1", "DYN_TCP_RESPONSE_STREAM_HOST": "lo", "UCX_NET_DEVICES": "lo"}
    loopback["DYN_EVENT_PLANE_HOST"] = "127.0.0.1"
    command = [*alone, Path(__file__).with_name("slurm.sh"), tmp_path, sys.executable, "-m", "mmref", *sweep]
    subprocess.run(command, cwd=tmp_path, env=os.environ | loopback, check=True)
    one_worker, split = json.loads((tmp_path / "out/record.json").read_text())["layouts"]
    assert (one_worker["status"], split["status"], split["probes"]["baseline"]["status"]) == ("ok", "ok", "pass")
    assert "#SBATCH --nodes=2" in (tmp_path / "out/e_p_d/launch.sh").read_text()
    assert (tmp_path / "left-in-queue").read_text() == ""
