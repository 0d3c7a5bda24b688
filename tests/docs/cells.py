"""Each matrix cell, worked out a second time without the catalogue's verdicts.

The evidence is the records, the parsers' snapshots, the example scripts, and what the pinned source was seen to hold or
lack. The catalogue only says which words were looked up: a cell flipped there disagrees with this, and so does one
whose citation was bent to suit, because the wheel then no longer bears the citation out.
"""

import re
from functools import cache
from xml.etree import ElementTree

from markdown_it import MarkdownIt
from mdit_py_plugins.attrs import attrs_plugin

from handbook import matrices
from mmref.server.frontend.api import openapi
from mmref.tools import catalogue
from mmref.tools.catalogue.snapshots import holds, snapshots
from mmref.tools.check import check_text
from tests.docs.backing import backing
from tests.docs.pages import ROOT

BACKENDS = {"vLLM": "vllm", "SGLang": "sglang", "TensorRT-LLM": "trtllm", "mmref": "mmref"}
BACKENDS["mmref on Dynamo"] = "mmref-dynamo"
FORMS = ("URL", "Data URL", "Precomputed embeddings")
MODES = {"E": "encode", "P": "prefill", "EP": "prefill", "D": "decode", "PD": "pd", "EPD": "agg"}

# By backend: the flag for each kind of cut, and the definition that implements each kind of worker.
TO_ENCODER = {"vllm": "--route-to-encoder", "sglang": "--dedicated-mm-encoder", "trtllm": "--encode-endpoint"}
TO_DECODER = {
    "vllm": "--kv-transfer-config",
    "sglang": "--disaggregation-transfer-backend",
    "trtllm": "--extra-engine-args",
}
HANDLERS = {
    "vllm": {"E": "_create_multimodal_encode_worker", "P": "_run_prefill_worker", "D": "_run_decode_worker"},
    "sglang": {"E": "init_multimodal_encode_worker", "P": "init_multimodal_prefill_worker", "D": "DecodeWorkerHandler"},
    "trtllm": {"E": "EncodeHandler", "P": "PrefillHandler", "D": "DecodeHandler"},
}
# The definitions that read a request's media: on an encode worker, and on a worker that prefills.
READERS = {
    "vllm": ("EncodeWorkerHandler", "extract_multimodal_data"),
    "sglang": ("_extract_media_inputs", "DecodeWorkerHandler"),
    "trtllm": ("extract_prompt_and_media_from_request", "process_openai_request"),
}


def seen(name):
    """The citations of a definition that its wheel bore out."""
    return [each for each in catalogue.cited_symbols() if each.name.split(".")[-1] == name and holds(each)]


def says(name, word):
    """Whether a definition's code was seen to hold the word. None if nobody looked."""
    if any(word in held.lower() for each in seen(name) for held in each.holds):
        return True
    return False if any(word in lacked.lower() for each in seen(name) for lacked in each.lacks) else None


def script(backend, pattern):
    return f"examples/{backend.replace('-', '/')}/{pattern.lower().replace('/', '_')}.sh"


@cache
def parses(backend, pattern):
    """The script is clean, and starts what the pattern says."""
    text = (ROOT / script(backend, pattern)).read_text()
    report = check_text(text)
    commands = [each.command for each in report.commands if each.command != "dynamo.frontend"]
    if backend == "mmref":
        return not report.findings and commands == ["mmref serve"] and f"--pattern {pattern} " in text
    modes = re.findall(r"--disaggregation-mode (\w+)", text) or ["agg"]
    wanted = [MODES[stages] for stages in pattern.split("/")]
    command = "mmref.dynamo" if backend == "mmref-dynamo" else f"dynamo.{backend}"
    return not report.findings and commands == [command] * len(wanted) and modes == wanted


def of_pattern(backend, pattern):
    if not backend.startswith("mmref"):
        parser, workers = snapshots()[f"dynamo.{backend}"], pattern.split("/")
        flags = [TO_ENCODER[backend]] * (workers[0] == "E") + [TO_DECODER[backend]] * (workers[-1] == "D")
        roles = all(parser.accepts("--disaggregation-mode", MODES[each]) for each in workers)
        if not (
            roles and all(map(parser.accepts, flags)) and all(seen(HANDLERS[backend][each[-1]]) for each in workers)
        ):
            return "no"
    if not parses(backend, pattern):
        return "a broken script"
    return backing(backend, pattern, "pattern") or "parsed"


@cache
def own_parts():
    content = openapi()["components"]["schemas"]["ChatMessage"]["properties"]["content"]
    return content["items"]["discriminator"]["mapping"]


def of_modality(backend, pattern, modality):
    workers, level = pattern.split("/"), of_pattern(backend, pattern)
    if level in ("no", "a broken script"):
        return level
    level = backing(backend, pattern, modality) or "parsed"
    if backend.startswith("mmref"):
        return f"{workers[0]} {level}" if f"{modality}_url" in own_parts() else "no"
    encoder, prefiller = READERS[backend]
    if backend == "sglang" and pattern == "EP/D":
        prefiller = "build_disagg_mm_kwargs"
    if workers[0] != "E":
        return {True: f"{workers[0]} {level}", False: "no", None: "unknown"}[says(prefiller, modality)]
    if backend == "sglang":  # its encoder is the entry point, so nothing goes round it
        return {True: f"E {level}", False: "no", None: "unknown"}[says(encoder, modality)]
    if says(prefiller, modality) is False:
        return "no"
    if modality == "image":
        calls_encoder = (
            says(prefiller, "load_multimodal_embeddings")
            if backend == "vllm"
            else says("PrefillHandler", "from_encoder")
        )
        return f"E {level}" if calls_encoder else "unknown"
    return f"{workers[1]} {level}" if says(prefiller, modality) and says(encoder, modality) is False else "unknown"


def of_input(backend, form):
    if backend == "mmref-dynamo" and form == FORMS[2]:
        takes = snapshots()["mmref.dynamo"].accepts("--enable-mm-embeds")
    elif backend.startswith("mmref"):
        takes = ("image_embeds" if form == FORMS[2] else "image_url") in own_parts()
    elif form == FORMS[2]:
        reader = {"vllm": READERS["vllm"][1], "sglang": "extract_media_urls", "trtllm": "load_tensor_from_path_or_url"}
        takes = says(reader[backend], "safetensors")
    else:
        takes = says("get_image_bytes" if backend == "sglang" else "validate_url", "https" if form == "URL" else "data")
    level = backing(backend, None, ("urls", "pictures", "embeddings")[FORMS.index(form)]) or "parsed"
    return {True: level, False: "no", None: "unknown"}[takes]


def of_standalone(backend, pattern):
    workers, ran = pattern.split("/"), backing(backend, pattern, "pattern", standalone=True)
    if backend == "trtllm":  # no wheel, so no snapshot: this repeats its docs, which name no encoder role
        return "no" if workers[0] == "E" else ran or "documented"
    parser = snapshots()[f"{backend} serve"]
    to_encoder, to_decoder = {"vllm": ("--ec-transfer-config", "--kv-transfer-config")}.get(
        backend, ("--encoder-urls", "--disaggregation-mode")
    )
    if not all(map(parser.accepts, [to_encoder] * (workers[0] == "E") + [to_decoder] * (workers[-1] == "D"))):
        return "no"
    # Several servers need something to route between them, and only SGLang's router is among the pins.
    has_router = any(name.startswith(f"{backend}_router") for name in snapshots())
    return ran or ("parsed" if len(workers) == 1 or has_router else "documented")


def expected(corner, row, column, page):
    """A cell is known by its place, not by its link."""
    backend = BACKENDS.get(row, page)
    kind = corner if row in BACKENDS else row
    if column in FORMS or row in FORMS:
        return of_input(backend, column if column in FORMS else row)
    if kind == "Engine":
        return of_standalone(backend, column)
    if kind in ("Backend", "Pattern"):
        return of_pattern(backend, column)
    return of_modality(backend, column, kind.lower())


def shown(html):
    """(corner, row, column, text, link) for each cell that shows a level."""
    for table in re.findall(r"<table.*?</table>", html, re.DOTALL):
        header, *rows = ElementTree.fromstring(table.replace("&nbsp;", " ")).iter("tr")
        for row in rows:
            for title, cell in zip(header, row, strict=True):
                if any("level" in span.get("class", "").split() for span in cell.iter("span")):
                    name = text(next(row[0].iter("a"), row[0]))
                    yield text(header[0]), name, text(title), text(cell), next(cell.iter("a")).get("href")


def text(element):
    return " ".join("".join(element.itertext()).split())


def wrong_cells(html, page=""):
    return [
        f"{corner}, {row}, {column}: shows {cell!r}, but the evidence gives {derived!r}"
        for corner, row, column, cell, _ in shown(html)
        if cell != (derived := expected(corner, row, column, page))
    ]


def drawn():
    """The matrices of multimodal/index as HTML, without the minute that building the site takes."""
    tables = (
        matrices.pattern_matrix(),
        matrices.modality_matrix(),
        matrices.input_matrix(),
        matrices.standalone_matrix(),
    )
    parser = MarkdownIt("commonmark").enable("table").use(attrs_plugin, spans=True)
    return parser.render(re.sub(r"(?m)^:.*", "", "\n".join(tables)))
