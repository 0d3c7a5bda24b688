"""What the pages about `mmref plan` take from the planner."""

import io
from dataclasses import replace

from rich.console import Console

from handbook.markdown import code, table
from mmref.cli._model import find_model
from mmref.tools.bench.workload import workload
from mmref.tools.plan import show
from mmref.tools.plan.hardware import GPUS, Cluster
from mmref.tools.plan.plan import Planner
from mmref.tools.plan.presets import presets
from mmref.tools.plan.published import PUBLISHED, direction


def plan_output(model: str, gpus: str, traffic: str, backend: str = "vllm") -> str:
    """What `mmref plan` prints, with the command for the recommended layout alone."""
    plan = Planner(find_model(model), Cluster.parse(gpus), workload(traffic), backend=backend).plan()
    show.show(plan, Console(file=(text := io.StringIO()), width=84, highlight=False, markup=False), brief=True)
    return "```output\n" + "".join(f"{line.rstrip()}\n" for line in text.getvalue().splitlines()) + "```"


def published_gains(source: str) -> str:
    rows, header = [], ["", "Published", "Predicted", "Direction"]
    for each in (each for each in PUBLISHED if each.source == source):
        predicted = each.predicted()
        verdict = "right" if direction(predicted) == direction(each.gain) else "**missed**"
        rows.append([each.case, *(f"{gain:.2f}×, {direction(gain)}" for gain in (each.gain, predicted)), verdict])
        if each.lockstep:
            rows[-1].append(f"{replace(each, lockstep=False).predicted():.2f}×")
    return table(header + ["Predicted today"] * (len(rows[0]) > len(header)), rows)


def preset_list() -> str:
    return code(*(name.removeprefix("Qwen/").removesuffix("-Instruct") for name in presets())) + "."


def gpu_table() -> str:
    rows = [
        [gpu.name, *(f"{value:,}" for value in (gpu.gib, gpu.tflops, gpu.memory_gbs, gpu.link_gbs, gpu.network_gbs))]
        for gpu in GPUS.values()
        if gpu.name != "CPU"
    ]
    return table(["GPU", "GiB", "TFLOP/s", "Memory GB/s", "Link GB/s", "Network GB/s"], rows)
