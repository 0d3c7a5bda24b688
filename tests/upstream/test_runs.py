"""The committed records, made again on the real engines. Nothing committed is changed."""

import subprocess
import sys

import pytest

from mmref.maintain.evidence.sweeps import SWEEPS

pytestmark = [pytest.mark.upstream, pytest.mark.timeout(3600)]


@pytest.mark.parametrize("name", SWEEPS)
def test_a_sweep_comes_out_as_its_record_says(name):
    assert subprocess.run([sys.executable, "-m", "mmref.maintain.evidence", "--check", name]).returncode == 0
