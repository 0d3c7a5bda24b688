"""The one catalogue of what each backend supports. The site's matrices, the examples and `mmref render` read it.

`BACKENDS[name].deployment(pattern)` gives the workers, their flags, the request flow and who encodes each modality.
Every cell is a `Support`; `docs/_ext/handbook/evidence.py` works out how strong its evidence is.
"""

from collections.abc import Iterator
from pkgutil import resolve_name

from mmref.families import Modality
from mmref.tools.backends import DEFINITIONS
from mmref.tools.catalogue.families import architectures_in, group_of
from mmref.tools.catalogue.launching import Launcher
from mmref.tools.catalogue.schema import (
    INPUT_FORMS,
    MODALITIES,
    Backend,
    Deployment,
    EncoderModels,
    Encoding,
    Flag,
    Hop,
    InputForm,
    Pitfall,
    Support,
    Symbol,
    WorkerRole,
)
from mmref.tools.catalogue.snapshots import pins

__all__ = [
    "BACKENDS",
    "INPUT_FORMS",
    "MODALITIES",
    "PITFALLS",
    "Backend",
    "Deployment",
    "Encoding",
    "Flag",
    "Hop",
    "InputForm",
    "Launcher",
    "Modality",
    "Pitfall",
    "Support",
    "Symbol",
    "WorkerRole",
    "cells",
    "cited_symbols",
    "encoder_refusal",
    "release",
    "versions",
]

BACKENDS: dict[str, Backend] = {name: resolve_name(place) for name, place in DEFINITIONS.items()}
PITFALLS = tuple(pitfall for backend in BACKENDS.values() for pitfall in backend.pitfalls)


def cells(backend: Backend) -> Iterator[Support]:
    for deployment in (*backend.deployments, *backend.standalone):
        yield deployment.support
        yield from (encoding.support for encoding in deployment.media.values())
    yield from backend.inputs.values()


def cited_symbols() -> list[Symbol]:
    """Every citation of another project's wheel, once each."""
    claims: list[Support | Pitfall | EncoderModels] = [cell for each in BACKENDS.values() for cell in cells(each)]
    claims += PITFALLS
    claims += [each.encoder for backend in BACKENDS.values() for each in (*backend.deployments, *backend.standalone)]
    return list(dict.fromkeys(each for claim in claims for each in claim.symbols if each.distribution != "mmref"))


def encoder_refusal(backend: str, model: str, model_type: str | None = None, *, standalone: bool = False) -> str | None:
    """Why the backend's separate encoder does not take this name or folder. None unless that is known."""
    takes = BACKENDS[backend].deployment("E/PD", standalone).encoder
    family = group_of(model, model_type)
    for unfit, reason in takes.unfit:
        if family == unfit:
            return reason
    if takes.only and family and family not in takes.only:
        return takes.reason
    architectures = set(architectures_in(model))
    elsewhere = model.startswith(("/", ".")) and not architectures  # a folder on the host that will serve
    known = any(name in model.lower() for name in takes.names) or architectures.intersection(takes.architectures)
    if takes.names and not (known or elsewhere):
        names = ", ".join(takes.names)
        return f"{takes.reason}, and knows them by a folder's config.json or a name that holds one of {names}"
    return None


def versions(backend: str, standalone: bool = False) -> dict[str, str]:
    """The pinned distributions that a backend's cells are about."""
    engine, pinned = BACKENDS[backend], pins()
    alone = bool(engine.launcher.pattern_flag or (standalone and engine.standalone))
    among = pinned["dynamo"] | (pinned["standalone"] if alone else {})
    own = {engine.distribution: engine.version or among[engine.distribution]}
    return own if alone else {"ai-dynamo": among["ai-dynamo"], **own}


def release(backend: str, standalone: bool = False) -> str:
    """Such as "Dynamo 1.6.1 + vLLM 0.31.0"."""
    # Of two backends with one distribution, the first names it.
    titles = {each.distribution: each.title for each in reversed(BACKENDS.values())} | {"ai-dynamo": "Dynamo"}
    return " + ".join(f"{titles[name]} {version}" for name, version in versions(backend, standalone).items())
