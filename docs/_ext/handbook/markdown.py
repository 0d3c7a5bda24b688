"""Parts of pages that code writes, as Markdown."""

import re
from collections.abc import Callable, Iterable, Sequence
from inspect import signature

from docutils import nodes
from sphinx.util.docutils import SphinxDirective


def directive(write: Callable[..., str]) -> type[SphinxDirective]:
    """A directive that takes the arguments of `write`, and stands for the Markdown that it returns."""
    parameters = signature(write).parameters.values()

    class Written(SphinxDirective):
        required_arguments = sum(parameter.default is parameter.empty for parameter in parameters)
        optional_arguments = len(parameters) - required_arguments

        def run(self) -> list[nodes.Node]:
            self.env.note_reread()  # the code may have changed while the page has not
            return self.parse_text_to_nodes(write(*self.arguments), allow_section_headings=True)

    return Written


def table(header: Sequence[str], rows: Iterable[Sequence[object]], style: str = "plain") -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([" ".join(str(cell).replace("|", r"\|").split()) for cell in line] for line in lines)
    return "\n".join([f":::{{table}}\n:class: {style}\n", *(f"| {' | '.join(line)} |" for line in cells), ":::\n"])


def code(*words: object, between: str = ", ") -> str:
    return between.join(f"``` {word} ```" if "`" in str(word) else f"`{word}`" for word in words)


def prose(phrase: str) -> str:
    """A phrase of the catalogue's as a sentence, with its flags, variables and file names as code."""
    marked = re.sub(r"(?<!\S)(--[\w-]+|[\w=]+_[\w=]+(\.py)?)", r"`\1`", phrase)
    first = marked.split()[0]
    keeps_case = not first.islower() or first.startswith(("http", "mmref", "trtllm"))
    return f"{marked if keeps_case else marked[0].upper() + marked[1:]}."


def literal(text: str) -> str:
    """Text from a record, which anyone may have written. Each sign becomes an entity, so none is read as markup."""
    return re.sub(r"[^\w ]|_", lambda sign: f"&#{ord(sign[0])};", re.sub(r"\s+", " ", text))


def literal_with_code(text: str) -> str:
    """The same, except that what stands between backticks is shown as code."""
    parts = re.split(r"`([^`]+)`", " ".join(text.split()))
    return "".join(code(part) if index % 2 else literal(part) for index, part in enumerate(parts))


def html(markup: str) -> str:
    return f"```{{raw}} html\n{markup}\n```"
