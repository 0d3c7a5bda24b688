"""A backend is its own file and one entry: the commands learn of it from nothing else."""

import re
import subprocess
import sys
from pathlib import Path

import yaml

from mmref.tools.backends import DEFINITIONS

ROOT = Path(__file__).parents[3]
REGISTER = "from mmref.tools.backends import DEFINITIONS; DEFINITIONS['acme'] = 'tests.tools.render.made_up:ACME'"


def python(code, *words):
    return subprocess.run([sys.executable, "-c", code, *words], cwd=ROOT, capture_output=True, text=True)


def mmref(command):
    return python(f"{REGISTER}; from mmref.cli import main; main()", *command.split(), "--backend", "acme")


def test_it_renders_under_dynamo_standalone_and_on_kubernetes():
    script = mmref("render --pattern E/PD --model m --tp 2").stdout
    assert " + Acme 7.1." in script and "export ACME_HOST=127.0.0.1" in script
    assert 'python -m dynamo.acme --weights "$MODEL" --role PD --shards 2' in script

    script = mmref("render --pattern EP/D --model m --standalone").stdout
    assert 'acme up "$MODEL" --role EP' in script and 'await "http://$LISTEN:$PORT/ready"' in script
    assert re.search(r"acme-router .*--split.*--prefill .*--decode ", script, re.S)

    graph = yaml.safe_load(mmref("render --pattern EPD --model m --format k8s").stdout)
    frontend, worker = (each["podTemplate"]["spec"]["containers"][0] for each in graph["spec"]["components"])
    assert frontend["env"] == [{"name": "ACME_MODE", "value": "on"}]
    assert (worker["image"], worker["args"]) == ("acme-engine:local", ["--weights", "m", "--role", "EPD"])


def test_it_refuses_what_it_cannot_do():
    refused = mmref("render --pattern E/PD --model m --share-gpus")
    assert refused.returncode == 2 and "Acme takes whole GPUs" in refused.stderr


def test_it_is_planned_for():
    assert "mmref render --backend acme --pattern 1EPD" in mmref("plan Qwen3-VL-2B --gpus H100").stdout


def test_the_renderer_quotes_no_backends_name():
    files = [path for path in (ROOT / "mmref/tools/render").rglob("*") if path.suffix in (".py", ".j2")]
    quoted = re.compile(f"[\"']({'|'.join(DEFINITIONS)})[\"']")
    assert files
    assert [path.name for path in files if quoted.search(path.read_text())] == []


def test_the_choice_of_backends_does_not_load_the_catalogue():
    assert python("import sys, mmref.cli; print('mmref.tools.catalogue' in sys.modules)").stdout == "False\n"
