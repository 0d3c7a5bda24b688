"""`mmref demo` from a built wheel and from a git URL, in a fresh environment outside the checkout."""

import subprocess
import sys

import pytest

from mmref.maintain.testbed.server import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_when_installed(source, tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (target,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "venv")
    try:
        run("venv/bin/pip", "install", "--quiet", target)
        output = run("venv/bin/mmref", "demo")
    finally:
        run("rm", "-rf", "venv")  # several gigabytes
    assert "red circle" in output
    assert "transfer" in output
