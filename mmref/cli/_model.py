"""Finding a model for the planner: a preset, or else a checkpoint that the server's own loader reads."""

from typing import Any

from msgspec.structs import replace

from mmref.cli._common import require_server
from mmref.errors import RequestError, UserError
from mmref.families import FAMILIES, check_options
from mmref.tools.plan.media import Model
from mmref.tools.plan.presets import is_preset, preset


def find_model(name: str, options: dict[str, Any] | None = None, itemsize: int = 2) -> Model:
    options = options or {}
    if is_preset(name):
        model = preset(name, options)
    else:
        require_server(f"{name} is not a preset, and reading its config")
        from mmref.cli._checkpoint import read_model

        model = read_model(name, options)
    try:
        check_options(options, FAMILIES[model.shape.model_type].all_options)
    except RequestError as error:
        raise UserError(error.message) from None
    return Model(model.name, replace(model.shape, itemsize=itemsize), model.counter)
