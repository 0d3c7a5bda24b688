import re

import pytest
import yaml

from mmref.tools.catalogue.snapshots import PINS
from tests.docs.pages import ROOT

WORKFLOWS = ROOT / ".github" / "workflows"


@pytest.mark.parametrize("path", sorted((ROOT / ".github").rglob("*.yml")), ids=lambda path: path.name)
def test_workflow_runs_targets_that_exist(path):
    targets = re.findall(r"run: make ([\w-]+)", path.read_text())
    assert targets
    assert [name for name in targets if f"\n{name}:" not in (ROOT / "Makefile").read_text()] == []


def test_moving_a_pin_starts_the_backends_workflow():
    triggers = yaml.safe_load((WORKFLOWS / "backends.yml").read_text())[True]  # YAML reads the key `on` as true
    for event in ("push", "pull_request"):
        assert any(PINS.is_relative_to(ROOT / path.removesuffix("**")) for path in triggers[event]["paths"])


def test_the_paths_that_start_a_workflow_exist():
    paths = yaml.safe_load((WORKFLOWS / "backends.yml").read_text())[True]["push"]["paths"]
    assert [path for path in paths if not (ROOT / path.removesuffix("**")).is_dir()] == []


def test_publishing_waits_for_the_tests_and_for_mmrefs_own_sweeps():
    jobs = yaml.safe_load((WORKFLOWS / "test.yml").read_text())["jobs"]
    commands = {step.get("run") for name in jobs["publish"]["needs"] for step in jobs[name]["steps"]}
    assert {"make test", "make test-evidence"} <= commands
