from types import SimpleNamespace as Config

import numpy as np
import pytest
import torch
from torch import bfloat16, float16, float32

from mmref.maintain.testbed.media import blotches, encode_video, saved
from mmref.server.media.item import media_item
from mmref.server.models import dtype as module
from mmref.server.models.checkpoint import Checkpoint
from mmref.server.models.dtype import cast_features, config_dtype, resolve_dtype
from mmref.server.models.preprocess import Preprocessor
from tests.support.threaded import ThreadedServer


@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        (Config(dtype="bfloat16"), bfloat16),
        (Config(torch_dtype="torch.float16"), float16),
        (Config(torch_dtype="half"), float16),
        (Config(dtype=float16, torch_dtype=bfloat16), float16),
        (Config(dtype=float32, text_config=Config(dtype=bfloat16)), float32),
        *[(Config(dtype=name, text_config=Config(dtype=float16)), float16) for name in ("auto", "int8", "bf16")],
        (Config(text_config=Config(dtype=float16), llm_config=Config(dtype=bfloat16)), float16),
        (Config(llm_config=Config(dtype=bfloat16)), bfloat16),
        (Config(thinker_config=Config(dtype=bfloat16)), bfloat16),
        (Config(vision_config=Config(dtype=float16)), None),
        (Config(thinker_config=Config(text_config=Config(dtype=float16))), None),
        (None, None),
    ],
)
def test_the_dtype_that_a_config_names(config, dtype):
    assert config_dtype(config) == dtype


@pytest.mark.parametrize(
    ("named", "requested", "device", "has_bfloat16", "dtype"),
    [
        (bfloat16, "auto", "cuda", True, bfloat16),
        (bfloat16, "auto", "cpu", True, bfloat16),
        (bfloat16, "float16", "cuda", True, float16),
        (bfloat16, "auto", "cuda", False, float16),
        (bfloat16, "auto", "cpu", False, float32),
        (float16, "auto", "cuda", True, float16),
        (float16, "auto", "cpu", True, float32),
        (None, "auto", "cuda", True, float32),
    ],
)
def test_the_dtype_that_a_device_runs_well(named, requested, device, has_bfloat16, dtype, monkeypatch):
    monkeypatch.setattr(module, "runs_bfloat16", lambda _: has_bfloat16)
    assert resolve_dtype(Config(dtype=named), torch.device(device), requested) == dtype


def test_an_unknown_dtype_is_an_error():
    with pytest.raises(KeyError):
        resolve_dtype(Config(dtype=bfloat16), torch.device("cpu"), "int8")


def test_only_floating_feature_tensors_are_cast():
    floats, ready = torch.ones(2), torch.ones(2, dtype=bfloat16)
    untouched = [torch.ones(2, dtype=torch.long), torch.ones(2, dtype=torch.bool), (floats,), np.ones(2), ready]
    inputs = {
        "pixel_values": floats,
        "input_features": {"a": [floats]},
        "ts_values": untouched,
        "second_per_grid_ts": floats,
    }
    cast_features(inputs, torch.int8)
    assert inputs["pixel_values"] is floats
    cast_features(inputs, bfloat16)
    assert inputs["pixel_values"].dtype == inputs["input_features"]["a"][0].dtype == bfloat16
    assert all(after is before for after, before in zip(inputs["ts_values"], untouched, strict=True))
    assert inputs["second_per_grid_ts"] is floats


def test_a_video_keeps_its_timing_exact_while_its_pixels_are_halved(tiny):
    clip = media_item("video", encode_video([blotches(seed) for seed in range(4)], fps=3), {"num_frames": 4}, "")
    full, half = (Preprocessor(Checkpoint(tiny("qwen2_5_vl")), dtype)(clip).inputs for dtype in (float32, bfloat16))
    assert half["pixel_values_videos"].nbytes * 2 == full["pixel_values_videos"].nbytes
    assert half["second_per_grid_ts"] == full["second_per_grid_ts"] == [pytest.approx(2 / 3)]


@pytest.mark.parametrize("model_type", ["idefics3", "llama4"])  # Llama 4's tower does not cast its inputs itself
def test_bfloat16_halves_every_transfer_and_stays_close(model_type, tiny):
    answers = []
    for dtype in ("float32", "bfloat16"):
        with ThreadedServer(tiny(model_type), "E/PD", dtype=dtype) as server:
            answers.append(server.ask([saved(blotches(1)), "What?"], max_tokens=1))
    full, half = (answer["timings"]["transfers"][0]["bytes"] for answer in answers)
    assert half * 2 == full
    full, half = (answer["choices"][0]["logprobs"]["content"][0]["logprob"] for answer in answers)
    assert half == pytest.approx(full, abs=0.3)
