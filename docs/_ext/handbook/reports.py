"""Each record's report, as `mmref sweep` writes it, in the built site's reports/ folder."""

from contextlib import suppress
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from handbook.records import records
from mmref.errors import UserError
from mmref.files import write_whole
from mmref.tools.render import render
from mmref.tools.sweep.record import Record
from mmref.tools.sweep.report import sweep_page


class SweepReport(SphinxDirective):
    """`{sweep-report} NAME` shows the report of docs/records/NAME.json in a frame."""

    required_arguments = 1

    def run(self) -> list[nodes.Node]:
        self.env.note_reread()
        if (name := self.arguments[0]) not in records():
            raise self.error(f"there is no docs/records/{name}.json")
        address = "../" * self.env.docname.count("/") + report_path(name)
        markup = (
            f'<iframe class="report" src="{address}" title="The report of the sweep {name}" sandbox></iframe>'
            f'<p><a href="{address}">Open the report on its own page</a></p>'
        )
        return [nodes.raw("", markup, format="html")]


def report_path(name: str) -> str:
    return f"reports/{name}.html"


def setup_reports(app: Sphinx) -> None:
    app.add_directive("sweep-report", SweepReport)
    app.connect("build-finished", _write_reports)


def _write_reports(app: Sphinx, error: Exception | None) -> None:
    if error or app.builder.format != "html":
        return
    for name, record in records().items():
        path = Path(app.outdir, report_path(name))  # in Sphinx's own paths, `replace` is the method of a string
        path.parent.mkdir(exist_ok=True)
        write_whole(path, sweep_page(record, _recommended_script(record)).encode(errors="replace"))


def _recommended_script(record: Record) -> str:
    """Empty where the script was the user's own, or `mmref render` now refuses the layout."""
    if (layout := record.layout(record.recommended)) and not layout.own_script:
        with suppress(UserError):
            return render(record.options(layout))
    return ""
