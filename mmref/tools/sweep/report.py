"""`report.html`: a sweep as one offline page."""

from mmref.tools.bench.page import page
from mmref.tools.bench.report import BenchReport
from mmref.tools.sweep.record import Record


def sweep_page(record: Record, script: str) -> str:
    """`script` is the recommended layout's."""
    timed = BenchReport(record.setup.targets, [run for layout in record.layouts for run in layout.runs])
    failures = [
        (layout, name, probe)
        for layout in record.layouts
        for name, probe in layout.probes.items()
        if probe.status == "fail"
    ]
    return page("sweep.html.j2", timed, record=record, setup=record.setup, failures=failures, script=script)
