"""What mmref has to know about each model family beyond what transformers can tell it."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from mmref.errors import RequestError, UserError
from mmref.limits import LIMITS

Modality: TypeAlias = Literal["image", "video", "audio"]

VIDEO_OPTIONS = ("fps", "num_frames")
PIXEL_BOUNDS = ("min_pixels", "max_pixels")  # for an image, and for each frame of a video
VIDEO_TOKENS = 12_288  # what Qwen3-VL allows a video, and what Qwen's own loader gives 32 frames
NO_TILING = {"do_image_splitting": False, "do_pan_and_scan": False, "max_patches": 1}


@dataclass(frozen=True)
class Family:
    name: str
    modalities: tuple[Modality, ...]
    options: tuple[str, ...] = ()  # the mm_processor_kwargs that its image processor takes
    # The axis of the pixel tensor along which tiles or frames are independent, and can be encoded a few at a time.
    tile_axes: dict[Modality, int] = field(default_factory=dict)
    # What the processor would report for an image of one tile, if the expansion is more than a run of pads.
    one_tile: dict[str, Any] | None = None
    shortcuts: dict[str, Any] = field(default_factory=dict)  # processor options that save work and change no pixel
    grids: bool = False  # positions depend on each item's grid of patches (M-RoPE)
    bounds_whole_video: bool = False  # its video processor's `size` is for all frames together, not for each
    bidirectional: bool = False  # an image's tokens also attend to its later tokens
    paged: bool = True  # false if some layers keep recurrent state, or need a stock cache to know their position

    @property
    def all_options(self) -> list[str]:
        return [*self.options, *(VIDEO_OPTIONS if "video" in self.modalities else ())]


def _smolvlm(name: str, *modalities: Modality) -> Family:
    axes, one_tile = dict.fromkeys(modalities, 1), {"rows": [[0]], "cols": [[0]]}
    return Family(name, modalities, ("do_image_splitting", "size"), axes, one_tile, {"do_pad": False})


def _qwen(name: str, paged: bool = True, whole: bool = True) -> Family:
    return Family(name, ("image", "video"), PIXEL_BOUNDS, grids=True, bounds_whole_video=whole, paged=paged)


# Keyed by `model_type`. A family that is not listed may have a quirk that gives wrong answers with no error.
FAMILIES = {
    "idefics3": _smolvlm("SmolVLM", "image"),
    "smolvlm": _smolvlm("SmolVLM2", "image", "video"),
    "llava": Family("LLaVA 1.5", ("image",)),
    "llava_next_video": Family("LLaVA-NeXT-Video", ("image", "video"), tile_axes={"video": 1}),
    "qwen2_vl": _qwen("Qwen2-VL", whole=False),
    "qwen2_5_vl": _qwen("Qwen2.5-VL", whole=False),
    "qwen3_vl": _qwen("Qwen3-VL"),
    "qwen3_vl_moe": _qwen("Qwen3-VL MoE"),
    "qwen3_5": _qwen("Qwen3.5", paged=False),
    "qwen3_5_moe": _qwen("Qwen3.5 MoE", paged=False),
    "gemma3": Family("Gemma 3", ("image",), ("do_pan_and_scan",), {"image": 0}, {"num_crops": [0]}, bidirectional=True),
    "llama4": Family("Llama 4", ("image",), ("max_patches",), {"image": 0}, {"aspect_ratios": [(1, 1)]}, paged=False),
    "qwen2_audio": Family("Qwen2-Audio", ("audio",)),
}


def family_of(model_type: object) -> Family:
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        known = ", ".join(family.name for family in FAMILIES.values())
        raise UserError(f"mmref does not serve the model type {model_type!r}; it serves {known}")
    return FAMILIES[model_type]


def check_options(options: dict[str, Any], known: list[str]) -> None:
    if unknown := [f"mm_processor_kwargs.{name}" for name in options if name not in known]:
        takes = ", ".join(known) or "none"
        raise RequestError(f"{unknown[0]}: this model has no such option; it takes {takes}", param=unknown[0])


def options_for(modality: Modality, options: dict[str, Any]) -> dict[str, Any]:
    """Those that bear on an item. The others must not be part of its cache key."""
    if modality == "video":
        return {name: value for name, value in options.items() if name in VIDEO_OPTIONS + PIXEL_BOUNDS}
    return {name: value for name, value in options.items() if name not in VIDEO_OPTIONS}


def video_tokens(context: int) -> int:
    """The most rows of embeddings that a video gives by default. The rest of the context is for text and the answer."""
    return min(VIDEO_TOKENS, context * 3 // 4)


def pixel_bounds(options: dict[str, Any], least: int, most: int) -> tuple[int, int]:
    """The bounds on an area. A default gives way to an option that contradicts it."""
    most = options.get("max_pixels", max(most, options.get("min_pixels", 0)))
    return min(options.get("min_pixels", least), most), most


def video_bounds(
    options: dict[str, Any], default: tuple[int, int], whole: bool, frames: int, budget: int
) -> tuple[int, int]:
    """The bounds for Qwen's video processor, which like its `default` are on the `whole` video or on each frame.

    `frames` includes padding, and `budget` is the pixels of all frames together unless an option asks for more.
    """
    spanned = frames if whole else 1
    asked = {name: options[name] * spanned for name in PIXEL_BOUNDS if name in options}
    least, most = pixel_bounds(asked, default[0], min(default[1], budget * spanned // frames))
    limit = LIMITS.sampled_pixels * spanned // frames  # `min_pixels` must not enlarge frames without bound
    return min(least, limit), min(most, limit)


def no_tiling(known: list[str]) -> dict[str, Any]:
    """The options that make an image as cheap as this model allows."""
    return {name: value for name, value in NO_TILING.items() if name in known}
