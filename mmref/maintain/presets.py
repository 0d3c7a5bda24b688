"""The dimensions in the presets' own config.json and processor files. Run this module to write the presets again."""

from pathlib import Path
from typing import Any

import msgspec
from transformers import AutoConfig

from mmref.cli._checkpoint import shape_of
from mmref.files import write_whole
from mmref.tools.plan.media import Grid
from mmref.tools.plan.presets import Preset

SMALL_TOWER = {"depth": 24, "hidden_size": 1024, "intermediate_size": 4096, "deepstack_visual_indexes": [5, 11, 17]}
LARGE_TOWER = {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "deepstack_visual_indexes": [8, 16, 24]}
QWEN2_GRID = Grid(14, 2, 2, (3136, 12845056), (3136, 12845056), bounds_whole_video=False)
QWEN3_GRID = Grid(16, 2, 2, (65536, 16777216), (4096, 25165824), bounds_whole_video=True)


def _config(model_type: str, tower: dict[str, Any], sizes: tuple[int, ...], tied: bool = False, **text: Any) -> Any:
    width, layers, heads, kv_heads = sizes
    text |= {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}
    text |= {"num_key_value_heads": kv_heads, "tie_word_embeddings": tied}
    vision = tower | {"num_heads": 16, "out_hidden_size": width}
    return AutoConfig.for_model(model_type, text_config=text, vision_config=vision, tie_word_embeddings=tied)


def _qwen3(tower: dict[str, Any], *sizes: int, **text: Any) -> Any:
    model_type = "qwen3_vl_moe" if "num_experts" in text else "qwen3_vl"
    return _config(model_type, tower, sizes, head_dim=128, vocab_size=151936, max_position_embeddings=262144, **text)


def _qwen3_5(tower: dict[str, Any], *sizes: int, values: int, **text: Any) -> Any:
    """Three layers in four are recurrent, which is the config's default."""
    model_type = "qwen3_5_moe" if "num_experts" in text else "qwen3_5"
    text |= {"linear_num_key_heads": 16, "linear_num_value_heads": values, "head_dim": 256, "vocab_size": 248320}
    return _config(model_type, tower | {"deepstack_visual_indexes": []}, sizes, max_position_embeddings=262144, **text)


def _experts(count: int, width: int, shared: bool = False) -> dict[str, int]:
    experts = {"num_experts": count, "num_experts_per_tok": 8, "moe_intermediate_size": width}
    return experts | ({"shared_expert_intermediate_size": width} if shared else {})


CONFIGS = {
    "Qwen/Qwen2.5-VL-7B-Instruct": _config(
        "qwen2_5_vl",
        {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420},
        (3584, 28, 28, 4),
        intermediate_size=18944,
        vocab_size=152064,
        max_position_embeddings=128000,
    ),
    "Qwen/Qwen3-VL-2B-Instruct": _qwen3(SMALL_TOWER, 2048, 28, 16, 8, intermediate_size=6144, tied=True),
    "Qwen/Qwen3-VL-4B-Instruct": _qwen3(SMALL_TOWER, 2560, 36, 32, 8, intermediate_size=9728, tied=True),
    "Qwen/Qwen3-VL-8B-Instruct": _qwen3(LARGE_TOWER, 4096, 36, 32, 8, intermediate_size=12288),
    "Qwen/Qwen3-VL-32B-Instruct": _qwen3(LARGE_TOWER, 5120, 64, 64, 8, intermediate_size=25600),
    "Qwen/Qwen3-VL-30B-A3B-Instruct": _qwen3(LARGE_TOWER, 2048, 48, 32, 4, **_experts(128, 768)),
    "Qwen/Qwen3-VL-235B-A22B-Instruct": _qwen3(LARGE_TOWER, 4096, 94, 64, 4, **_experts(128, 1536)),
    "Qwen/Qwen3.5-4B": _qwen3_5(SMALL_TOWER, 2560, 32, 16, 4, values=32, intermediate_size=9216, tied=True),
    "Qwen/Qwen3.5-9B": _qwen3_5(LARGE_TOWER, 4096, 32, 16, 4, values=32, intermediate_size=12288),
    "Qwen/Qwen3.5-27B": _qwen3_5(LARGE_TOWER, 5120, 64, 24, 4, values=48, intermediate_size=17408),
    "Qwen/Qwen3.5-35B-A3B": _qwen3_5(LARGE_TOWER, 2048, 40, 16, 2, values=32, **_experts(256, 512, shared=True)),
    "Qwen/Qwen3.5-122B-A10B": _qwen3_5(LARGE_TOWER, 3072, 48, 32, 2, values=64, **_experts(256, 1024, shared=True)),
}


def preset(name: str) -> Preset:
    return Preset(shape_of(CONFIGS[name]), QWEN2_GRID if "Qwen2" in name else QWEN3_GRID)


if __name__ == "__main__":
    lines = (f' "{name}": {msgspec.json.encode(preset(name)).decode()}' for name in CONFIGS)
    text = "{\n" + ",\n".join(lines) + "\n}\n"
    write_whole(Path(__file__).parents[1] / "tools" / "plan" / "presets.json", text.encode())
