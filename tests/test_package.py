"""Rules that hold for the package as a whole."""

import ast
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SLOW_IMPORTS = {"openai", "numpy", "av", "PIL", "torch"}  # pydantic is slow too, but typer reads every option with it


def test_no_class_name_is_defined_twice():
    places = defaultdict(list)
    for path in (ROOT / "mmref").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef):
                places[node.name].append(str(path.relative_to(ROOT)))
    assert "Worker" in places
    assert {name: paths for name, paths in places.items() if len(paths) > 1} == {}


@pytest.mark.parametrize("tool", ["check", "render", "verify", "bench", "plan", "sweep"])
def test_a_tool_starts_without_slow_imports(tool):
    command = [sys.executable, "-X", "importtime", "-m", "mmref", tool, "--help"]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = set(re.findall(r"(?m)^import time:.*\| +(\w+)", log))
    assert "typer" in imported
    assert imported & SLOW_IMPORTS == set()


def test_how_it_works_names_every_file_of_the_server_and_never_turns_back():
    server, page = ROOT / "mmref/server", (ROOT / "docs/internals/how-it-works.md").read_text()
    named = re.findall(r"`([\w/]+\.py)`", page)
    files = {path.relative_to(server).as_posix() for path in server.rglob("*.py") if path.name != "__init__.py"}
    assert files <= set(named)
    assert [name for name in named if not (server / name).exists()] == []
    order = ["frontend", "runtime", "worker", "encoder", "engine"]
    visited = [folder for name in named if (folder := name.partition("/")[0]) in order]
    assert visited == sorted(visited, key=order.index)
