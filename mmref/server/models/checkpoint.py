"""A checkpoint without its weights: config, processor and generation defaults."""

from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoProcessor, GenerationConfig

from mmref.families import Modality, family_of
from mmref.server.models.fingerprint import ENCODER_WEIGHTS, fingerprint


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self.text_config = self.config.get_text_config()
        self.family = family_of(self.config.model_type)
        self.processor = AutoProcessor.from_pretrained(folder, trust_remote_code=False)
        self.tokenizer = self.processor.tokenizer
        if (folder / "generation_config.json").exists():
            self.generation = GenerationConfig.from_pretrained(folder)
        else:
            self.generation = GenerationConfig.from_model_config(self.config)

    def pad(self, modality: Modality) -> str:
        """What the chat template writes for one item."""
        return str(getattr(self.processor, f"{modality}_token"))

    def feature_id(self, modality: Modality) -> int:
        """The token whose embedding a row of features replaces. SmolVLM2's frames use the image token."""
        own = getattr(self.config, f"{modality}_token_id", None)
        return int(self.config.image_token_id if own is None else own)

    def feature_token(self, modality: Modality) -> str:
        return str(self.tokenizer.convert_ids_to_tokens(self.feature_id(modality)))

    @property
    def feature_width(self) -> int:
        """The hidden size, once more for each of Qwen3-VL's deepstack layers."""
        deepstack = getattr(getattr(self.config, "vision_config", None), "deepstack_visual_indexes", None) or ()
        return int(self.text_config.hidden_size) * (1 + len(deepstack))

    @property
    def eos_ids(self) -> list[int]:
        """Either source may be the only one to name the token that ends a turn, as Qwen3.5's tokenizer is."""
        ids = self.generation.eos_token_id
        named = {*(ids if isinstance(ids, list | tuple) else [ids]), self.tokenizer.eos_token_id}
        return sorted(token for token in named if token is not None)

    @cached_property
    def encoder_fingerprint(self) -> str:
        return fingerprint(self.folder, ENCODER_WEIGHTS)

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """What the model's authors recommend. A request overrides it."""
        names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
        return {name: value for name, value in self.generation.to_diff_dict().items() if name in names and value}
