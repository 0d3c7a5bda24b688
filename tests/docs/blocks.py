"""Checks of a page's code blocks. Each yields (line, what is wrong)."""

import contextlib
import doctest
import io
import json
import shlex
import subprocess
import sysconfig
import tempfile
import tomllib
from itertools import pairwise, takewhile
from pathlib import Path

import yaml
from typer.testing import CliRunner

from mmref.cli import app
from mmref.errors import RequestError
from mmref.server.frontend.schema import ChatRequest
from mmref.tools.check import check_text

SHELLCHECK = Path(sysconfig.get_path("scripts"), "shellcheck")
SHELL = {"bash", "sh", "console"}
DATA = {"json": json.loads, "toml": tomllib.loads, "yaml": lambda text: list(yaml.safe_load_all(text))}
LANGUAGES = {*SHELL, *DATA, "pycon", "python", "output"}


def languages(page):
    for block in page.blocks:
        if block.language not in LANGUAGES:
            yield block.line, f"nothing checks a {block.language or 'bare'} block: use one of {sorted(LANGUAGES)}"


def python(page):
    names = {"__name__": "__main__"}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for block in page.blocks:
            if block.language == "pycon" or (block.language == "python" and block.text.startswith(">>>")):
                test = doctest.DocTestParser().get_doctest(block.text, {}, "", str(page.path), block.line - 1)
                test.globs, report = names, io.StringIO()
                runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
                result = runner.run(test, out=report.write, clear_globs=False)
                if result.failed or not result.attempted:
                    yield block.line, f"the doctest fails\n{report.getvalue() or 'It has no examples.'}"
            elif block.language == "python":
                try:
                    exec(block.text, names)
                except Exception as error:
                    yield block.line, f"the block raises {error!r}"
            elif block.language == "output" and block.text.startswith((">>> ", "$ ")):
                yield block.line, "this output starts with a prompt: make it a pycon or console block"


def data(page):
    for block in page.blocks:
        if block.language in DATA:
            try:
                DATA[block.language](block.text)
            except (ValueError, yaml.YAMLError) as error:
                yield block.line, f"this is not {block.language}: {error}"


def scripts(page):
    """Each shell block, with a console's output blanked so that lines keep their numbers."""
    for block in page.blocks:
        if block.language == "console":
            lines, continued = [], False
            for line in block.text.splitlines():
                lines.append(line.removeprefix("$ ") if continued or line.startswith("$ ") else "")
                continued = lines[-1].endswith("\\")
            yield block.line, "\n".join(lines) + "\n"
        elif block.language in SHELL:
            yield block.line, block.text


def shellcheck(page):
    # A block is typed into a shell by a person, who sets its variables and sees a `cd` fail.
    typed = "--exclude=SC1090,SC1091,SC2034,SC2154,SC2164"
    program = [SHELLCHECK, "--shell=bash", "--format=json", typed, "-"]
    for line, script in scripts(page):
        for note in json.loads(subprocess.run(program, input=script, capture_output=True, text=True).stdout):
            yield line + note["line"] - 1, f"shellcheck SC{note['code']}: {note['message']}"


def launches(page):
    sources = [(line, script, "shell") for line, script in scripts(page)]
    unparsed = {line for line, _ in data(page)}
    sources += [(b.line, b.text, "yaml") for b in page.blocks if b.language == "yaml" and b.line not in unparsed]
    for line, text, kind in sources:
        report = check_text(text, kind)
        for finding in report.findings + report.warnings:
            yield line + finding.line - 1, f"mmref check: {finding.message}"


def calls(page, *program):
    """The arguments of each command that starts with these words."""
    for line, script in scripts(page):
        pending = ""
        for text in script.replace("\\\n", " ").splitlines(keepends=True):
            pending += text
            with contextlib.suppress(ValueError):  # a quote is still open
                words, pending = shlex.split(pending, comments=True), ""
                if tuple(words[: len(program)]) == program:
                    yield line, list(takewhile(lambda word: word not in ("|", ">", "&&", "&"), words[len(program) :]))


def renders(page):
    for line, arguments in calls(page, "mmref", "render"):
        result = CliRunner().invoke(app, ["render", *arguments])
        if result.exit_code:
            yield line, f"mmref render refuses this: {result.exception} {result.stderr}"


def requests(page):
    for line, arguments in calls(page, "curl"):
        bodies = [body for flag, body in pairwise(arguments) if flag in ("-d", "--data", "--json")]
        for body in bodies if any(word.endswith("/chat/completions") for word in arguments) else []:
            try:
                if not body.startswith("@"):
                    ChatRequest.parse(body.encode())
            except RequestError as error:
                yield line, f"the API refuses this request: {error.message}"


CHECKS = [languages, python, data, shellcheck, launches, renders, requests]
