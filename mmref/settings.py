"""What an operator can set, and the fixed limits on a request."""

from typing import Any

from msgspec import Struct

from mmref.topology import Pattern

MIB = 1 << 20


class Limits(Struct, frozen=True):
    """Each is checked before the work that it guards. `/model_info` reports them."""

    body_bytes: int = 128 * MIB
    json_values: int = 1_000_000
    parsed_values: int = 65_536
    text_characters: int = 4_000_000
    media_items: int = 256
    media_bytes: int = 512 * MIB  # all items of a request together
    bytes_in_flight: int = 2048 * MIB  # bodies and media of all requests together
    fetch_seconds: int = 30
    redirects: int = 5
    image_pixels: int = 120_000_000
    video_frame_pixels: int = 7680 * 4320
    video_seconds: int = 4 * 3600
    video_packets: int = 1_000_000
    sampled_frames: int = 256
    sampled_pixels: int = 160_000_000  # all sampled frames of a video; larger ones are scaled down


LIMITS = Limits()


class Settings(Struct, frozen=True):
    """The options of `mmref serve`, which documents them. Every worker gets a copy."""

    model: str
    pattern: str = "EPD"
    served_model_name: str | None = None
    enable_multimodal: bool = False
    enable_mm_embeds: bool = False
    mm_processor_kwargs: dict[str, Any] = {}
    allowed_media_hosts: tuple[str, ...] = ()
    allowed_local_media_paths: tuple[str, ...] = ()

    device: str = "auto"
    dtype: str = "auto"
    threads: int | None = None
    vision_attention: str | None = None
    cuda_ipc: bool = False
    fast_paths: bool = True
    kv_cache_tokens: int | None = None
    prefill_chunk: int | None = None
    max_running: int = 64
    encoder_cache_mib: int = 256

    max_requests: int = 256
    request_timeout: float = 600
    stall_timeout: float = 60

    @property
    def topology(self) -> Pattern:
        return Pattern.parse(self.pattern)
