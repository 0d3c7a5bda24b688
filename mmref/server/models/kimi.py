"""Kimi K3's media pads, for prompts that arrive as token ids.

A frontend writes one pad token for each image. The engine expects the checkpoint's placeholder, which is several.
"""

from collections.abc import Mapping
from typing import Any


def splice(tokens: list[int], pad: int, replacement: list[int]) -> list[int]:
    """A new list with `replacement` for each `pad`. It loops once for each pad, not for each token."""
    result: list[int] = []
    start = 0
    for _ in range(tokens.count(pad)):
        end = tokens.index(pad, start)
        result += tokens[start:end]
        result += replacement
        start = end + 1
    return result + tokens[start:]


class KimiPads:
    """`config` and `tokenizer` may be set later, since an engine often has them only once it has started."""

    def __init__(self, config: Any, tokenizer: Any, unified_vision_chunk: bool | None = None) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.unified_vision_chunk = unified_vision_chunk
        self._settled = False
        self._mapping: tuple[int, list[int]] | None = None

    def expand(self, tokens: list[int], media: Mapping[str, Any] | None) -> list[int]:
        """Returns `tokens` itself if there is nothing to change."""
        unified = self.unified_vision_chunk
        if unified is None:
            unified = getattr(self.config, "use_unified_vision_chunk", False)
        payload = (media or {}).get("vision_chunk" if unified else "image")
        images = len(payload) if isinstance(payload, list | tuple) else int(payload is not None)
        if not images or not (mapping := self._resolve()):
            return tokens
        pad, placeholder = mapping
        pads = tokens.count(pad)
        if pads == 0:  # the prompt is already in the native form
            return tokens
        if pads != images:
            raise ValueError(f"the prompt has {pads} media pads for {images} images")
        return splice(tokens, pad, placeholder)

    def _resolve(self) -> tuple[int, list[int]] | None:
        """Remembers a success or a definite "not K3". A missing config and any error are tried again next time."""
        if not self._settled and (model_type := getattr(self.config, "model_type", None)):
            self._mapping = self._read_mapping() if model_type == "kimi_k3" else None
            self._settled = True
        return self._mapping

    def _read_mapping(self) -> tuple[int, list[int]]:
        pad = getattr(self.config, "media_placeholder_token_id", None)
        text = getattr(self.config, "image_placeholder", None)
        if type(pad) is not int:
            raise ValueError(f"media_placeholder_token_id must be an integer, not {pad!r}")
        if not isinstance(text, str) or not text:
            raise ValueError(f"image_placeholder must be a non-empty string, not {text!r}")
        if self.tokenizer is None:
            raise RuntimeError("Kimi K3's image placeholder cannot be encoded without a tokenizer")
        ids = list(self.tokenizer.encode(text, add_special_tokens=False))
        if not ids or any(type(token) is not int for token in ids):
            raise ValueError(f"image_placeholder must encode to token ids, not {ids!r}")
        return pad, ids
