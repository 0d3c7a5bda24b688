"""Takes the flag snapshots again, and prints what changed and what that broke.

python -m mmref.maintain.snapshots mmref              mmref's own flags, and the page of old ones; needs no backend
python -m mmref.maintain.snapshots symbols            which cited symbols the pinned wheels hold
python -m mmref.maintain.snapshots                    everything, at today's pins
python -m mmref.maintain.snapshots NAME==VERSION...   move these pins first
"""

import enum
import json
import re
import subprocess
import sys
import tomllib
import types
import typing
from pathlib import Path

import msgspec
from typer.core import TyperGroup
from typer.main import get_command

from mmref.maintain.snapshots import symbols
from mmref.maintain.snapshots.environments import Environment, engines_of, environments
from mmref.tools.catalogue import snapshots
from mmref.tools.catalogue.snapshots import Parser, ParserFlag, SnapshotFile
from mmref.tools.catalogue.snapshots.old import DYNAMO, OLD, SGLANG_ALONE, VLLM_ALONE

REPOSITORY = Path(__file__).parents[3]
OLD_FLAGS = REPOSITORY / "docs" / "reference" / "old-flags.md"
TABLES = "<!-- From here on, `python -m mmref.maintain.snapshots mmref` writes this page. -->"
FATES = {"removed": "unknown", "raises": "refused", "ignored": "ignored", "legacy": "still works"}


def own_record() -> SnapshotFile:
    from mmref.cli import app
    from mmref.dynamo import app as worker

    group = get_command(app)
    assert isinstance(group, TyperGroup)
    commands = {f"mmref {name}": command for name, command in sorted(group.commands.items())}
    commands["mmref.dynamo"] = get_command(worker)
    flags = [(*map(_own_flag, command.params), ParserFlag(("--help",), 0)) for command in commands.values()]
    indexes: dict[str, tuple[int, ...]] = {name: (index,) for index, name in enumerate(commands)}
    return SnapshotFile(snapshots.OWN, indexes, tuple(Parser("click", False, each) for each in flags))


def _own_flag(parameter: typing.Any) -> ParserFlag:
    kind = parameter.type_descriptor.annotation
    while typing.get_origin(kind) in (list, typing.Union, types.UnionType):
        kind = typing.get_args(kind)[0]
    is_enum = isinstance(kind, type) and issubclass(kind, enum.Enum)
    choices = [each.value for each in kind] if is_enum else typing.get_args(kind)
    nargs = 0 if getattr(parameter, "is_flag", False) else parameter.nargs
    if parameter.param_type_name == "argument" and not parameter.required:
        nargs = {1: "?", -1: "*"}[nargs]
    return ParserFlag(
        names=(*parameter.opts, *parameter.secondary_opts),
        nargs="+" if nargs == -1 else nargs,
        negations=tuple(parameter.secondary_opts),
        type="json" if parameter.metavar == "JSON" else "int" if kind is int else "float" if kind is float else "text",
        choices=tuple(map(str, choices)),
        default=str(parameter.default or "") if parameter.name == "port" else "",
        variable=parameter.envvar or "",
        required=parameter.required,
    )


def record_of(environment: Environment) -> SnapshotFile:
    described = environment.probe()
    parsers: list[object] = []
    commands = {}
    for command, stages in described["commands"].items():
        parsers += [stage for stage in stages if stage not in parsers]
        commands[command] = [parsers.index(stage) for stage in stages]
    record = {
        "releases": environment.wheels,
        "commands": commands,
        "parsers": parsers,
        "variables": _variables(environment),
        "removed_variables": described["removed_variables"],
        "diffusion_flags": _diffusion_flags(environment),
    }
    return msgspec.convert(record, SnapshotFile)


def _variables(environment: Environment) -> list[str]:
    names = set()
    for package in ("dynamo", "vllm", "sglang", "sglang_router"):
        for path in (environment.site / package).rglob("*.py"):
            if "tests" not in path.relative_to(environment.site).parts:
                names.update(re.findall(r"\b(?:DYN|VLLM|SGLANG)_[A-Z0-9_]*[A-Z0-9]\b", path.read_text()))
    for path in environment.site.glob("dynamo/_core*.so"):
        # Rust's strings have no terminator, so each name runs on into whatever follows it.
        run_on = re.findall(rb"DYN_(?:(?!DYN_)[A-Z0-9_]){3,60}", path.read_bytes())
        names.update({f"{name.decode()}*" for name in run_on if name.decode() not in names})
    return sorted(names)


def _diffusion_flags(environment: Environment) -> list[str]:
    """That parser cannot be imported without GPU kernels, so its flags are read off its source."""
    if environment.name != "sglang":
        return []
    sources = (environment.site / "sglang/multimodal_gen/runtime").glob("server_args*/*.py")
    return sorted({name for path in sources for name in re.findall(r'^\s+"(--[a-z0-9-]+)",$', path.read_text(), re.M)})


def as_text(record: SnapshotFile) -> str:
    """JSON with a line for each flag, so that a diff reads as a list of changes."""
    plain = msgspec.to_builtins(record)
    flags = []
    for parser in plain["parsers"]:
        flags += parser["flags"]
        parser["flags"] = ["<flag>"] * len(parser["flags"])
    lines = map(json.dumps, flags)
    return re.sub('"<flag>"', lambda _: next(lines), json.dumps(plain, indent=1)) + "\n"


def _save(record: SnapshotFile) -> None:
    snapshots.file_of(record.releases).write_text(as_text(record))


def old_flags_page() -> str:
    lines = [OLD_FLAGS.read_text().partition(TABLES)[0] + TABLES]
    for command in (*DYNAMO, VLLM_ALONE[0], SGLANG_ALONE[0]):
        lines += ["", f"## {command}", "", "| Old | Today | Instead | `--fix` |", "|---|---|---|---|"]
        for row in (row for row in OLD if command in row.commands):
            fixed = "no" if row.new is None else "yes"
            lines.append(f"| `{row.name}` | {FATES[row.fate]} | {row.replacement} | {fixed} |")
    return "\n".join(lines) + "\n"


def move(text: str, name: str, version: str) -> str:
    """The text of pins.toml with one pin moved. vllm and sglang mean the standalone ones."""
    table = "dynamo" if name == "ai-dynamo" else "standalone"
    if not re.fullmatch(r"[0-9][\w.]*", version) or name not in snapshots.pins()[table]:
        sys.exit(f"Cannot move {name}=={version}: name ai-dynamo, vllm, sglang or sglang-router, as in vllm==0.36.0")
    return _set(text, table, name, version)


def _set(text: str, table: str, name: str, version: str) -> str:
    before, header, after = text.partition(f"[{table}]")
    return before + header + re.sub(rf"^{name} = .*", f'{name} = "{version}"', after, count=1, flags=re.M)


def changes(old: dict[str, snapshots.Snapshot], new: dict[str, snapshots.Snapshot]) -> list[str]:
    lines = [f"{command}: gone" for command in old if command not in new]
    for command in sorted(old.keys() & new.keys()):
        before, after = old[command].flags, new[command].flags
        kinds = {
            "gone": before.keys() - after.keys(),
            "changed": {name for name in before.keys() & after.keys() if before[name] != after[name]},
            "new": after.keys() - before.keys(),
        }
        lines += [f"{command}: {kind}: {' '.join(sorted(names))}" for kind, names in kinds.items() if names]
    return lines


def main(arguments: list[str]) -> int:
    if arguments == ["mmref"]:
        _save(own_record())
        OLD_FLAGS.write_text(old_flags_page())
        return 0
    if arguments == ["symbols"]:
        return symbols.write(environments(snapshots.pins()))
    if not all("==" in argument for argument in arguments):
        sys.exit(__doc__)

    text = snapshots.PINS.read_text()
    for name, version in (argument.split("==", 1) for argument in arguments):
        text = move(text, name, version)
        if name == "ai-dynamo":
            for engine, pinned in engines_of(version).items():
                text = _set(text, "dynamo", engine, pinned)
    # Nothing is written until every wheel has installed and every parser has been read.
    wanted = environments(tomllib.loads(text))
    records = [*map(record_of, wanted.values()), own_record()]

    old = snapshots.snapshots()
    snapshots.PINS.write_text(text)
    for record in records:
        _save(record)
    print("\n".join(changes(old, snapshots.snapshots_of(snapshots.pins()))) or "No flag changed.", flush=True)
    missing = symbols.write(wanted)
    if not arguments:
        return missing
    print("Running the tests of the catalogue, the examples and the handbook on the new snapshots", flush=True)
    tests = [sys.executable, "-m", "pytest", "-q", "--tb=line", "tests/tools/catalogue", "tests/docs"]
    return subprocess.run(tests, cwd=REPOSITORY).returncode or missing


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except (RuntimeError, subprocess.CalledProcessError) as error:
        sys.exit(f"{error}\nThe pins and snapshots are as they were.")
