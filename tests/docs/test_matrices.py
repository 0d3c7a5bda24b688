import re
from dataclasses import replace

import pytest

from handbook import evidence
from mmref.tools.catalogue import BACKENDS, MODALITIES, Encoding, cited_symbols
from mmref.tools.catalogue.snapshots import citation, holds, symbols
from mmref.topology import PATTERNS
from tests.docs.cells import FORMS, drawn, shown, wrong_cells
from tests.docs.planted import UNTESTED, record

PAGES = {"index": 20, "multimodal/index": 107, **{f"multimodal/{name}": 23 for name in ("vllm", "sglang", "trtllm")}}


@pytest.mark.parametrize(("page", "count"), PAGES.items())
def test_every_cell_follows_from_the_evidence(site, page, count):
    html = (site / f"{page}.html").read_text()
    assert len(list(shown(html))) == count
    assert wrong_cells(html, page.rpartition("/")[2]) == []


def test_each_cell_opens_its_own_evidence_or_its_own_run(site):
    cells = list(shown((site / "multimodal" / "index.html").read_text()))
    page = (site / "multimodal" / "evidence.html").read_text()
    entries = dict(re.findall(r'<dt><span id="([\w-]+)">(.*?)(?=<dt>|</dl>)', page, re.DOTALL))
    own = {anchor: entry for anchor, entry in entries.items() if not anchor.startswith("run-")}
    reached = []
    for corner, row, column, text, link in cells:
        anchor, word = link.partition("#")[2], re.search("ran|fault|parsed|documented|no", text)[0]
        assert anchor.startswith("run-") == (word in ("ran", "fault"))
        if anchor in own:
            assert f'class="level {word}"' in own[anchor]
            reached.append(anchor)
            continue
        title = f"{row} without Dynamo" if corner == "Engine" else row
        pattern = "" if column in FORMS else re.sub("(^|/)", r"\1[0-9]*", column) + "[,<]"
        assert re.match(f"{title}, {pattern}", entries[anchor])
        assert re.search("Run by .* on (a CPU|GPUs), .* (real|random) weights", entries[anchor])
        assert word == "ran" or " failed.</strong>" in entries[anchor]
    assert len(reached) == len(set(reached))
    assert len(own) == len(cells)


def test_the_count_is_of_the_cells_that_are_shown(site):
    page = (site / "multimodal" / "index.html").read_text()
    supported = [text for corner, _, _, text, _ in shown(page) if corner != "Image" and text != "no"]
    ran = [text for text in supported if re.search("ran|fault", text)]
    assert f"{len(ran)} of the {len(supported)} supported cells rest on a run" in page
    assert len(ran) >= 45, "a change has outdated records: `python -m mmref.maintain.evidence` makes them again"


def test_every_citation_was_seen_in_its_wheel():
    assert [citation(symbol) for symbol in cited_symbols() if not holds(symbol)] == []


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


def test_a_claim_to_have_run_is_found(monkeypatch, use_records):
    inconclusive = record()
    inconclusive.layout("E/PD").probes["baseline"] = UNTESTED
    use_records(a=inconclusive)
    monkeypatch.setattr(evidence, "_shows_pattern", lambda _: True)
    assert "Backend, vLLM, E/PD: shows 'ran', but the evidence gives 'parsed'" in wrong_cells(drawn())


def test_a_handler_that_left_the_wheel_is_found(monkeypatch, use_records):
    use_records()
    for symbol in cited_symbols():
        if symbol.name == "EncodeHandler":
            monkeypatch.setitem(symbols(), citation(symbol), False)
    assert "Backend, TensorRT-LLM, E/PD: shows 'parsed', but the evidence gives 'no'" in wrong_cells(drawn())
