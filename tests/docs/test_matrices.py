import re
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt
from mdit_py_plugins.attrs import attrs_plugin

from handbook import matrices
from mmref.tools.catalogue import BACKENDS, MODALITIES, Encoding, Support, cited_symbols, evidence
from mmref.tools.catalogue.snapshots import citation, holds, symbols
from mmref.topology import PATTERNS
from tests.docs.cells import shown, wrong_cells

PAGES = {"index": 20, "multimodal/index": 107, **{f"multimodal/{name}": 23 for name in ("vllm", "sglang", "trtllm")}}


@pytest.mark.parametrize(("page", "count"), PAGES.items())
def test_every_cell_follows_from_the_evidence(site, page, count):
    html = (site / f"{page}.html").read_text()
    assert len(list(shown(html))) == count
    assert wrong_cells(html, page.rpartition("/")[2]) == []


def test_each_cell_links_to_its_own_evidence(site):
    cells = list(shown((site / "multimodal" / "index.html").read_text()))
    grounds = (site / "multimodal" / "evidence.html").read_text()
    levels = dict(re.findall(r'<dt><span id="([\w-]+)">[^<]*</span> <span class="level (\w+)">', grounds))
    assert {link.partition("#")[2]: text.split()[-1] for *_, text, link in cells} == levels
    assert len(levels) == len(cells)


def test_every_citation_was_seen_in_its_wheel():
    assert [citation(symbol) for symbol in cited_symbols() if not holds(symbol)] == []


def drawn():
    markdown = matrices.pattern_matrix() + matrices.modality_matrix() + matrices.input_matrix()
    parser = MarkdownIt("commonmark").enable("table").use(attrs_plugin, spans=True)
    return parser.render(re.sub(r"(?m)^:.*", "", markdown + matrices.standalone_matrix()))


def flipped(support):
    return replace(support, reason="planted" if support.supported else "")


def plant(monkeypatch, support=lambda same: same, worker=lambda same: same):
    """Change every cell of the catalogue."""

    def changed(deployment):
        media = {name: Encoding(worker(old.worker), support(old.support)) for name, old in deployment.media.items()}
        return replace(deployment, support=support(deployment.support), media=media)

    for name, backend in BACKENDS.items():
        inputs = {form: support(old) for form, old in backend.inputs.items()}
        both = {field: tuple(map(changed, getattr(backend, field))) for field in ("deployments", "standalone")}
        monkeypatch.setitem(BACKENDS, name, replace(backend, inputs=inputs, **both))


def test_every_flipped_cell_is_found(monkeypatch):
    assert wrong_cells(drawn()) == []
    plant(monkeypatch, support=flipped)
    assert len(wrong_cells(drawn())) == PAGES["multimodal/index"]


def test_every_modality_moved_to_another_worker_is_found(monkeypatch):
    plant(monkeypatch, worker=lambda old: "PD" if old == "E" else "E")
    assert len(wrong_cells(drawn())) == len(BACKENDS) * len(PATTERNS) * len(MODALITIES)


def test_a_claim_to_have_run_is_found(monkeypatch):
    monkeypatch.setattr(evidence, "of_pattern", lambda *_: evidence.Evidence("ran", Support()))
    assert "Backend, SGLang, EPD: shows 'ran', but the evidence gives 'parsed'" in wrong_cells(drawn())


def test_a_handler_that_left_the_wheel_is_found(monkeypatch):
    for symbol in cited_symbols():
        if symbol.name == "EncodeHandler":
            monkeypatch.setitem(symbols(), citation(symbol), False)
    assert "Backend, TensorRT-LLM, E/PD: shows 'parsed', but the evidence gives 'no'" in wrong_cells(drawn())
