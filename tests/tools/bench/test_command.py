import base64
import io
import json

import pytest
from PIL import Image
from typer.testing import CliRunner

from mmref.cli import app
from mmref.errors import UserError
from tests.support.threaded import ThreadedServer
from tests.tools.bench.paced import Paced

SMALL = ("--image-size", "64x48", "--output-tokens", "3")


def invoke(*words, status=0):
    result = CliRunner().invoke(app, ["bench", *map(str, words)], catch_exceptions=False, env={"COLUMNS": "200"})
    assert result.exit_code == status, result.output
    return result.stdout


def bench(*words, status=0):
    return json.loads(invoke(*words, "--json", status=status))


def media(bodies):
    parts = (part for body in bodies for part in body["messages"][0]["content"] if part["type"] != "text")
    return [part[part["type"]]["url"] for part in parts]


@pytest.fixture
def paced():
    with Paced() as server:
        yield server


def test_every_endpoint_gets_the_same_requests_and_no_level_repeats_an_image(paced):
    with Paced() as other:
        report = bench(paced.url, f"{other.url}/v1", *SMALL, "--concurrency", "1,2", "--rate", 500, "--requests", 3)
    assert sorted(map(json.dumps, paced.bodies)) == sorted(map(json.dumps, other.bodies))
    assert len(set(media(paced.bodies))) == 1 + 3 * 3
    assert [run["load"] for run in report["runs"]] == ["1 stream", "2 streams", "500 a second"] * 2
    assert Image.open(io.BytesIO(base64.b64decode(media(paced.bodies)[0].partition(",")[2]))).size == (64, 48)


def test_a_seed_repeats_a_run_and_no_seed_does_not(paced):
    seed = bench(paced.url, *SMALL, "--requests", 1)["runs"][0]["seed"]
    bench(paced.url, *SMALL, "--requests", 1, "--seed", seed)
    bench(paced.url, *SMALL, "--requests", 1)
    assert paced.bodies[1] == paced.bodies[3] != paced.bodies[5]


def test_the_shares_of_text_and_reuse_are_exact(paced):
    (run,) = bench(paced.url, *SMALL, "--workload", "mixed", "--reuse", 0.5, "--requests", 10, "--warmup", 0)["runs"]
    assert (len(media(paced.bodies)), len(set(media(paced.bodies)))) == (5, 3)
    assert run["summary"]["media_reuse"] == pytest.approx(0.4)
    assert len({json.dumps(body) for body in paced.bodies}) == 10


@pytest.mark.parametrize("load", [("--concurrency", 4), ("--rate", 1000)])
def test_requests_overlap(load):
    with Paced(together=4) as server:
        (run,) = bench(server.url, *SMALL, *load, "--requests", 4, "--warmup", 0)["runs"]
    assert run["summary"]["failed"] == 0


def test_the_opening_chunk_is_no_token():
    with Paced(first_token=0.05) as server:
        (run,) = bench(server.url, *SMALL, "--requests", 1, "--warmup", 0)["runs"]
    assert len(run["samples"][0]["chunks"]) == 3
    assert run["summary"]["first_token"]["p50"] >= 0.05


def test_failures_are_counted_and_named():
    with Paced(faults={2: "refuse", 3: "cut"}) as server:
        text = invoke(server.url, *SMALL, "--requests", 4, status=1)
    for words in ("4 (2 failed)", "HTTP 400: no images here", "without a finish reason"):
        assert words in text
    with Paced(faults={1: "refuse"}) as server, pytest.raises(UserError, match=r"warm-up.*no images here"):
        invoke(server.url, *SMALL)


def test_a_field_can_be_removed(paced):
    bench(paced.url, *SMALL, "--requests", 1, "--extra-body", '{"ignore_eos": null, "top_k": 2}')
    assert [("ignore_eos" in body, body["top_k"]) for body in paced.bodies] == [(False, 2)] * 2


def test_a_folder_is_sent_as_it_is_and_running_out_counts_as_reuse(paced, tmp_path):
    Image.new("RGB", (40, 50)).save(tmp_path / "A.PNG")
    (tmp_path / "._A.PNG").write_bytes(b"left by macOS")
    (run,) = bench(paced.url, "--folder", tmp_path, "--requests", 2, "--warmup", 0)["runs"]
    assert (
        media(paced.bodies)
        == ["data:image/png;base64," + base64.b64encode((tmp_path / "A.PNG").read_bytes()).decode()] * 2
    )
    assert (run["summary"]["media_reuse"], run["samples"][0]["items"][0]["size"]) == (0.5, [40, 50])
    with pytest.raises(UserError, match="holds no video"):
        invoke(paced.url, "--folder", tmp_path, "--workload", "video")


def test_a_trace_is_replayed_in_the_order_of_its_times(paced, tmp_path):
    lines = [{"timestamp": at, "messages": [{"role": "user", "content": f"at {at}"}]} for at in (1000.1, 1000)]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    (run,) = bench(paced.url, "--trace", trace, "--output-tokens", 2, "--warmup", 0)["runs"]
    assert run["samples"][1]["sent"] - run["samples"][0]["sent"] == pytest.approx(0.1)
    assert {body["messages"][0]["content"]: "timestamp" in body for body in paced.bodies} == {
        "at 1000": False,
        "at 1000.1": False,
    }


def test_saved_runs_from_one_address_are_told_apart_and_ranked_per_gpu(paced, tmp_path):
    first, second = tmp_path / "a.json", tmp_path / "b.json"
    report = bench(paced.url, *SMALL, "--requests", 2, "--gpus", 8, "--per-token-ms", 1e6, "--save", first)
    report["runs"][0]["gpus"] = 4
    second.write_text(json.dumps(report), encoding="utf-16")
    again = bench(first, second)
    assert [label.split()[0] for label in again["ranking"]] == [str(second), str(first)]
    assert again["runs"][0]["summary"] == report["runs"][0]["summary"]
    assert bench(first, "--first-token-ms", 0.001)["runs"][0]["summary"]["goodput"] == 0


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (("--image-size", "big"), "not a size"),
        (("--image-size", "99999x10"), "not a size"),
        (("--rate", "nan"), "positive numbers"),
        (("--concurrency", "1,0"), "counts up to"),
        (("--rate", 100, "--rate", 200), "--rate is given more than once"),
        (("--workload", "sound"), "new-pictures"),
        (("--extra-body", "[]"), "not a JSON object"),
        (("--label", "a", "--label", "b"), "once for each"),
        (("--trace", "t.jsonl", "--reuse", 1), "does not apply to a trace"),
        (("gone.json",), "cannot read"),
        ((__file__,), "not a run saved"),
    ],
)
def test_bad_options_are_refused_before_anything_is_sent(paced, words, complaint):
    with pytest.raises(UserError, match=complaint):
        invoke(paced.url, *words)
    assert paced.bodies == []


def test_mmref_adds_its_stages(tiny):
    with ThreadedServer(tiny("smolvlm"), "E/P/D") as server:
        words = ("--video-seconds", 1, "--video-size", "65x48", "--requests", 2, "--reuse", 1, "--prompt-tokens", 2)
        (run,) = bench(server.url, *SMALL, *words)["runs"]
    summary = run["summary"]
    assert {"preprocess", "encode", "prefill", "decode", "embeddings transfer", "KV transfer"} <= set(summary["stages"])
    assert (summary["output_tokens"], summary["media_reuse"]) == (3, 0.5)
    assert 0.3 < summary["cached_share"] < 0.5


def test_one_endpoints_levels_stand_side_by_side_with_only_the_percentiles_that_they_support(paced, tmp_path):
    words = (paced.url, *SMALL, "--concurrency", "1,4", "--label", "<i>mine</i>", "--html", tmp_path / "page.html")
    few, many = invoke(*words, "--requests", 10), invoke(*words, "--requests", 100)
    assert any("1 stream" in line and "4 streams" in line for line in few.splitlines())
    assert ("TTFT p90" in few, "p99" in few, "TTFT p99" in many) == (True, False, True)
    page = (tmp_path / "page.html").read_text()
    assert ("&lt;i&gt;mine" in page, "<i>" in page, page.count("<circle")) == (True, False, 4)
