"""What the makers' own parsers accept, recorded from the pinned wheels: names and shapes, no help text.

`python -m mmref.maintain.snapshots` writes the files in `data/`, each named after the releases that it describes.
Reading them needs no backend.
"""

import tomllib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec

if TYPE_CHECKING:  # the catalogue reads the pins from here
    from mmref.tools.catalogue import Symbol

PINS = Path(__file__).with_name("pins.toml")
DATA = Path(__file__).with_name("data")
SYMBOLS = Path(__file__).with_name("symbols.json")
OWN = {"mmref": ""}  # mmref's own flags are always those of this copy


class ParserFlag(msgspec.Struct, frozen=True, omit_defaults=True):
    """One option under all its spellings, or a positional argument, whose name has no dash."""

    names: tuple[str, ...]
    nargs: int | Literal["?", "*", "+"] = 1
    negations: tuple[str, ...] = ()  # those of `names` that turn a switch off
    type: Literal["text", "caseless", "int", "float", "size", "json"] = "text"  # a size may be 32k
    also: tuple[str, ...] = ()  # words that pass in spite of the type, such as None
    choices: tuple[str, ...] = ()
    keys: dict[str, tuple[str, ...]] = {}  # where JSON takes no other keys: each with its choices, if it has any
    default: str = ""  # recorded for ports only
    variable: str = ""  # the environment variable that stands in for the flag
    required: bool = False
    status: Literal["current", "deprecated", "removed"] = "current"  # a removed flag is known, and raises
    successors: tuple[str, ...] = ()  # the flags that the parser names instead


class Parser(msgspec.Struct, frozen=True, omit_defaults=True):
    """`vllm` is argparse that also takes underscores and `--json-flag.key value`."""

    style: Literal["argparse", "vllm", "click"]
    abbreviations: bool
    flags: tuple[ParserFlag, ...]


class SnapshotFile(msgspec.Struct, frozen=True, omit_defaults=True):
    """One file: what one set of wheels offers. Commands share parsers, and name them by index."""

    releases: dict[str, str]
    commands: dict[str, tuple[int, ...]]
    parsers: tuple[Parser, ...]
    variables: tuple[str, ...] = ()  # that the wheels name; `*` marks one from compiled code, whose end is unsure
    removed_variables: tuple[str, ...] = ()  # those that now raise
    diffusion_flags: tuple[str, ...] = ()  # `sglang serve` takes these instead, if its model makes images


@dataclass(frozen=True)
class Snapshot:
    """One command. Each parser takes the flags that it knows and leaves the rest to the next."""

    command: str
    releases: dict[str, str]
    parsers: tuple[Parser, ...]
    variables: frozenset[str]
    removed_variables: frozenset[str]
    diffusion_flags: tuple[str, ...]

    @cached_property
    def flags(self) -> dict[str, ParserFlag]:
        """Every spelling of every option."""
        return {name: flag for flag in reversed(list(self)) for name in flag.names if name.startswith("-")}

    @cached_property
    def positionals(self) -> list[ParserFlag]:
        return [flag for flag in self if not flag.names[0].startswith("-")]

    @cached_property
    def by_variable(self) -> dict[str, ParserFlag]:
        return {flag.variable: flag for flag in self if flag.variable}

    @property
    def release(self) -> str:
        """`ai-dynamo 1.6.1, vllm 0.31.0`"""
        return ", ".join(f"{name} {version}".strip() for name, version in self.releases.items())

    def accepts(self, name: str, value: str | None = None) -> bool:
        """Whether this exact name is an option that still works, and `value` is among its choices, if it has any."""
        flag = self.flags.get(name)
        if flag is None or flag.status == "removed":
            return False
        return value is None or not flag.choices or value in flag.choices

    def __iter__(self) -> Iterator[ParserFlag]:
        return (flag for parser in self.parsers for flag in parser.flags)


def pins() -> dict[str, dict[str, str]]:
    """Versions by distribution, under `dynamo` and `standalone`."""
    return tomllib.loads(PINS.read_text())


def wheel_sets(pinned: dict[str, dict[str, str]]) -> dict[str, dict[str, str]]:
    """The releases that are installed together, and recorded in one file. Two engines' requirements conflict."""
    under, alone = pinned["dynamo"], pinned["standalone"]
    dynamo = dict.fromkeys(["ai-dynamo", "ai-dynamo-runtime"], under["ai-dynamo"])
    return {
        "dynamo-vllm": {**dynamo, "vllm": under["vllm"]},
        "dynamo-sglang": {**dynamo, "sglang": under["sglang"]},
        "vllm": {"vllm": alone["vllm"]},
        "sglang": {"sglang": alone["sglang"], "sglang-router": alone["sglang-router"]},
    }


def file_of(releases: dict[str, str]) -> Path:
    """Such as `ai-dynamo-1.6.1+vllm-0.31.0.json`. Dynamo's runtime always has Dynamo's version."""
    names = (f"{name}-{version}".rstrip("-") for name, version in releases.items() if name != "ai-dynamo-runtime")
    return DATA / f"{'+'.join(names)}.json"


@cache
def snapshots() -> dict[str, Snapshot]:
    """Of the pinned releases, by command: `dynamo.vllm`, `vllm serve`, `mmref check` and so on."""
    return snapshots_of(pins())


def snapshots_of(pinned: dict[str, dict[str, str]]) -> dict[str, Snapshot]:
    """Of any releases that have their files, given in the shape of `pins()`."""
    found = {}
    for _, wheels in sorted((wheel_sets(pinned) | {"mmref": OWN}).items()):
        record = msgspec.json.decode(file_of(wheels).read_bytes(), type=SnapshotFile)
        variables, removed = frozenset(record.variables), frozenset(record.removed_variables)
        for command, indexes in record.commands.items():
            parsers = tuple(record.parsers[index] for index in indexes)
            # A Dynamo command is about an engine's release only if it borrows that engine's parser.
            releases = {name: version for name, version in record.releases.items() if _owns(name, command)}
            found[command] = Snapshot(command, releases, parsers, variables, removed, record.diffusion_flags)
    return found


def _owns(distribution: str, command: str) -> bool:
    package = distribution.removeprefix("ai-").replace("-", "_")
    return package in command.replace(".", " ").split()


def citation(symbol: "Symbol") -> str:
    """A citation's key in symbols.json. It names the pinned release, so moving a pin voids what was recorded."""
    version = pins()["standalone" if symbol.standalone else "dynamo"][symbol.distribution]
    words = [f"+{word}" for word in symbol.holds] + [f"-{word}" for word in symbol.lacks]
    return " ".join([f"{symbol.distribution}=={version}", symbol.file, symbol.name, *words])


def holds(symbol: "Symbol") -> bool:
    """Whether the pinned wheel was seen to bear this citation out. False for one that is not recorded yet."""
    return symbols().get(citation(symbol), False)


@cache
def symbols() -> dict[str, bool]:
    return msgspec.json.decode(SYMBOLS.read_bytes(), type=dict[str, bool])
