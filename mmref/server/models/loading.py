"""Loading only the weights that a worker's stages use."""

from typing import Any

import torch
from transformers import MODEL_FOR_MULTIMODAL_LM_MAPPING

from mmref.errors import UserError
from mmref.families import Family
from mmref.server.models.checkpoint import Checkpoint


def part_of(weight_name: str, family: Family) -> str:
    """The language model is the decoder and its head. The encoder is everything else."""
    module = weight_name.removeprefix("model.").split(".")[0]
    return "language" if module in (family.language_model, "lm_head") else "encoder"


def weight_bytes(model: Any, family: Family) -> dict[str, int]:
    sizes = {"encoder": 0, "language": 0}
    for name, weight in model.named_parameters():
        sizes[part_of(name, family)] += weight.nbytes
    return sizes


def load_model(checkpoint: Checkpoint, parts: set[str], device: torch.device, dtype: torch.dtype) -> Any:
    """The model with nothing but `parts` in it. The other weights are never read."""
    # PyTorch prefers cuDNN's attention on recent GPUs. It plans anew for each shape, and most calls have a new one.
    torch.backends.cuda.enable_cudnn_sdp(False)
    whole = MODEL_FOR_MULTIMODAL_LM_MAPPING[type(checkpoint.config)]

    def build(model: Any, *arguments: Any, **keywords: Any) -> None:
        whole.__init__(model, *arguments, **keywords)  # on the meta device, so nothing is allocated yet
        for owner in {model, model.base_model}:
            for name in [*owner._modules, *owner._parameters]:
                if name != "model" and part_of(name, checkpoint.family) not in parts:
                    delattr(owner, name)
            owner._is_hf_initialized = True  # or transformers would look for a parameter that is gone
        if "language" not in parts:
            model._tied_weights_keys, model.all_tied_weights_keys = {}, {}

    # transformers renames a checkpoint's weights by the model's class name and module, so the subclass keeps both.
    pruned: Any = type(whole.__name__, (whole,), {"__init__": build, "__module__": whole.__module__})
    if getattr(checkpoint.config, "quantization_config", None):
        raise UserError("mmref does not serve quantised checkpoints")
    model, report = pruned.from_pretrained(
        checkpoint.folder, dtype=dtype, use_safetensors=True, output_loading_info=True
    )
    if missing := sorted(report["missing_keys"]):
        raise UserError(f"the checkpoint lacks {len(missing)} of the model's weights, such as {missing[0]}")
    return model.requires_grad_(False).to(device)


def unmap_checkpoint(model: Any) -> None:
    """Copy the weights out of the mapped file. While any one is a view of it, all that was read stays in memory."""
    for weight in model.parameters():
        weight.data = weight.data.clone()
