"""The picker of layouts. Every answer is worked out during the build, and the browser only shows the chosen one."""

import json
from concurrent.futures import ProcessPoolExecutor
from html import escape
from importlib import resources
from itertools import product
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.util.docutils import SphinxDirective

from mmref.cli._model import find_model
from mmref.files import write_whole
from mmref.tools.bench.workload import WORKLOADS, Targets
from mmref.tools.catalogue import BACKENDS
from mmref.tools.plan import show
from mmref.tools.plan.goodput import Goodput
from mmref.tools.plan.hardware import Cluster
from mmref.tools.plan.layout import EngineProfile, Layout
from mmref.tools.plan.plan import Planner
from mmref.tools.render import render

CHOICES = {
    "Model": {name: name for name in ("Qwen3-VL-8B", "Qwen3-VL-32B", "Qwen3-VL-235B-A22B-FP8")},
    "GPUs": {"8xH100": "8 × H100", "2xH200": "2 × H200"},
    "Traffic": {  # a workload, and the TPOT target in milliseconds
        "new-pictures:100": "One image a request",
        "documents:100": "Documents",
        "documents:20": "Documents, at a TPOT of 20 ms",
        "video:100": "Video",
    },
    "Backend": {name: BACKENDS[name].title for name in ("vllm", "sglang", "trtllm")},
}


class Picker(SphinxDirective):
    def run(self) -> list[nodes.Node]:
        self.env.note_reread()
        static = "../" * self.env.docname.count("/") + "_static"
        fields = (
            f'<label>{label}<select name="{label.lower()}">'
            + "".join(f'<option value="{value}">{text}</option>' for value, text in options.items())
            + "</select></label>"
            for label, options in CHOICES.items()
        )
        markup = (
            f'<link rel="stylesheet" href="{static}/picker.css"><div id="picker"><form>{"".join(fields)}</form>'
            '<p class="verdict" role="status"></p><div class="answer"></div>'
            "<noscript>The picker needs JavaScript. <code>mmref plan</code> gives the same answers.</noscript></div>"
            f'<script defer src="{static}/picker.js"></script>'
        )
        return [nodes.raw("", markup, format="html")]


def setup_picker(app: Sphinx) -> None:
    app.add_directive("picker", Picker)
    app.connect("builder-inited", _start)


def _start(app: Sphinx) -> None:
    """The simulations take seconds, so another process runs them while Sphinx builds the pages."""
    if app.builder.format != "html" or not any(b"```{picker}" in p.read_bytes() for p in app.srcdir.rglob("*.md")):
        return
    pool = ProcessPoolExecutor(1)
    working = pool.submit(answers)

    def finish(app: Sphinx, error: Exception | None) -> None:
        pool.shutdown()
        if not error:
            own, static = resources.files(__package__), Path(app.outdir, "_static")
            script = f"const PLANS = {json.dumps(working.result())};\n{(own / 'picker.js').read_text('utf-8')}"
            write_whole(static / "picker.js", script.encode())
            write_whole(static / "picker.css", (own / "picker.css").read_bytes())

    app.connect("build-finished", finish)


def answers() -> dict[str, tuple[str, str]]:
    """The verdict and the markup under it, by the form's values."""
    *questions, backends = CHOICES.values()
    found = {}
    for model, gpus, traffic in product(*questions):
        results: dict[tuple[Layout, EngineProfile], Goodput] = {}
        name, per_token = traffic.split(":")
        question = find_model(model), Cluster.parse(gpus), WORKLOADS[name], Targets(per_token=int(per_token) / 1000)
        for backend in backends:
            planner = Planner(*question, backend, results=results)
            command = (
                f"mmref plan {model} --gpus {gpus} --workload {name} --per-token-ms {per_token} --backend {backend}"
            )
            found[f"{model} {gpus} {traffic} {backend}"] = _answer(planner, command)
    return found


def _answer(planner: Planner, command: str) -> tuple[str, str]:
    plan = planner.plan()
    parts = [f'<p class="method">{escape(plan.traffic)}. {escape(show.method(plan))}</p>']
    if plan.layouts:
        head = "".join(f"<th>{name}</th>" for name in ("Layout", "Gain", "TTFT", "TPOT", "Runs on"))
        lines = ([layout.name, *show.figures(layout)[1:], show.support(plan, layout)] for layout in plan.layouts)
        body = "".join("<tr>" + "".join(f"<td>{escape(cell)}</td>" for cell in line) + "</tr>" for line in lines)
        table = f'<table class="docutils"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'
        parts = [show.plot(plan), table, *parts]
    if plan.rejected:
        items = "".join(f"<li>Not {escape(name)}: {escape(reason)}.</li>" for name, reason in plan.rejected.items())
        parts.append(f'<ul class="method">{items}</ul>')
    parts.append(_copyable("The same plan, to change as you like", command))
    for layout, ranked in zip(planner.ranking, plan.layouts, strict=True):
        if ranked.name == plan.recommended:
            script = render(planner.options(plan.backend, layout))
            parts += [
                _copyable("Write its script", ranked.backends[plan.backend].command),
                _copyable("The script", script),
            ]
    return plan.verdict, "".join(parts)


def _copyable(title: str, text: str) -> str:
    button = f'<button type="button" aria-label="Copy: {title}">Copy</button>'
    return f'<figure><figcaption>{title}{button}</figcaption><pre tabindex="0">{escape(text)}</pre></figure>'
