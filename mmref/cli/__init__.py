"""The `mmref` command. Each module here is one subcommand, and imports what is slow only when it runs."""

import importlib
import pkgutil
import sys
from collections import Counter
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from mmref.errors import UserError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def mmref() -> None:
    """Serve multimodal models with encode, prefill and decode together or apart."""


class NoRepeats(TyperCommand):
    """Refuses a second value for an option that takes one, where the parser would keep only the last."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        for option, times in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
            if times > 1 and isinstance(option, TyperOption) and not (option.multiple or option.is_flag):
                raise UserError(f"{option.opts[0]} is given more than once, and takes one value")
        return super().parse_args(ctx, args)


for module in pkgutil.iter_modules(__path__):
    if not module.name.startswith("_"):
        # These two are given a base command line and then overrides, as by a launch script's `"$@"`.
        kind = TyperCommand if module.name in ("serve", "render") else NoRepeats
        app.command(cls=kind)(getattr(importlib.import_module(f"{__name__}.{module.name}"), module.name))


def main() -> None:
    try:
        app(prog_name="mmref")
    except UserError as error:
        print(f"mmref: {error}", file=sys.stderr)
        sys.exit(2)
