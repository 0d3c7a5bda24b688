"""How strong each cell's evidence is, and the recorded runs behind "ran"."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgspec

from mmref.tools.catalogue import BACKENDS, Deployment, InputForm, Modality, Support, versions

Level = Literal["ran", "parsed", "documented", "no"]

RUNS = Path(__file__).with_name("runs.json")


class Finding(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    problem: str
    confirmed: bool  # its saved requests, sent again, got what the report says that they got


class Outcome(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How one probe ended."""

    status: Literal["pass", "fail", "not testable"]
    detail: str = ""
    unchecked: list[str] = []
    findings: list[Finding] = []


class Run(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """`mmref verify` on a real engine."""

    name: str
    script: str  # the example that started the engine, if one did
    sha256: str
    model: str
    hardware: str
    versions: dict[str, str]
    date: str
    command: str
    baseline_command: str
    seed: int
    probes: dict[str, Outcome]
    without_fix_for: str = ""  # a pitfall's name, where its fix was taken out of the script to show the fault

    def passed(self, probe: str) -> bool:
        return probe in self.probes and self.probes[probe].status == "pass"

    @property
    def follows_images(self) -> bool:
        return self.passed("pictures")

    @property
    def agrees(self) -> bool:
        return self.passed("baseline")


@dataclass(frozen=True)
class Evidence:
    level: Level
    support: Support
    run: Run | None = None


def runs() -> list[Run]:
    return msgspec.json.decode(RUNS.read_bytes(), type=list[Run])


def script_hash(script: Path) -> str:
    # Read as text, so that a checkout with CRLF line ends has the same hash.
    return hashlib.sha256(script.read_text(encoding="utf-8").encode()).hexdigest()


def of_pattern(deployment: Deployment, root: Path) -> Evidence:
    """`root` is the checkout that holds `examples/`."""
    return _evidence(deployment.support, _passing_run(deployment, root))


def of_modality(deployment: Deployment, modality: Modality, root: Path) -> Evidence:
    run = _passing_run(deployment, root) if modality == "image" else None
    return _evidence(deployment.media[modality].support, run)


def of_input(backend: str, form: InputForm, root: Path) -> Evidence:
    run = _passing_run(BACKENDS[backend].deployment("EPD"), root) if form == "data_url" else None
    return _evidence(BACKENDS[backend].inputs[form], run)


def _evidence(support: Support, run: Run | None) -> Evidence:
    if not support.supported:
        return Evidence("no", support)
    return Evidence("ran" if run else "parsed" if support.symbols else "documented", support, run)


def _passing_run(deployment: Deployment, root: Path) -> Run | None:
    """A run counts while the script and the pinned releases are the ones that it used."""
    script = deployment.script
    if script is None or not (root / script).is_file():
        return None
    digest, pinned = script_hash(root / script), versions(deployment.backend)
    for run in runs():
        current = (run.script, run.sha256) == (script, digest) and pinned.items() <= run.versions.items()
        if current and not run.without_fix_for and run.follows_images and run.agrees:
            return run
    return None
