"""What to render, and the combinations that cannot work."""

import re
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NoReturn

from mmref.errors import UserError
from mmref.tools.catalogue import BACKENDS, Backend, Deployment, Launcher, encoder_refusal
from mmref.tools.catalogue.launching import Feature, Orchestrator
from mmref.topology import Group, Pattern

Format = Literal["sh", "slurm", "k8s"]

MAX_PARALLEL = 256


@dataclass(frozen=True)
class Options:
    """`tp`, `ep` and `extra` are keyed by a worker's stages, such as "PD"."""

    backend: str
    pattern: Pattern
    model: str
    format: Format = "sh"
    standalone: bool = False
    tp: Mapping[str, int] = field(default_factory=dict)
    ep: Mapping[str, int] = field(default_factory=dict)
    extra: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    share_gpus: bool = False
    gpus_per_node: int = 8
    image: str = ""

    @property
    def engine(self) -> Backend:
        return BACKENDS[self.backend]

    @property
    def deployment(self) -> Deployment:
        return self.engine.deployment(self.pattern, self.standalone)

    @property
    def launcher(self) -> Launcher:
        return (self.standalone and self.engine.standalone_launcher) or self.engine.launcher

    @property
    def needs_proxy(self) -> bool:
        """Whether the user must supply a script that sends media to the encoders."""
        return bool(self.standalone and self.engine.wiring.encoder_proxy and "E" in self.pattern.workers)

    def gpus(self, stages: str) -> int:
        """How many GPUs one worker takes. Experts are spread over the same GPUs as the tensors."""
        return self.tp.get(stages) or self.ep.get(stages) or 1

    @property
    def inline_encoder(self) -> str:
        """The nearest pattern with no encode worker, as a flag."""
        if self.pattern.groups[0].stages != "E":
            return f"--pattern {self.pattern}"
        _, prefill, *rest = self.pattern.groups
        return f"--pattern {Pattern((Group('E' + prefill.stages, prefill.replicas), *rest))}"


def sizes(flag: str, values: Iterable[str], pattern: Pattern) -> dict[str, int]:
    """Read `2` or `P=2,D=4`. A bare number is for every worker but a separate encoder, unless that stage is named."""
    everywhere: dict[str, int] = {}
    named: dict[str, int] = {}
    for item in (item for value in values for item in value.split(",")):
        match = re.fullmatch(r"\s*(?:([EPD]+)\s*[=:]\s*)?([0-9]{1,9})\s*", item.upper())
        if not match or not 1 <= int(match[2]) <= MAX_PARALLEL:
            raise UserError(f"{flag} {item!r}: give a size from 1 to {MAX_PARALLEL}, as in 2 or P=2,D=4")
        if not match[1]:
            everywhere = {group.stages: int(match[2]) for group in pattern.groups if group.stages != "E"}
        for stages in _workers(match[1] or "", pattern):
            if named.setdefault(stages, int(match[2])) != int(match[2]):
                raise UserError(f"{flag}: {stages} is one worker in {pattern.name}, so its stages have one size")
    return everywhere | named


def extra_flags(values: Iterable[str], pattern: Pattern) -> dict[str, tuple[str, ...]]:
    """Read `--max-model-len 8192` for every worker, or `P: --enforce-eager` for those that host a stage."""
    extra: dict[str, tuple[str, ...]] = {}
    for value in values:
        match = re.match(r"\s*(\w[\w/,+ ]*?)\s*[:=]", value)
        if match and not set(match[1].upper()) <= set("EPD"):
            raise UserError(
                f"--extra {value!r}: {match[1]} names no stage. Put E, P or D before the flags, or nothing for every "
                "worker. Dynamo's frontend takes its options from DYN_ variables in the environment"
            )
        try:
            words = tuple(shlex.split(value[match.end() :] if match else value))
        except ValueError as error:
            raise UserError(f"--extra {value!r}: {str(error).lower()}") from None
        if any(re.fullmatch("[A-Z]{1,3}:", word) and after.startswith("--") for word, after in pairwise(words)):
            raise UserError(f"--extra {value!r}: give each stage an --extra of its own")
        for stages in _workers(match[1].upper() if match else "EPD", pattern):
            extra[stages] = extra.get(stages, ()) + words
    return extra


def _workers(stages: str, pattern: Pattern) -> list[str]:
    return [group.stages for group in pattern.groups if set(stages) & set(group.stages)]


def refuse(reason: str, nearest: str) -> NoReturn:
    raise UserError(f"{reason}; the nearest that works: {nearest}")


def validate(options: Options) -> None:
    """Raise for what no placement could make work."""
    for flag, text in (("--model", options.model), ("--container-image", options.image or "none")):
        if not text.strip() or text.startswith("-") or not text.isprintable():
            raise UserError(f"{flag} {text!r}: give a name or path on one line that does not start with a dash")
    for feature, refusal in options.engine.refuses.items():
        if _asks_for(options, feature):
            refuse(*refusal)
    deployment, title = options.deployment, options.engine.title
    if not deployment.support.supported:
        refuse(deployment.support.reason, f"{options.inline_encoder}, or the same pattern without --standalone")
    if options.standalone and options.format == "k8s":
        refuse("a DynamoGraphDeployment needs Dynamo", "leave out --standalone, or use --format slurm")
    replicated = options.pattern.name == "EPD" != str(options.pattern)
    if options.standalone and replicated and isinstance(options.engine.wiring.router, Orchestrator):
        command = options.launcher.command[0]
        refuse(f"{command} has no router for whole workers", "leave out --standalone, or use --pattern EPD")
    for stages, experts in options.ep.items():
        tensors = options.gpus(stages)
        if options.engine.experts_on_all_gpus and experts not in (1, tensors):
            refuse(f"{title} spreads experts over all of a worker's GPUs or none", f"--ep {stages}={tensors}")
        if tensors % experts:
            refuse(f"{title}'s expert parallelism must divide its tensor parallelism", f"--tp {stages}={experts}")
    if "E" in options.pattern.workers:
        _validate_encoder(options)
    elif options.share_gpus:
        refuse(f"{options.pattern.name} has no encode worker to share a GPU", "leave out --share-gpus")


def _asks_for(options: Options, feature: Feature) -> bool:
    return {
        "standalone": options.standalone,
        "k8s": options.format == "k8s",
        "parallelism": any(size > 1 for size in (*options.tp.values(), *options.ep.values())),
        "share_gpus": options.share_gpus,
        "flags_by_stage": len({options.extra.get(group.stages, ()) for group in options.pattern.groups}) > 1,
    }[feature]


def _validate_encoder(options: Options) -> None:
    if reason := encoder_refusal(options.backend, options.model, standalone=options.standalone):
        refuse(reason, options.inline_encoder)
    if options.ep.get("E", 1) > 1:
        refuse("an encoder has no experts", "name P or D in --ep")
    if options.gpus("E") > 1 and (options.share_gpus or not options.standalone):
        kind = "an encoder that shares a GPU" if options.share_gpus else "Dynamo's encode worker"
        encoders, *rest = options.pattern.groups
        more = Pattern((Group("E", encoders.replicas * options.gpus("E")), *rest))
        refuse(f"{kind} runs on one GPU", f"--pattern {more} with no --tp for E")
    if options.format == "k8s" and options.share_gpus:
        refuse("Kubernetes gives each pod whole GPUs", "leave out --share-gpus, or use --format slurm")
    if options.format == "k8s" and options.deployment.one_host:
        refuse(f"{options.deployment.one_host}, which do not cross pods", f"{options.inline_encoder}, or --format sh")
