"""The simulation, against what can be worked out by hand."""

from dataclasses import replace as change
from statistics import fmean

import pytest
from msgspec.structs import replace

from mmref.cli._model import find_model
from mmref.tools.bench.workload import Item, Targets, TrafficRequest
from mmref.tools.plan.costs import Costs, EncodeCost, Speeds, StepTime
from mmref.tools.plan.fit import Parallel
from mmref.tools.plan.goodput import PRECISION, Judge
from mmref.tools.plan.hardware import Cluster
from mmref.tools.plan.layout import EngineProfile, Layout, Pool
from mmref.tools.plan.simulate import Simulation
from mmref.topology import Pattern

MODEL = find_model("Qwen3-VL-8B")
FREE = 1e30
# Every step takes 10 ms, and nothing else takes time unless a job says so.
FLAT = Costs(MODEL, Speeds(FREE, FREE, FREE, FREE, FREE, FREE, 0, 0, 0, 0, 0.01, 0, 0))
ROOFLINE = Costs(MODEL, Speeds.roofline(Cluster.parse("8xH100"), MODEL.shape))
IMAGE = EncodeCost(False, preprocess=0.1, kernels=1, layers=10, transfer=0.03)


def layout(pattern, shared=False, kv_bytes=1 << 40):
    groups = Pattern.parse(pattern).groups
    return Layout(tuple(Pool(group.stages, group.replicas, Parallel(), kv_bytes) for group in groups), shared)


def job(*items, output=11, prompt=100):
    return replace(FLAT.job(items, prompt, 0, output), transfer=0.5)


def together(pattern, *jobs, shared=False, kv_bytes=1 << 40, **engine):
    """Each job's two times, in the order in which they end."""
    simulation = Simulation(layout(pattern, shared, kv_bytes), FLAT, EngineProfile(**engine))
    return [
        pytest.approx((each.first_token, each.per_token)) for each in simulation.concurrently(list(jobs), len(jobs))
    ]


@pytest.mark.parametrize(
    ("pattern", "times"),
    [("EPD", (2.21, 0.01)), ("E/PD", (2.24, 0.01)), ("2E/1PD", (1.14, 0.01)), ("EP/D", (2.21, 0.06))],
)
def test_a_lone_request_takes_the_sum_of_its_stages(pattern, times):
    assert together(pattern, job(IMAGE, IMAGE)) == [times]


def test_tensor_parallelism_does_not_speed_up_the_tower():
    wide = Layout((Pool("EPD", 1, Parallel(4), 1 << 40),))
    assert Simulation(wide, FLAT, EngineProfile()).concurrently([job(IMAGE)], 1)[0].first_token == pytest.approx(1.11)
    assert Judge(FLAT, EngineProfile(), [job(IMAGE, output=1)], Targets()).ceiling(wide) == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("images", [1, 4])
def test_a_wide_worker_waits_for_whichever_of_its_gpus_are_encoding(images):
    shared = Layout((Pool("E", 4), Pool("PD", 1, Parallel(4), 1 << 40)), shared=True)
    jobs = [job(output=21), job(*[replace(IMAGE, preprocess=0.095)] * images, output=1)]
    outcomes = Simulation(shared, FLAT, EngineProfile()).concurrently(jobs, 2)
    assert max(each.per_token for each in outcomes) == pytest.approx(0.01 + 1 / 20)


@pytest.mark.parametrize(("backend", "first_token"), [("vllm", 1.14), ("sglang", 2.24), ("trtllm", 2.24)])
def test_only_some_backends_spread_a_requests_images_over_encoders(backend, first_token):
    simulation = Simulation(layout("2E/1PD"), FLAT, EngineProfile.of(backend, Cluster.parse("H100").gpu))
    assert simulation.concurrently([job(IMAGE, IMAGE)], 1)[0].first_token == pytest.approx(first_token)


def test_a_prompt_is_prefilled_in_chunks():
    assert together("EPD", job(prompt=250), chunk=100) == [(0.03, 0.01)]


def test_who_waits_for_the_tower():
    stream, image = job(output=21), job(replace(IMAGE, preprocess=0.095), output=1)
    assert together("EPD", stream, image)[-1] == (0.01, 0.01 + 1 / 20)
    assert together("E/PD", stream, image)[0] == (0.01, 0.01)
    assert together("E/PD", stream, image, shared=True)[0] == (0.01, 0.01 + 1 / 20)
    assert together("EPD", job(output=15), image, interleaves=True)[0] == (0.01, 0.01 + 0.5 / 14)


@pytest.mark.parametrize(("lockstep", "per_token"), [(False, 0.01), (True, 0.01 + 1 / 20)])
def test_in_lockstep_an_image_holds_up_the_other_replica(lockstep, per_token):
    replicas = Layout((Pool("EPD", 2, Parallel(), 1 << 40, lockstep),))
    jobs = [job(output=21), job(replace(IMAGE, preprocess=0.095), output=1)]
    outcomes = Simulation(replicas, FLAT, EngineProfile()).concurrently(jobs, 2)
    assert max(each.per_token for each in outcomes) == pytest.approx(per_token)
    assert replicas.reduced()[1] == (1 if lockstep else 2)


def test_a_backend_that_encodes_video_at_prefill_gains_nothing_from_encoders():
    videos = job(*[replace(IMAGE, video_or_sound=True)] * 2)
    assert together("2E/1PD", videos) == [(1.14, 0.01)]
    assert together("2E/1PD", videos, video_at_prefill=True) == [(2.21, 0.01)]


@pytest.mark.parametrize("limit", [{"kv_bytes": job().held_bytes}, {"max_running": 1}])
def test_a_request_waits_for_room(limit):
    assert together("EPD", job(), job()) == [(0.01, 0.01)] * 2
    assert together("EPD", job(), job(), **limit) == [(0.01, 0.01), (0.12, 0.01)]


def test_an_encoder_queues_as_pollaczek_and_khinchine_say():
    """With Poisson arrivals at a load of 0.6, the mean wait for a fixed service is 0.6 / (2 × 0.4) of it."""
    jobs = [job(replace(IMAGE, preprocess=0, transfer=0), output=1)]
    outcomes = Simulation(layout("E/PD"), FLAT, EngineProfile()).at_rate(jobs, 6000, 0.6, 1, seed=0)
    assert fmean(each.first_token for each in outcomes) - 1.01 == pytest.approx(0.75, rel=0.1)


def test_goodput_is_where_the_targets_stop_being_met():
    jobs = ROOFLINE.jobs([TrafficRequest((Item("image", key, (1024, 768)),), 200, 50) for key in range(20)])
    judge, split = Judge(ROOFLINE, EngineProfile(), jobs, Targets(0.2, 0.02)), layout("1E/3PD")
    best = judge.goodput(split)
    assert 0 < best.goodput < judge.ceiling(split)
    assert judge.targets.met(best.first_token, best.per_token)
    beyond = judge.tails(split, best.goodput * PRECISION**2)
    assert not judge.targets.met(beyond.first_token, beyond.per_token)
    assert change(judge, targets=Targets(0.01, 1)).goodput(split).goodput == 0


def test_repeated_media_is_neither_encoded_nor_prefilled():
    first, second = (Item("image", key, (640, 640)) for key in range(2))
    jobs = ROOFLINE.jobs([TrafficRequest(items, 5, 5) for items in [(first,), (first, second), (second, first)]])
    assert [(len(each.encodes), each.prompt_tokens - each.new_tokens) for each in jobs] == [(1, 0), (1, 402), (0, 0)]


def test_a_step_reads_only_the_experts_that_its_tokens_choose():
    model = find_model("Qwen3-VL-30B-A3B")
    step = StepTime(Costs(model, replace(FLAT.speeds, memory_bytes=2, per_step=0)), 1)  # a parameter a second
    assert step(0, 0, 1, 0) == pytest.approx(3.04e9, rel=0.01)
    assert step(0, 0, 1000, 0) == pytest.approx(30.2e9, rel=0.01)
