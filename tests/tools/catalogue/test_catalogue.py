from pathlib import Path

import pytest

from mmref.maintain.snapshots.symbols import fault
from mmref.tools.catalogue import BACKENDS, INPUT_FORMS, MODALITIES, cells, encoder_refusal, release
from mmref.tools.catalogue.snapshots import pins
from mmref.topology import PATTERNS

ROOT = Path(__file__).parents[3]
DEPLOYMENTS = [each for backend in BACKENDS.values() for each in backend.deployments]


def label(deployment):
    return f"{deployment.backend} {deployment.pattern}"


@pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
def test_every_cell_is_filled_and_has_grounds(backend):
    assert tuple(each.pattern for each in backend.deployments) == PATTERNS
    assert tuple(each.pattern for each in backend.standalone) == (() if backend.distribution == "mmref" else PATTERNS)
    assert all(tuple(each.media) == MODALITIES for each in backend.deployments)
    assert list(backend.inputs) == list(INPUT_FORMS)
    for deployment in (*backend.deployments, *backend.standalone):
        expected = deployment.pattern.workers if deployment.support.supported else []
        assert [worker.stages for worker in deployment.workers] == expected
    assert all(cell.symbols or cell.link.startswith("https://") for cell in cells(backend))


@pytest.mark.parametrize("deployment", DEPLOYMENTS, ids=label)
def test_a_request_reaches_every_worker_and_comes_back(deployment):
    reached = {"client"}
    for hop in deployment.flow:
        assert hop.source in reached
        reached.add(hop.target)
    assert reached == {"client", "frontend", *deployment.pattern.workers}
    assert deployment.flow[-1].target == "client"
    assert [
        hop.carries for hop in deployment.flow if hop.carries in ("embeddings", "KV")
    ] == deployment.pattern.transfers


@pytest.mark.parametrize("deployment", DEPLOYMENTS, ids=label)
def test_media_is_encoded_by_a_worker_of_the_pattern(deployment):
    for encoding in deployment.media.values():
        assert encoding.worker in (deployment.pattern.workers if encoding.support.supported else [""])
    assert (ROOT / deployment.script).is_file()


def test_mmref_s_own_citations_are_in_its_source():
    for symbol in {
        symbol for name in ("mmref", "mmref-dynamo") for cell in cells(BACKENDS[name]) for symbol in cell.symbols
    }:
        assert not fault(symbol, ROOT), symbol


@pytest.mark.parametrize(
    ("model", "model_type", "taken_by"),
    [
        ("Qwen/Qwen2.5-VL-7B-Instruct", None, "vllm sglang alone trtllm"),
        ("Qwen/Qwen3.5-122B-A10B", "qwen3_5_moe", "vllm sglang alone trtllm"),
        ("/on/another/host", None, "vllm sglang alone trtllm"),
        ("org/renamed", "qwen2_5_vl", "sglang alone trtllm"),
        ("moonshotai/Kimi-VL-A3B-Instruct", None, "alone trtllm"),
        ("google/gemma-3-4b-it", None, "trtllm"),
        ("org/qwen3-vl-distilled", "internvl", "trtllm"),
        ("org/renamed", "llama4", ""),
    ],
)
def test_which_encoders_take_a_model(model, model_type, taken_by):
    refusals = {name: encoder_refusal(name, model, model_type) for name in BACKENDS}
    refusals["alone"] = encoder_refusal("sglang", model, model_type, standalone=True)
    assert {name for name, why in refusals.items() if not why} == {*taken_by.split(), "mmref", "mmref-dynamo"}


@pytest.mark.parametrize("config", ["", "[]", '{"architectures": null}', '{"architectures": [[]]}', "\udcff"])
def test_a_broken_config_is_no_error(tmp_path, config):
    (tmp_path / "config.json").write_text(config, errors="surrogateescape")
    assert encoder_refusal("trtllm", str(tmp_path)) is None


def test_a_cell_is_about_the_pinned_release():
    under_dynamo, alone = pins()["dynamo"], pins()["standalone"]
    assert release("vllm") == f"Dynamo {under_dynamo['ai-dynamo']} + vLLM {under_dynamo['vllm']}"
    assert release("sglang", standalone=True) == f"SGLang {alone['sglang']}"
