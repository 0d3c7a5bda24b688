"""Finding a model. Common ones are presets, which need neither torch nor the network."""

import re
from functools import cache, partial
from importlib import resources
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mmref.errors import RequestError, UserError
from mmref.models.families import FAMILIES, check_options
from mmref.planner.media import Grid, Model
from mmref.planner.shape import Shape

QWEN_FP8_BLOCK = 128


class Preset(Struct, frozen=True):
    shape: Shape
    grid: Grid


@cache
def presets() -> dict[str, Preset]:
    """`python -m tests.planner.configs` writes the file."""
    return msgspec.json.decode((resources.files(__package__) / "presets.json").read_bytes(), type=dict[str, Preset])


def find_model(name: str, options: dict[str, Any] | None = None, itemsize: int = 2) -> Model:
    options = options or {}
    known = next((each for each in presets() if _plain(each) == _plain(name)), None)
    if known and not Path(name).is_dir():
        fp8, preset = name.lower().endswith("-fp8"), presets()[known]
        full_name = (known.replace("Instruct", "Thinking") if "thinking" in name.lower() else known) + "-FP8" * fp8
        shape = replace(preset.shape, fp8_block=QWEN_FP8_BLOCK * fp8)
        model = Model(full_name, shape, partial(preset.grid.count, options, shape.context))
    else:
        from mmref.planner.checkpoint import read_model

        model = read_model(name, options)
    try:
        check_options(options, FAMILIES[model.shape.model_type].all_options)
    except RequestError as error:
        raise UserError(error.message) from None
    return Model(model.name, replace(model.shape, itemsize=itemsize), model.counter)


def _plain(name: str) -> str:
    return re.sub(r"^qwen/|(-instruct|-thinking)?(-fp8)?$", "", name.strip().lower())
