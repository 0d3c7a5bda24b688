"""Kimi K3's media pads: the chat template writes one pad token for an image, and the processor needs other text."""

import re

from transformers.utils.chat_template_utils import _CONTROL_TOKEN_START

from mmref.errors import RequestError, UserError
from mmref.server.models.checkpoint import Checkpoint


class MediaPads:
    """For a checkpoint whose config has `image_placeholder`. That text, often several tokens, replaces each pad."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        pad_id = getattr(checkpoint.config, "media_placeholder_token_id", None)
        if type(pad_id) is not int or pad_id not in checkpoint.tokenizer.added_tokens_decoder:
            raise UserError(f"the config's media_placeholder_token_id must be the id of an added token, not {pad_id!r}")
        text, needed = checkpoint.config.image_placeholder, checkpoint.placeholder("image")
        if not isinstance(text, str) or text.count(needed) != 1:
            raise UserError(f"the config's image_placeholder must be text that holds {needed} once, not {text!r}")
        self.image_placeholder = text
        self.token: str = checkpoint.tokenizer.convert_ids_to_tokens(pad_id)
        self.pattern = re.compile(f"(?<!{_CONTROL_TOKEN_START}){re.escape(self.token)}")  # not one that a user typed

    def swap(self, prompt: str, images: int) -> str:
        """A prompt that has no pads is left as it is, since its template may have written the placeholders itself."""
        pieces = self.pattern.split(prompt)
        if not images or not (pads := len(pieces) - 1):
            return prompt
        if pads != images:
            message = f"the model's chat template wrote {pads} media pads for {images} images"
            raise RequestError(message, param="messages")
        return self.image_placeholder.join(pieces)
