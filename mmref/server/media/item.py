"""Naming a media item by its content."""

import hashlib
from typing import Any

import msgspec

from mmref.families import Modality
from mmref.server.messages import Media


def media_item(
    modality: Modality, data: bytes, options: dict[str, Any], label: str, precomputed: bool = False
) -> Media:
    """`mm_hash` covers all that the embeddings depend on. It leaves out the URL, whose content may change."""
    digest = hashlib.sha256(msgspec.json.encode([modality, precomputed, options], order="sorted"))
    digest.update(data)
    return Media(modality, data, options, digest.hexdigest(), label, precomputed)
