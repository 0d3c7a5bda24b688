"""Published comparisons on equal GPUs, set up for the planner as their authors describe them."""

from dataclasses import dataclass

from mmref.tools.bench.workload import Targets, Workload
from mmref.tools.plan.fit import Parallel, fit
from mmref.tools.plan.hardware import Cluster
from mmref.tools.plan.layout import EngineProfile, Layout, Pool
from mmref.tools.plan.plan import MARGIN, Planner
from mmref.tools.plan.presets import preset


@dataclass(frozen=True)
class Published:
    source: str
    case: str
    model: str
    gpus: str
    workload: Workload
    encoders: int
    shared: bool
    gain: float  # in goodput, over plain replicas
    max_pixels: int | None = None
    engine: EngineProfile | None = None  # if not vLLM's defaults
    lockstep: bool = False  # of the plain replicas

    def predicted(self) -> float:
        model = preset(self.model, {"max_pixels": self.max_pixels} if self.max_pixels else {})
        # NVIDIA set no target for TTFT, so it gets vLLM's loose one.
        planner = Planner(model, Cluster.parse(self.gpus), self.workload, Targets(20, 0.1))
        planner.engine = self.engine or planner.engine
        count, gpu = planner.cluster.count, planner.cluster.gpu

        def pool(stages: str, replicas: int, shared: bool = False) -> Pool:
            room = fit(planner.model.shape, gpu, Parallel(), 1, "E" in stages, shared).kv_bytes
            return Pool(stages, replicas, kv_bytes=room, lockstep=self.lockstep and stages == "EPD")

        hosts = pool("PD", count if self.shared else count - self.encoders, self.shared)
        split, plain = Layout((Pool("E", self.encoders), hosts), self.shared), Layout((pool("EPD", count),))
        return planner.result(split).goodput / planner.result(plain).goodput


def direction(gain: float) -> str:
    return "gain" if gain > 1 + MARGIN else "loss" if gain < 1 - MARGIN else "no change"


def _vllm(case: str, images: int, text: int, gain: float) -> Published:
    workload = Workload(images, ((640, 640),), prompt_tokens=text, output_tokens=150)
    return Published("vLLM", case, "Qwen3-VL-4B", "4xA100", workload, 1, False, gain, lockstep=True)


def _nvidia(size: str, gain: float) -> Published:
    """The post does not give this experiment's traffic, so this is that of its main one.

    Its scripts send scanned pages, here taken as US Letter at 200 dpi, with 9,000 tokens of text.
    """
    workload = Workload(10, ((1700, 2200),), prompt_tokens=9000, output_tokens=1024)
    model = f"Qwen3.5-{size}"
    return Published(
        "NVIDIA", model, model, "4xGB200", workload, 8, True, gain, 256 * 32**2, EngineProfile(131072, 128)
    )


PUBLISHED = (
    _vllm("One image, 400 tokens of text", 1, 400, 24 / 23),
    _vllm("Four images, 400 tokens of text", 4, 400, 12 / 6),
    _vllm("One image, 2,000 tokens of text", 1, 2000, 18 / 8),
    _vllm("Four images, 2,000 tokens of text", 4, 2000, 8 / 4),
    _nvidia("4B", 2.62),
    _nvidia("9B", 1.50),
    _nvidia("27B", 0.65),
)
