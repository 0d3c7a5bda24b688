"""Faults that no single flag shows: a worker's settings together, and the workers of one deployment together."""

import json
import re
import shlex
from collections.abc import Iterator

from mmref.errors import UserError
from mmref.tools.catalogue import PITFALLS
from mmref.tools.catalogue.snapshots.old import (
    KV,
    KV_ROLES,
    MODE,
    SGLANG,
    SGLANG_ALONE,
    TRTLLM,
    VLLM,
    VLLM_ALONE,
    kv_flag,
)
from mmref.tools.check.arguments import Arguments
from mmref.tools.check.flags import old_row
from mmref.tools.check.notes import Note, unchecked
from mmref.tools.check.text import UNKNOWN
from mmref.topology import Pattern

# What the commands refuse once parsing is over: (commands, this flag, that flag).
NEEDS = (
    ((SGLANG,), "--dedicated-mm-encoder", "--enable-multimodal"),
    (VLLM_ALONE, "--enable-auto-tool-choice", "--tool-call-parser"),
    (VLLM_ALONE, "--enable-log-outputs", "--enable-log-requests"),
    (SGLANG_ALONE, "--enable-prefix-mm-cache", "--encoder-only"),
)
EXCLUDES = (
    ((SGLANG,), "--dedicated-mm-encoder", "--frontend-decoding"),
    ((SGLANG,), "--tool-call-parser", "--dyn-tool-call-parser"),
    (SGLANG_ALONE, "--encoder-only", "--language-only"),
)

# By command: the flag that ties a worker to the encoders.
ROUTES = {VLLM: "--route-to-encoder", SGLANG: "--dedicated-mm-encoder", TRTLLM: "--encode-endpoint"}
ROUTES["mmref.dynamo"] = ROUTES[VLLM]
ROUTES |= dict.fromkeys(SGLANG_ALONE, "--language-only") | dict.fromkeys(VLLM_ALONE, "--ec-transfer-config")


def role(worker: Arguments) -> str:
    """`encode`, `prefill`, `decode`, another mode or none, or UNKNOWN."""
    if any(re.match("--multimodal|.*-worker$", use.name) and old_row(worker, use) for use in worker.uses):
        return UNKNOWN
    if worker.on("--encoder-only") or worker.json("--ec-transfer-config").get("ec_role") == "ec_producer":
        return "encode"
    return UNKNOWN if UNKNOWN in worker.text(MODE) else worker.text(MODE)


def judge_worker(worker: Arguments) -> Iterator[Note]:
    command, mode = worker.launch.command, role(worker)
    if worker.last("--help"):
        return
    for commands, this, that in NEEDS:
        if command in commands and worker.on(this) and not worker.on(that):
            yield Note(worker.at(this), "needs-flag", f"`{this}` needs `{that}`", f"add `{that}`").unless(worker.hidden)
    for commands, this, that in EXCLUDES:
        if command in commands and worker.on(this) and worker.on(that):
            yield Note(worker.at(that), "conflict", f"`{this}` and `{that}` exclude each other", "drop one")
    if command == SGLANG and worker.on(ROUTES[SGLANG]) and mode not in ("pd", *KV_ROLES, UNKNOWN):
        message = f"`{ROUTES[SGLANG]}` needs `{MODE}` to be `pd`, `prefill` or `decode`"
        yield Note(worker.at(ROUTES[SGLANG]), "conflict", message, "set one, or drop the flag").unless(worker.hidden)
    if command in SGLANG_ALONE and mode == "encode" and worker.text(MODE) in KV_ROLES:
        yield Note(worker.at(MODE), "conflict", f"`--encoder-only` and `{MODE}` exclude each other", "drop one")
    if command == VLLM and mode in KV_ROLES:
        yield from _kv(worker, mode)
    if command == VLLM and mode != "decode" and worker.on(ROUTES[VLLM]) and not worker.on("--enable-mm-embeds"):
        message = "this worker gets embeddings from the encoder, and vLLM will refuse them"
        yield Note(worker.at(ROUTES[VLLM]), "needs-flag", message, "add `--enable-mm-embeds`").unless(worker.hidden)
    if mode == "encode":
        yield from _pitfalls(worker)
    pattern = worker.text("--pattern") if command.startswith("mmref") else None
    if pattern and UNKNOWN not in pattern and (command, pattern.lower()) != ("mmref demo", "all"):
        try:
            Pattern.parse(pattern)
        except UserError as error:
            message, _, fix = str(error).rpartition(": ")
            yield Note(worker.at("--pattern"), "bad-value", message, fix)


def _kv(worker: Arguments, mode: str) -> Iterator[Note]:
    given, at, fix = worker.json(KV).get("kv_role"), worker.at(MODE), f"add `{kv_flag(mode)}`"
    if given in KV_ROLES.values() and given != KV_ROLES[mode]:
        yield Note(worker.at(KV), "conflict", f"a {mode} worker has `kv_role` `{given}`", f"use `{KV_ROLES[mode]}`")
    elif worker.last(KV) or worker.text("--connector") not in ("", "none"):  # that is reported as removed
        return
    elif mode == "prefill":
        message = "a prefill worker with no KV connector will not start"
        yield Note(at, "no-kv-connector", message, fix).unless(worker.hidden)
    else:
        message = "a decode worker with no KV connector cannot take the KV from prefill"
        yield Note(at, "no-kv-connector", message, fix, "warning").unless(worker.hidden)


def _pitfalls(encoder: Arguments) -> Iterator[Note]:
    model = encoder.text("--model").lower()
    for pitfall in PITFALLS:
        if encoder.launch.command != f"dynamo.{pitfall.backend}" or pitfall.stages != "E":
            continue
        fix, hidden = pitfall.advice, ""
        if flag := pitfall.fix:
            if json.loads(flag.value or "{}").items() <= encoder.json(flag.name).items():
                continue
            fix = f"add `{shlex.join(flag.argv)}` to {pitfall.advice}"
            hidden = f"`{flag.name}`" if UNKNOWN in encoder.text(flag.name) else encoder.hidden
        if re.search(pitfall.models, model):
            message = f"this will return 200 and answer wrongly: {pitfall.symptom} ({pitfall.cause})"
            yield Note(encoder.at(MODE), pitfall.name, message, fix).unless(hidden)
        elif pitfall.fix and (
            UNKNOWN in model or (model.startswith(("/", ".")) and not re.search("qwen3|llava", model))
        ):
            yield unchecked(encoder.at("--model"), "whether a separate encoder answers rightly for this model")


def judge_routes(workers: list[Arguments]) -> Iterator[Note]:
    """The other half of a deployment may be in another file, so each rule needs signs that this one is whole."""
    for route in dict.fromkeys(ROUTES.values()):
        kin = [(worker, role(worker)) for worker in workers if ROUTES.get(worker.launch.command) == route]
        if any(mode == UNKNOWN for _, mode in kin):
            continue
        encoders = [worker for worker, mode in kin if mode == "encode"]
        callers = [worker for worker, mode in kin if mode not in ("encode", "decode")]
        routed = [worker for worker, mode in kin if mode != "encode" and worker.on(route)]
        hidden = next((worker.hidden for worker in callers if worker.hidden), "")
        if encoders and callers and not routed:
            message, fix = (
                "no worker routes to this encoder, so it will sit idle",
                f"give `{route}` to the worker that prefills",
            )
            yield Note(encoders[0].at(MODE), "unused-encoder", message, fix).unless(hidden)
        elif routed and not encoders and any(each.launch.command == "dynamo.frontend" for each in workers):
            message, fix = f"`{route}` needs an encode worker, and none starts here", f"start one with `{MODE} encode`"
            yield Note(routed[0].at(route), "no-encoder", message, fix, "warning").unless(hidden)
