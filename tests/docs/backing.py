"""What the records show of a cell, worked out from their JSON and without the site's code."""

import json
from functools import cache
from importlib import metadata

from handbook import records
from mmref.tools.catalogue.snapshots import pins
from mmref.tools.render import Options, render
from mmref.tools.sweep.record import script_hash
from mmref.topology import Pattern

CORE = {"pictures", "noise", "order", "prefix-cache"}
CLIPS = {"a video": "video", "audio": "audio"}  # by the name of the baseline probe's case


@cache
def current_layouts(folder):
    """(record, layout) for each that started from today's script."""
    found = []
    for path in folder.glob("*.json"):
        record = json.loads(path.read_text(encoding="utf-8"))
        setup = record["setup"]
        for layout in record["layouts"]:
            if layout["status"] == "failed" or layout["own_script"]:
                continue
            given = {key: setup[key] for key in ("backend", "model", "format", "standalone")}
            given |= {key: layout[key] for key in ("tp", "ep", "share_gpus", "gpus_per_node", "image")}
            extra = {stages: tuple(words) for stages, words in layout["extra"].items()}
            script = render(Options(pattern=Pattern.parse(layout["pattern"]), extra=extra, **given))
            if script_hash(script) == layout["script_sha256"]:
                found.append((record, layout))
    return found


def outcome(layout, about):
    """`about` is "pattern", "image" or a probe's name. None where the layout shows nothing of it."""
    status = {name: probe["status"] for name, probe in layout["probes"].items()}
    of_images = about in ("pattern", "image")
    needed = ["pictures", *["baseline"] * ("/" in layout["pattern"])] if of_images else [about]
    if any(status.get(name) not in ("pass", "fail") for name in needed):
        return None
    problems = layout["probes"].get("baseline", {}).get("problems", [])
    differing = {CLIPS.get(problem.partition(":")[0], "image") for problem in problems}
    bearing = CORE | {"baseline"} if about == "pattern" else CORE if of_images else {about}
    return "fault" if about in differing or any(status.get(name) == "fail" for name in bearing) else "ran"


def other_releases(setup, standalone):
    backend, pinned = setup["backend"], {}
    if backend.startswith("mmref"):
        pinned["mmref"] = metadata.version("mmref")
    else:
        engine = "tensorrt-llm" if backend == "trtllm" else backend
        pinned[engine] = (pins()["dynamo"] | (pins()["standalone"] if standalone else {}))[engine]
    if backend != "mmref" and not standalone:
        pinned = {"ai-dynamo": pins()["dynamo"]["ai-dynamo"], **pinned}
    words = []
    for name, pin in pinned.items():
        version = (setup["releases"].get(f"{name}-cpu") or setup["releases"].get(name, "")).split("+")[0]
        if version != pin:
            words.append(("Dynamo " if name == "ai-dynamo" else "") + version if version else "an unknown release")
    return ", ".join(dict.fromkeys(words))


def backing(backend, pattern, about, standalone=False):
    """What the cell should say, or None if no run backs it. With no pattern, any will do."""
    found = []
    for record, layout in current_layouts(records.FOLDER):
        setup = record["setup"]
        same = setup["backend"] == backend and (setup["standalone"] == standalone or backend == "mmref")
        if same and pattern in (None, Pattern.parse(layout["pattern"]).name) and (word := outcome(layout, about)):
            other = other_releases(setup, standalone)
            worse = bool(other), not setup["hardware"]["gpus"], word == "ran", record["credit"]["random_weights"]
            found.append((worse, -int(layout["date"].replace("-", "")), f"{word} on {other}" if other else word))
    return min(found)[-1] if found else None
