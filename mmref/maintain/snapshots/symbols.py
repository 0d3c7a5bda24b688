"""Looks up the catalogue's citations in the installed wheels."""

import ast
import json
from pathlib import Path

from mmref.maintain.snapshots.environments import Environment
from mmref.tools.catalogue import Symbol, cited_symbols, snapshots


def fault(symbol: Symbol, site: Path) -> str:
    """Why the source under `site` does not bear the citation out. Empty if it does."""
    if not (path := site / symbol.file).is_file():
        return "no such file"
    node: ast.AST = ast.parse(text := path.read_text())
    for name in symbol.name.split("."):
        if not (inner := _definition(node, name)):
            return f"{name} is not defined"
        node = inner
    source = ast.get_source_segment(text, node) or ""
    faults = [f"lacks {word}" for word in symbol.holds if word not in source]
    return ", ".join(faults + [f"holds {word}" for word in symbol.lacks if word in source])


def _definition(scope: ast.AST, name: str) -> ast.AST | None:
    found = None
    for node in ast.iter_child_nodes(scope):
        targets = getattr(node, "targets", [getattr(node, "target", None)])
        if getattr(node, "name", None) == name or any(getattr(target, "id", None) == name for target in targets):
            found = node
        elif isinstance(node, ast.If | ast.Try):
            found = _definition(node, name) or found
    return found


def faults(environments: dict[str, Environment]) -> dict[str, str]:
    found = {}
    for symbol in cited_symbols():
        engine = "sglang" if symbol.distribution.startswith("sglang") else "vllm"
        environment = environments[engine if symbol.standalone else f"dynamo-{engine}"]
        environment.install()
        found[snapshots.citation(symbol)] = fault(symbol, environment.site)
    return dict(sorted(found.items()))


def write(environments: dict[str, Environment]) -> int:
    found = faults(environments)
    snapshots.SYMBOLS.write_text(json.dumps({key: not why for key, why in found.items()}, indent=1) + "\n")
    for key, why in found.items():
        if why:
            print(f"{key}: {why}")
    return int(any(found.values()))
