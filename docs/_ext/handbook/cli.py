"""The command-line reference, from the commands themselves."""

from collections.abc import Iterator
from enum import Enum
from inspect import cleandoc

from typer import Context
from typer.core import TyperArgument, TyperGroup, TyperOption
from typer.main import get_command

from handbook.markdown import code
from mmref.cli import app


def cli_reference() -> str:
    return "\n\n".join(_sections())


def _sections() -> Iterator[str]:
    group = get_command(app)
    assert isinstance(group, TyperGroup)
    for name, command in sorted(group.commands.items()):
        arguments = [each for each in command.params if isinstance(each, TyperArgument)]
        options = [each for each in command.params if isinstance(each, TyperOption) and not each.hidden]
        yield f"## mmref {name}"
        yield f"```output\n{' '.join(['mmref', name, *map(_placeholder, arguments), '[OPTIONS]'])}\n```"
        yield cleandoc(command.help or "")
        yield from (_entry(code(_placeholder(argument)), argument) for argument in arguments)
        for option in options:
            value = "" if option.is_flag else f" {option.metavar or option.display_type(Context(command))}"
            yield _entry(code(*(flag + value for flag in option.opts + option.secondary_opts)), option)


def _placeholder(argument: TyperArgument) -> str:
    name = (argument.metavar or str(argument.name)).upper().removesuffix("...") + "..." * (argument.nargs != 1)
    return name if argument.required else f"[{name}]"


def _entry(term: str, parameter: TyperArgument | TyperOption) -> str:
    default = parameter.default.value if isinstance(parameter.default, Enum) else parameter.default
    notes = [" ".join((parameter.help or "").split())]
    if parameter.required:
        notes.append("Required.")
    elif default is not False and default not in (None, "", (), []):
        notes.append(f"Default: {code(default)}.")
    if isinstance(parameter.envvar, str):
        notes.append(f"Variable: {code(parameter.envvar)}.")
    return f"{term}\n: {' '.join(notes).strip() or 'Optional.'}"
