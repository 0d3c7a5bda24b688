"""The recorded runs, made again on the real engines. Nothing committed is changed."""

import pytest

from mmref.maintain.evidence.runs import run_isolated

pytestmark = pytest.mark.upstream


@pytest.mark.parametrize("backend", ["vllm", "mmref", "mmref-dynamo", "transformers"])
def test_the_examples_agree_with_one_worker_unless_a_fix_is_taken_out(backend, tmp_path):
    assert run_isolated([backend], tmp_path / "runs.json"), f"the answers are in {tmp_path}"
