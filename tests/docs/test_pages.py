import subprocess

import pytest

from mmref.tools.catalogue.snapshots import pins
from tests.docs import blocks, names
from tests.docs.pages import ROOT, Page, all_pages


def problems(path):
    page = Page(path)
    found = sorted(each for check in blocks.CHECKS + names.CHECKS for each in check(page))
    return [f"{path.name}:{line}: {message}" for line, message in found]


@pytest.mark.parametrize("path", all_pages(), ids=lambda path: str(path.relative_to(ROOT)))
def test_page_is_sound(path):
    if found := problems(path):
        pytest.fail("\n".join(found), pytrace=False)


def block(language, text):
    return f"```{language}\n{text}\n```"


DYNAMO = pins()["dynamo"]["ai-dynamo"]
WORKER = "python -m dynamo.vllm --model m --enable-multimodal"
POD = f"kind: Pod\nspec:\n  containers:\n    - {{name: a, command: {WORKER.split()}}}"
RENDER = "mmref render --backend trtllm --standalone \\\n  --pattern EP/D --model m > run.sh"
CURL = """curl 127.0.0.1:8000/v1/chat/completions -d '{\n"messages": [{"role": "user", "content": "Hi"}]}'"""

# What a page says, the edit that rots it, and the complaint.
ROT = {
    "doctest": (block("pycon", ">>> 6 * 7\n42"), "42", "41", "doctest fails"),
    "doctest without a prompt": (block("pycon", ">>> x = 1"), ">>> ", "", "no examples"),
    "python": (block("python", "from mmref.topology import PATTERNS"), "PATTERNS", "SHAPES", "ImportError"),
    "json": (block("json", '{"a": 1}'), "1", "1,", "not json"),
    "yaml": (block("yaml", "a: [1]"), "]", "", "not yaml"),
    "toml": (block("toml", "a = 1"), "=", ":", "not toml"),
    "shell syntax": (block("bash", 'echo "hello"'), 'o"', "o", "shellcheck"),
    "console": (block("console", "$ make docs\nit's built"), "docs", "site", "no `make site`"),
    "unchecked language": (block("output", "hello"), "output", "text", "nothing checks a text block"),
    "no language": (block("output", "hello"), "output", "", "nothing checks a bare block"),
    "indented block": ("make docs", "make", "    make", "nothing checks a bare block"),
    "colon block": (":::{note}\nls\n:::", "{note}", "{code-block} bash", "nothing checks"),
    "command as output": (block("console", "$ ls"), "console", "output", "starts with a prompt"),
    "block in a directive": (f"````{{note}}\n{block('json', '[1]')}\n````", "1]", "1", "not json"),
    "code directive": (block("{code-block} json", ":caption: One\n[1]"), "1]", "1", "not json"),
    "script path": (block("bash", "./.ci/run"), "run", "walk", ".ci/walk is not in"),
    "path in prose": ("See `mmref/{topology,errors}.py`.", "errors", "faults", "mmref/faults.py is not in"),
    "make target": ("Run `make test-docs`.", "-docs", "-site", "no `make test-site`"),
    "command": ("Run `mmref serve`.", "serve", "start", "no `mmref start`"),
    "flag in a block": (block("bash", WORKER), "--enable-multimodal", "--multimodal-worker", "mmref check"),
    "own flag in a block": (block("bash", "mmref serve m --port 1"), "--port", "--prot", "mmref check"),
    "flag in yaml": (block("yaml", POD), "--enable-multimodal", "--is-prefill-worker", "mmref check"),
    "flag in prose": ("Pass `--route-to-encoder`.", "encoder", "coder", "no pinned parser"),
    "removed flag": ("Pass `--kv-transfer-config`.", "kv-transfer-config", "is-decode-worker", "no pinned parser"),
    "choice in prose": ("Pass `--disaggregation-mode encode`.", "encode", "embed", "no pinned parser"),
    "another command's flag": ("Run `mmref serve --threads 2`.", "threads", "tp-size", "no pinned parser"),
    "variable": ("Set `DYN_MM_ALLOW_INTERNAL=1`.", "INTERNAL", "LOCAL", "nothing reads"),
    "release": (block("bash", f"pip install 'ai-dynamo[vllm]=={DYNAMO}'"), DYNAMO, "0.7.1", "not pinned"),
    "image tag": (f"Pull `nvcr.io/nvidia/ai-dynamo/vllm-runtime:{DYNAMO}`.", DYNAMO, "0.7.1", "not pinned"),
    "refused render": (block("bash", RENDER), "EP/D", "E/PD", "mmref render refuses"),
    "request": (block("bash", CURL), "content", "contents", "the API refuses"),
    "link": ("[Here](README.md)", "README", "GONE", "leads nowhere"),
    "anchor": ("# A title\n\n[Up](#a-title)", "# A", "# The", "no heading #a-title"),
}


@pytest.mark.parametrize(("text", "old", "new", "complaint"), ROT.values(), ids=ROT)
def test_planted_rot_is_found(tmp_path, text, old, new, complaint):
    page = tmp_path / "README.md"
    page.write_text(text)
    assert problems(page) == []
    page.write_text(text.replace(old, new))
    assert complaint in "\n".join(problems(page))


def test_a_backends_page_may_name_only_its_own_flags(tmp_path):
    for name in ("vllm", "sglang"):
        (tmp_path / f"{name}.md").write_text("Pass `--route-to-encoder`.")
    assert problems(tmp_path / "vllm.md") == []
    assert problems(tmp_path / "sglang.md") == ["sglang.md:1: no pinned parser takes `--route-to-encoder`"]


def test_example_scripts_pass_shellcheck():
    done = subprocess.run([blocks.SHELLCHECK, *(ROOT / "examples").rglob("*.sh")], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
