"""The planner's counts, against what a running mmref reports."""

from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize as resize_video

from mmref.cli._model import find_model
from mmref.families import FAMILIES, no_tiling
from mmref.maintain import presets as configs
from mmref.maintain.testbed.server import SMOLVLM
from mmref.tools.bench.content import fill
from mmref.tools.bench.workload import Item, TrafficRequest
from mmref.tools.plan.presets import presets
from tests.support.threaded import ThreadedServer

ITEMS = {
    "image": [Item("image", 0, (300, 130)), Item("image", 1, (40, 90))],
    "video": [Item("video", 2, (160, 90), 2.5)],
    "audio": [Item("audio", 3, (0, 0), 1.23), Item("audio", 4, (0, 0), 0.05)],
}
SMALL_TENSORS = 128  # bytes: the grid beside Qwen's embeddings, and the counters and flags in a stock cache


@pytest.mark.parametrize("model_type", FAMILIES)
def test_tokens_and_bytes_are_those_that_mmref_moves_and_loads(tiny, model_type):
    family, folder = FAMILIES[model_type], tiny(model_type)
    cases = [(item, {}) for modality in family.modalities for item in ITEMS[modality]]
    changed = no_tiling(family.all_options) | {"do_pan_and_scan": True, "max_pixels": 9000, "num_frames": 3}
    options = {name: value for name, value in changed.items() if name in family.all_options}
    cases += [(ITEMS[modality][0], options) for modality in family.modalities if options]
    models = {bool(each): find_model(str(folder), each, itemsize=4) for each in ({}, options)}
    shape = models[False].shape
    with ThreadedServer(folder, "E/P/D") as server:
        for item, options in cases:
            (request,) = fill([TrafficRequest((item,), 3, 2)], Random(0))
            body = request.body | {"mm_processor_kwargs": options, "return_token_ids": True}
            answer = server.http.post("/v1/chat/completions", json=body).raise_for_status().json()
            moved = {each["what"]: each["bytes"] for each in answer["timings"]["transfers"]}
            tokens, prompt = models[bool(options)].count(item).tokens, answer["prompt_token_ids"]
            assert tokens == prompt.count(server.worker("P").preprocessor.checkpoint.feature_id(item.kind))
            assert 0 <= moved["embeddings"] - tokens * shape.embedding_bytes_per_token <= family.grids * SMALL_TENSORS
            assert 0 <= moved["kv"] - shape.kv_bytes(len(prompt), True) <= (not family.paged) * SMALL_TENSORS
        encode, prefill, _ = (worker["weight_bytes"] for worker in server.get("/workers"))
    assert (encode["encoder"], prefill["language"]) == (shape.encoder_bytes, shape.language_bytes)


@settings(max_examples=150)
@given(st.integers(32, 6000), st.integers(32, 6000), st.integers(2, 32))
def test_a_preset_resizes_as_transformers_does(width, height, frames):
    count = find_model("Qwen3-VL-8B", {"num_frames": frames}).count
    high, wide = smart_resize(height, width, 32, *configs.QWEN3_GRID.image_pixels)
    assert count(Item("image", 0, (width, height))).tokens == high * wide // 32**2
    width, height = min(width, 1920), min(height, 1920)  # mmref itself scales larger frames down
    high, wide = resize_video(frames, height, width, 2, 32, *configs.QWEN3_GRID.video_pixels)
    assert count(Item("video", 0, (width, height), 60)).tokens == -(-frames // 2) * high * wide // 32**2


def test_the_presets_are_what_their_configs_give():
    assert presets() == {name: configs.preset(name) for name in configs.CONFIGS}


@pytest.mark.parametrize(("name", "share"), [("Qwen3.5-4B", 0.072), ("Qwen3.5-9B", 0.047), ("Qwen3.5-27B", 0.017)])
def test_the_towers_share_of_the_weights_is_what_nvidia_reports(name, share):
    """Its totals include a layer for predicting several tokens, which transformers does not build."""
    shape = find_model(name).shape
    assert shape.encoder_bytes / (shape.encoder_bytes + shape.language_bytes) == pytest.approx(share, rel=0.04)


@pytest.mark.slow
def test_real_smolvlm_has_64_tokens_a_tile():
    photo = Item("image", 0, (1024, 768))
    assert find_model(SMOLVLM).count(photo).tokens == 13 * 64
    assert find_model(SMOLVLM, {"do_image_splitting": False}).count(photo).tokens == 64
