"""What the pages quote, held against the pinned wheels."""

import ast

import pytest

from mmref.maintain.snapshots.environments import environments
from mmref.tools.catalogue.snapshots import pins
from tests.docs.pages import ROOT, Page

pytestmark = pytest.mark.upstream


@pytest.mark.parametrize("backend", ["vllm", "sglang", "trtllm"])
def test_quoted_messages_are_the_workers_own(backend):
    environment = environments(pins())["dynamo-vllm"]
    environment.install()
    folders = [environment.site / "dynamo" / name for name in (backend, "common")]
    files = [
        path for folder in folders for path in folder.rglob("*.py") if "tests" not in path.relative_to(folder).parts
    ]
    nodes = (node for path in files for node in ast.walk(ast.parse(path.read_text())))
    strings = "\n".join(node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    messages = [span.text for span in Page(ROOT / "docs" / "multimodal" / f"{backend}.md").messages]
    assert messages
    assert [message for message in messages if message not in strings] == []
