"""Made-up records, for tests that change one thing and watch the site or a check react."""

from mmref.tools.bench.workload import Targets
from mmref.tools.catalogue import versions
from mmref.tools.render import render
from mmref.tools.sweep.record import Credit, Hardware, LayoutRecord, ProbeRecord, Record, Setup, script_hash
from mmref.tools.sweep.verdict import judge

CPU, GPU = Hardware("Xeon", 2), Hardware("Xeon", 16, "H100", 2)
PASS, UNTESTED = ProbeRecord("pass"), ProbeRecord("not testable")


def failure(problem="the answers differ"):
    return ProbeRecord("fail", "", [problem], "The usual thing.")


def record(hardware=CPU, releases=None, standalone=False, by="A. Tester", random_weights=False, patches=()):
    """vLLM's EPD and E/PD, which pass their probes of images."""
    releases = versions("vllm", standalone) if releases is None else releases
    setup = Setup("Qwen/Qwen3-VL-2B-Instruct", "vllm", standalone, "sh", hardware, releases, "", "", Targets(), [], 0)
    made = Record(setup=setup, credit=Credit(by, random_weights, list(patches)))
    for pattern, baseline in (("EPD", UNTESTED), ("E/PD", PASS)):
        probes = {"pictures": PASS, "baseline": baseline}
        layout = LayoutRecord(pattern=pattern, name=pattern, status="ok", gpus=0, date="2027-01-01", probes=probes)
        layout.script_sha256 = script_hash(render(made.options(layout)))
        made.layouts.append(layout)
    judge(made)
    return made
