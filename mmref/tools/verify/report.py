"""What a run finds. As JSON, it is both the output for CI and a baseline for later runs."""

import json
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from mmref.errors import UserError
from mmref.tools.verify.answers import Answer

Status = Literal["pass", "fail", "not testable"]

LARGEST_BASELINE = 16 << 20


class Exchange(Struct):
    sent: str
    received: str
    request_file: str


class Finding(Struct):
    problem: str
    exchanges: list[Exchange]  # in the order that reproduces it


class ProbeResult(Struct):
    name: str
    status: Status
    detail: str
    unchecked: list[str] = []
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    findings: list[Finding] = []
    likely_cause: str = ""
    link: str = ""


class BaselineAnswers(Struct):
    """A deployment's answers to the requests by which deployments are compared."""

    owner: str
    noise: float
    answers: dict[str, Answer]


class VerifyReport(Struct):
    url: str
    model: str
    seed: int
    ok: bool = True
    probes: list[ProbeResult] = []
    reference: BaselineAnswers | None = None

    def json(self) -> str:
        return json.dumps(msgspec.to_builtins(self), indent=2)


def read_reference(path: Path) -> BaselineAnswers:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_BASELINE + 1)
        if len(data) > LARGEST_BASELINE:
            raise ValueError(f"it is larger than {LARGEST_BASELINE >> 20} MiB")
        # The standard parser also takes the byte order marks and UTF-16 that a shell on Windows writes.
        reference = msgspec.convert(json.loads(data), VerifyReport).reference
    except OSError as error:
        raise UserError(f"--baseline {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"--baseline {path} is not a report from `mmref verify --json`: {error}") from None
    if not (reference and reference.answers and all(each.reply.choices for each in reference.answers.values())):
        raise UserError(f"--baseline {path} holds no answers: its run skipped the baseline probe, or got none")
    return reference
