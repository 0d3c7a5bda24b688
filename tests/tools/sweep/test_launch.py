import os

import psutil
import pytest

from mmref.tools.sweep.launch import LaunchError, LayoutLaunch


def failure(tmp_path, script, seconds=60):
    (tmp_path / "launch.sh").write_text(script)
    launch = LayoutLaunch(tmp_path / "launch.sh", tmp_path / "log", dict(os.environ), slurm=False)
    with pytest.raises(LaunchError) as caught, launch.serving(seconds):
        pass
    return caught.value.lines


def test_a_script_that_never_serves_times_out_and_takes_its_orphans_along(tmp_path):
    lines = failure(tmp_path, "(setsid sleep 600 & echo $!); exec sleep 600", seconds=2)
    assert lines[0] == "it was not ready within --start-timeout, 2 s"
    assert not psutil.pid_exists(int(lines[1]))


def test_the_first_and_last_errors_are_picked_out_of_a_long_log(tmp_path):
    script = (
        r"seq 500; printf '\e[31mtorch.OutOfMemoryError: CUDA out of memory\e[0m\n'; seq 500;"
        'for n in $(seq 50); do echo "RuntimeError: rank $n lost its peer"; done; echo bye; exit 1'
    )
    lines = failure(tmp_path, script)
    assert (lines[0], lines[-1]) == (
        "torch.OutOfMemoryError: CUDA out of memory",
        "RuntimeError: rank 50 lost its peer",
    )
    assert len(lines) == 8


def test_a_silent_script_is_reported_by_its_status(tmp_path):
    assert failure(tmp_path, "exit 7") == ["the script ended with status 7"]
