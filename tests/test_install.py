"""mmref installed from a built wheel and from a git URL, in a fresh environment outside the checkout."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from mmref.maintain.testbed.server import ROOT
from tests.support.threaded import ThreadedServer

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

MODEL = "Qwen/Qwen2.5-VL-7B-Instruct"


class Installation:
    def __init__(self, folder):
        self.folder = folder
        self.env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.env["PATH"] = f"{folder / 'venv/bin'}{os.pathsep}{os.environ['PATH']}"

    def run(self, *command, status=0):
        done = subprocess.run(list(map(str, command)), cwd=self.folder, env=self.env, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done

    def report(self, *arguments):
        return json.loads(self.run("mmref", *arguments, "--json").stdout)

    def has(self, module):
        code = f"from importlib.util import find_spec; print(bool(find_spec({module!r})))"
        return self.run("python", "-c", code).stdout == "True\n"

    def advised_command(self):
        (line,) = self.run("mmref", "serve", MODEL, status=2).stderr.splitlines()
        cause, command = line.split(" extra: ")
        assert cause == "mmref: `mmref serve` needs the serve"
        return shlex.split(command)


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    installation = Installation(folder := tmp_path_factory.mktemp(request.param))
    target = f"git+{ROOT.as_uri()}"
    if request.param == "wheel":
        installation.run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (target,) = folder.glob("dist/*.whl")
    installation.run(sys.executable, "-m", "venv", "venv")
    try:
        installation.run("pip", "install", "--quiet", target)
        yield installation
    finally:
        shutil.rmtree(folder / "venv")  # several gigabytes, once it has the server


def test_the_plain_install_is_small(installed):
    files = (path for path in (installed.folder / "venv").rglob("*") if path.is_file() and not path.is_symlink())
    megabytes = sum(path.stat().st_size for path in files) / 1e6
    print(f"the plain install takes {megabytes:.0f} MB")
    assert megabytes < 450
    modules = ["mmref.tools", "torch", "transformers", "mmref.maintain", "handbook", "sphinx", "tests"]
    assert list(filter(installed.has, modules)) == ["mmref.tools"]


def test_the_plain_install_renders_checks_and_plans(installed):
    script = installed.run("mmref", "render", "--backend", "vllm", "--pattern", "E/PD", "--model", MODEL).stdout
    (installed.folder / "launch.sh").write_text(script)
    assert "dynamo.vllm" in {each["command"].split()[-1] for each in installed.report("check", "launch.sh")["commands"]}
    (installed.folder / "launch.sh").write_text(script.replace("--enable-multimodal", "--enable-multimodel"))
    assert "--enable-multimodel" in installed.run("mmref", "check", "launch.sh", status=1).stdout
    options = ["--mm-processor-kwargs", '{"max_pixels": 200000}']
    assert installed.report("plan", MODEL, "--gpus", "2xH100", *options)["recommended"]


def test_the_plain_install_verifies_and_times_a_server(installed, tiny):
    with ThreadedServer(tiny("qwen2_5_vl")) as server:
        probes = installed.report("verify", server.url, "--seed", 1, "--only", "formats,video,streaming")["probes"]
        (run,) = installed.report("bench", server.url, "--requests", 3, "--output-tokens", 8)["runs"]
    assert [probe["status"] for probe in probes] == ["pass"] * 3
    assert [sample["output_tokens"] for sample in run["samples"]] == [8] * 3


def test_the_plain_install_says_how_to_get_the_server(installed):
    *program, target = installed.advised_command()
    assert program == ["pip", "install"]
    assert target.startswith("mmref[serve] @ ")


def test_that_command_makes_the_demo_answer(installed):
    """This comes last, because it adds the server to the environment."""
    installed.run(*installed.advised_command())
    output = installed.run("mmref", "demo").stdout
    assert "red circle" in output.partition("Answer:")[2]
    assert "transfer" in output
