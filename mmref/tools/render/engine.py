"""The part of a worker's command line that is the same in every format."""

import json
import re
from importlib import resources
from typing import Any, NamedTuple

from mmref.errors import UserError
from mmref.tools.catalogue import Pitfall, WorkerRole
from mmref.tools.catalogue.families import QWEN_2_AUDIO, ModelGroup, architectures_in, group_of
from mmref.tools.render.options import Options

# Dynamo's frontend takes the tokenizer's chat template. For these families only the processor's has a place for media.
CHAT_TEMPLATES = {QWEN_2_AUDIO: "qwen2_audio.jinja"}


class ChatTemplate(NamedTuple):
    family: ModelGroup
    text: str


def chat_template(options: Options) -> ChatTemplate | None:
    """The template that Dynamo's frontend needs in place of the model's own, unless the user gives one."""
    family = group_of(options.model)
    given = any(word.startswith("--custom-jinja-template") for words in options.extra.values() for word in words)
    if not family or family not in CHAT_TEMPLATES or given or options.standalone or options.engine.formats_prompt:
        return None
    file = resources.files("mmref.tools.render") / "templates" / CHAT_TEMPLATES[family]
    return ChatTemplate(family, file.read_text(encoding="utf-8"))


def parallelism(options: Options, stages: str) -> list[str]:
    launcher, words = options.launcher, []
    if options.gpus(stages) > 1:
        words += [launcher.tensor_parallel, str(options.gpus(stages))]
    if options.ep.get(stages, 1) > 1:
        size = [] if options.engine.experts_on_all_gpus else [str(options.ep[stages])]
        words += [launcher.expert_parallel, *size]
    return words


def processor_flags(options: Options, processor: dict[str, Any]) -> tuple[str, ...]:
    """The processor's options, as this engine takes them."""
    if not processor:
        return ()
    if not (flag := options.engine.processor_flag):
        raise UserError(f"{options.engine.title} has no flag for --mm-processor-kwargs: send them in --extra-body")
    return flag, compact({options.engine.processor_key: processor} if options.engine.processor_key else processor)


def pitfall(options: Options, worker: WorkerRole) -> Pitfall | None:
    """A fault that a flag on this worker fixes, for some models."""
    known = () if options.standalone else options.engine.pitfalls
    return next((each for each in known if each.fix and each.stages == worker.stages), None)


def affects(fault: Pitfall, model: str) -> bool:
    return bool(re.search(fault.models, model.lower()) or set(architectures_in(model)) & set(fault.architectures))


def fix(fault: Pitfall, extra: tuple[str, ...]) -> list[str]:
    """The fix as flag and JSON. It comes last and so replaces the user's own value, whose keys it must keep."""
    assert fault.fix and fault.fix.value
    name = fault.fix.name
    theirs: Any = {}
    for word, following in zip(extra, (*extra[1:], ""), strict=False):
        flag, equals, value = word.partition("=")
        flag, dot, _ = flag.replace("_", "-").partition(".")
        if flag == name:
            try:
                theirs = None if dot else json.loads(value if equals else following)
            except (ValueError, RecursionError):
                theirs = None
            if not isinstance(theirs, dict):
                raise UserError(f"--extra: give {name} as one JSON object, so that the encoder's own keys can join it")
    return [name, compact(theirs | json.loads(fault.fix.value))]


def compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))
