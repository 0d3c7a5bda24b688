"""The support matrices, and the page of evidence that each of their cells links to."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from handbook.markdown import code, prose, table
from mmref.tools.catalogue import (
    BACKENDS,
    INPUT_FORMS,
    MODALITIES,
    Deployment,
    InputForm,
    Modality,
    Symbol,
    evidence,
    release,
    versions,
)
from mmref.topology import PATTERNS

CHECKOUT = Path(__file__).parents[3]


@dataclass(frozen=True)
class Cell:
    anchor: str
    claim: str
    evidence: evidence.Evidence
    worker: str = ""

    def __str__(self) -> str:
        level = self.evidence.level
        worker = f"**{self.worker}** " if self.worker else ""
        return f"[[{worker}{level}](#{self.anchor})]{{.level .{level}}}"


def _of_pattern(deployment: Deployment) -> Cell:
    anchor = f"{deployment.backend}-{deployment.pattern.name.lower().replace('/', '-')}"
    found = evidence.of_pattern(deployment, CHECKOUT)
    if deployment.standalone:
        return Cell(f"{anchor}-alone", f"{deployment.pattern} without Dynamo", found)
    return Cell(anchor, deployment.pattern.name, found)


def _of_modality(deployment: Deployment, modality: Modality) -> Cell:
    worker = deployment.media[modality].worker
    claim = f"{deployment.pattern}, {modality}" + (f" on the {worker} worker" if worker else "")
    found = evidence.of_modality(deployment, modality, CHECKOUT)
    return Cell(f"{_of_pattern(deployment).anchor}-{modality}", claim, found, worker)


def _of_input(backend: str, form: InputForm) -> Cell:
    anchor = f"{backend}-{form.replace('_', '-')}"
    return Cell(anchor, INPUT_FORMS[form], evidence.of_input(backend, form, CHECKOUT))


def _title(backend: str, standalone: bool = False) -> str:
    page = {"mmref": "/how-to/serve", "mmref-dynamo": "/how-to/dynamo"}.get(backend, f"/multimodal/{backend}")
    pinned, title = versions(backend, standalone), BACKENDS[backend].title
    dynamo = f", Dynamo&nbsp;{pinned['ai-dynamo']}" if "ai-dynamo" in pinned else ""
    return f"[{title}]({page}.md) [{pinned[BACKENDS[backend].distribution]}{dynamo}]{{.release}}"


def _matrix(corner: str, rows: list[list[object]]) -> str:
    return table([corner, *(pattern.name for pattern in PATTERNS)], rows, "matrix")


def _where_it_ran(rows: list[list[object]]) -> str:
    runs = [cell.evidence.run for row in rows for cell in row if isinstance(cell, Cell) and cell.evidence.run]
    hardware = " and ".join(dict.fromkeys(run.hardware for run in runs))
    return f"\n[The runs were on {hardware}. Each cell's evidence names the model.]{{.release}}\n" if runs else ""


def pattern_matrix() -> str:
    rows: list[list[object]] = [[_title(name), *map(_of_pattern, each.deployments)] for name, each in BACKENDS.items()]
    return _matrix("Backend", rows) + _where_it_ran(rows)


def standalone_matrix(backend: str = "") -> str:
    names = [backend] if backend else [name for name, each in BACKENDS.items() if each.standalone]
    return _matrix("Engine", [[_title(name, True), *map(_of_pattern, BACKENDS[name].standalone)] for name in names])


def _modality_row(backend: str, modality: Modality) -> list[Cell]:
    return [_of_modality(deployment, modality) for deployment in BACKENDS[backend].deployments]


def modality_matrix() -> str:
    rows = {modality: [[_title(name), *_modality_row(name, modality)] for name in BACKENDS] for modality in MODALITIES}
    return "\n".join(_matrix(modality.title(), rows[modality]) for modality in MODALITIES)


def input_matrix() -> str:
    rows = [[_title(name), *(_of_input(name, form) for form in INPUT_FORMS)] for name in BACKENDS]
    return table(["Backend", *INPUT_FORMS.values()], rows, "matrix")


def backend_matrix(backend: str) -> str:
    rows: list[list[object]] = [["Pattern", *map(_of_pattern, BACKENDS[backend].deployments)]]
    rows += [[modality.title(), *_modality_row(backend, modality)] for modality in MODALITIES]
    return _matrix(f"[{release(backend)}]{{.release}}", rows) + _where_it_ran(rows)


def input_table(backend: str) -> str:
    cells = [_of_input(backend, form) for form in INPUT_FORMS]
    return table(["Input", "Support", "Notes"], [[cell.claim, cell, " ".join(_remarks(cell))] for cell in cells])


def grounds(backend: str) -> str:
    """Every cell of one backend, with what stands behind it."""
    cells = []
    for deployment in BACKENDS[backend].deployments:
        cells += [_of_pattern(deployment), *(_of_modality(deployment, modality) for modality in MODALITIES)]
    cells += [_of_input(backend, form) for form in INPUT_FORMS]
    cells += map(_of_pattern, BACKENDS[backend].standalone)
    return "\n\n".join(["::::{container} grounds", *map(_entry, cells), "::::"])


def _entry(cell: Cell) -> str:
    found = cell.evidence
    lines = _remarks(cell)
    if found.run:
        lines += [f"{code(found.run.script)} [ran](#runs) on {found.run.hardware}, with {found.run.model}."]
    if found.support.link:
        lines += [f"<{found.support.link}>"]
    lines += [f"[{' '.join(_citation(symbol))}]{{.citation}}" for symbol in found.support.symbols]
    return "\n: ".join([f"[{cell.claim}]{{#{cell.anchor}}} [{found.level}]{{.level .{found.level}}}", *lines])


def _remarks(cell: Cell) -> list[str]:
    return [prose(text) for text in (cell.evidence.support.reason, cell.evidence.support.note) if text]


def _citation(symbol: Symbol) -> Iterator[str]:
    yield f"{code(symbol.name)} in {code(symbol.file)}"
    if symbol.holds:
        yield f"holds {code(*symbol.holds)}"
    if symbol.lacks:
        yield f"lacks {code(*symbol.lacks)}"
