"""The body of a chat request. A field that could change the answer is either implemented or refused."""

import codecs
import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetJsonSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import PydanticCustomError, from_json

from mmref.errors import RequestError
from mmref.limits import LIMITS

ANY_VALUE = ()
NO_EFFECT = "Accepted, and has no effect."
NOT_IMPLEMENTED = "this option is not implemented; leave it out, or send {advice}"
PLAIN_WORDS = {"extra_forbidden": "this option is not implemented", "model_type": "Input should be an object"}


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)

    # Fields of OpenAI's and vLLM's schemas that are not implemented, each with the values that mean "off".
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_for_nothing(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {name: value for name, value in data.items() if value is not None}
        for name in sorted(given.keys() & cls.neutral.keys()):
            value, allowed = given.pop(name), cls.neutral[name]
            if allowed and value not in allowed:
                advice = " or ".join(map(json.dumps, allowed))
                raise PydanticCustomError("not_implemented", NOT_IMPLEMENTED, {"name": name, "advice": advice})
        return given

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: Any, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        schema = handler(core_schema)
        for name, allowed in cls.neutral.items():
            values = {"enum": list(allowed)} if allowed else {}
            handler.resolve_ref_schema(schema)["properties"][name] = values | {"description": NO_EFFECT}
        return schema

    @classmethod
    def parse(cls, body: bytes) -> Self:
        if sum(map(body.count, (b",", b"[", b"{"))) > LIMITS.json_values:
            raise RequestError(f"the body has more than {LIMITS.json_values:,} commas and brackets", 413)
        try:
            data = from_json(body.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
        except ValueError as problem:
            raise RequestError(f"the body: Invalid JSON: {problem}") from None
        _check_size(data)
        try:
            return cls.model_validate(data)
        except ValidationError as errors:
            error = errors.errors(include_input=False, include_url=False)[0]
        # pydantic also names the member of a union that it chose, which is no part of the path.
        path = [key for n, key in enumerate(error["loc"]) if not (n == 4 and error["loc"][2] == "content")]
        if error["type"] == "not_implemented":
            path.append(error["ctx"]["name"])
        param = "".join(f"[{key}]" if isinstance(key, int) else f".{key[:100]}" for key in path).lstrip(".")
        message = PLAIN_WORDS.get(error["type"], error["msg"][:300])
        raise RequestError(f"{param or 'the body'}: {message}", param=param or None)


def _check_size(data: Any) -> None:
    """Bound the number of values. Even a tiny one takes microseconds to validate and to pass through the template."""
    values = [data]
    for value in values:
        values.extend(value.values() if isinstance(value, dict) else value if isinstance(value, list) else ())
        if len(values) > LIMITS.parsed_values:
            raise RequestError(f"the body has more than {LIMITS.parsed_values:,} JSON values; send fewer messages", 413)


def _wrap(wrapper: Any) -> BeforeValidator:
    """Accept a bare string as the short form of a field."""
    return BeforeValidator(lambda value: wrapper(value) if isinstance(value, str) else value)


class Size(Strict):
    longest_edge: int = Field(ge=64, le=3072)


class ProcessorOptions(Strict):
    """Options for the model's processor. `/model_info` lists those that the served model takes."""

    do_image_splitting: bool | None = None
    """SmolVLM: false gives one tile an image, in place of up to 17."""
    size: Size | None = None
    """SmolVLM: the length to which an image's longer side is scaled before it is cut into tiles."""
    min_pixels: int | None = Field(default=None, ge=1024, le=1 << 24)
    """Qwen: smaller images and video frames are scaled up to this area."""
    max_pixels: int | None = Field(default=None, ge=1024, le=1 << 24)
    """Qwen: larger images and video frames are scaled down to this area."""
    do_pan_and_scan: bool | None = None
    """Gemma 3: add crops of an image that is far from square."""
    max_patches: int | None = Field(default=None, ge=1, le=32)
    """Llama 4: the most tiles an image."""
    fps: float | None = Field(default=None, gt=0, le=60)
    """Video: frames to sample for each second, up to the model's default number."""
    num_frames: int | None = Field(default=None, ge=1, le=LIMITS.sampled_frames)
    """Video: sample this many frames, whatever the length."""


class Link(Strict):
    url: str
    """An `https`, `http`, `data` or `file` URL."""


class ImageLink(Link):
    detail: Literal["auto", "low", "high", "original"] = "auto"
    """`low` scales the image to fit 512 pixels and does not tile it."""


class InlineAudio(Strict):
    data: str
    """The file in base64."""
    format: str = ""
    """Any value: the format is read from the data."""


class ContentPart(Strict):
    neutral: ClassVar = {"prompt_cache_breakpoint": ANY_VALUE, "cache_control": ANY_VALUE, "uuid": ANY_VALUE}


class TextPart(ContentPart):
    type: Literal["text"]
    text: str


class ImagePart(ContentPart):
    type: Literal["image_url"]
    image_url: Annotated[ImageLink, _wrap(lambda url: {"url": url})]


class VideoPart(ContentPart):
    type: Literal["video_url"]
    video_url: Annotated[Link, _wrap(lambda url: {"url": url})]


class AudioPart(ContentPart):
    type: Literal["audio_url"]
    audio_url: Annotated[Link, _wrap(lambda url: {"url": url})]


class InlineAudioPart(ContentPart):
    type: Literal["input_audio"]
    input_audio: InlineAudio


class ImageEmbedsPart(ContentPart):
    type: Literal["image_embeds"]
    image_embeds: str
    """A safetensors file, in base64 or as a URL. Needs `--enable-mm-embeds`."""


class VideoEmbedsPart(ContentPart):
    type: Literal["video_embeds"]
    video_embeds: str


class AudioEmbedsPart(ContentPart):
    type: Literal["audio_embeds"]
    audio_embeds: str


MediaPart = ImagePart | VideoPart | AudioPart | InlineAudioPart | ImageEmbedsPart | VideoEmbedsPart | AudioEmbedsPart
Part = Annotated[TextPart | MediaPart, Field(discriminator="type")]


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Part], _wrap(lambda text: [{"type": "text", "text": text}])] = []
    """A string, or a list of parts."""
    name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    """Calls made in earlier turns. The chat template decides how they are shown."""

    neutral: ClassVar = {"annotations": ANY_VALUE} | dict.fromkeys(["refusal", "reasoning", "reasoning_content"], ("",))


class StreamOptions(Strict):
    include_usage: bool = False
    """Send a last chunk with `usage` and no choices."""

    neutral: ClassVar = {"include_obfuscation": ANY_VALUE, "continuous_usage_stats": (False,)}


TokenId = Annotated[int, Field(ge=0)]
StopString = Annotated[str, Field(min_length=1, max_length=1000)]


class ChatRequest(Strict):
    messages: list[ChatMessage] = Field(min_length=1)
    model: str | None = None
    """If given, it must be the served model's name."""
    max_completion_tokens: int | None = Field(default=None, ge=1, le=1 << 31)
    """The answer also ends, with `length`, when the context is full."""
    max_tokens: int | None = Field(default=None, ge=1, le=1 << 31)
    """The older name of `max_completion_tokens`."""
    n: int = Field(1, ge=1, le=64)
    """How many answers. They share the prompt's work."""
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = Field(default=None, ge=0, le=2)
    """0 is greedy. This and the next four default to the checkpoint's generation config, or else to no effect."""
    top_p: float | None = Field(default=None, ge=0, le=1)
    top_k: int | None = Field(default=None, ge=-1, le=1 << 31)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    """Applies to tokens of the prompt and of the answer."""
    presence_penalty: float = Field(0, ge=-2, le=2)
    """Applies to tokens of the answer, as does `frequency_penalty`."""
    frequency_penalty: float = Field(0, ge=-2, le=2)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = Field({}, max_length=1024)
    seed: int | None = Field(default=None, ge=-(1 << 63), lt=1 << 64)
    """The same seed gives the same answer in every pattern."""
    stop: Annotated[list[StopString], _wrap(lambda text: [text] if text else [])] = Field([], max_length=32)
    stop_token_ids: list[TokenId] = Field([], max_length=256)
    ignore_eos: bool = False
    logprobs: bool = False
    """Report the model's own logprobs, before penalties and temperature."""
    top_logprobs: int = Field(0, ge=0, le=20)
    return_token_ids: bool = False
    """Add `prompt_token_ids`, and `token_ids` to each choice."""
    mm_processor_kwargs: ProcessorOptions = ProcessorOptions()
    """Overrides the server's `--mm-processor-kwargs`, option by option."""

    neutral: ClassVar = {
        # Labels and hints, which cannot change an answer.
        **dict.fromkeys(["user", "metadata", "safety_identifier", "service_tier", "prediction"], ANY_VALUE),
        **dict.fromkeys(["prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"], ANY_VALUE),
        **dict.fromkeys(["request_id", "session_id", "stream_interval"], ANY_VALUE),
        # Settings of a feature that is itself refused below.
        **dict.fromkeys(["parallel_tool_calls", "truncation_side"], ANY_VALUE),
        # Switches that are off, lists and objects that are empty, and defaults.
        **dict.fromkeys(["store", "echo", "use_beam_search", "continue_final_message", "add_special_tokens"], (False,)),
        **dict.fromkeys(["include_stop_str_in_output", "return_tokens_as_token_ids", "return_prompt_text"], (False,)),
        **dict.fromkeys(["add_generation_prompt", "include_reasoning"], (True,)),
        **dict.fromkeys(["skip_special_tokens", "spaces_between_special_tokens"], (True,)),
        **dict.fromkeys(["tools", "functions", "bad_words", "documents"], ([],)),
        **dict.fromkeys(["chat_template_kwargs", "media_io_kwargs", "vllm_xargs"], ({},)),
        **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
        **dict.fromkeys(["priority", "min_tokens"], (0,)),
        **dict.fromkeys(["best_of", "length_penalty"], (1,)),
        "modalities": (["text"], []),
        "response_format": ({"type": "text"},),
        "reasoning_effort": ("none",),
        "verbosity": ("medium",),
    }
