"""What each worker holds and does, and what survives the hand-offs between them."""

import pytest
import torch
from safetensors import safe_open

from mmref.maintain.testbed.media import Clip, blotches, turns
from mmref.maintain.testbed.server import at_once, wait_until
from mmref.topology import PATTERNS
from tests.support.threaded import ThreadedServer

TALK = [blotches(1), "What is this?"]


@pytest.fixture(scope="module")
def servers(tiny):
    running = {str(pattern): ThreadedServer(tiny("qwen2_5_vl"), str(pattern)).__enter__() for pattern in PATTERNS}
    yield running
    for server in running.values():
        server.__exit__()


@pytest.fixture(params=["EPD", "E/P/D"])
def server(request, servers):
    yield servers[request.param]
    servers[request.param].wait_until_idle()


@pytest.mark.parametrize(
    ("model_type", "vision"), [("idefics3", ("vision_model", "connector")), ("qwen2_5_vl", ("visual",))]
)
def test_a_worker_holds_only_the_weights_of_its_stages(model_type, vision, tiny):
    sizes = {"encoder": 0, "language": 0}
    with safe_open(tiny(model_type) / "model.safetensors", "pt") as file:
        for name in file.keys():  # noqa: SIM118
            sizes["encoder" if any(word in name for word in vision) else "language"] += file.get_tensor(name).nbytes
    with ThreadedServer(tiny(model_type), "E/P/D") as server:
        encode, prefill, decode = (worker["weight_bytes"] for worker in server.get("/workers"))
        assert encode == sizes | {"language": 0}
        assert prefill == decode == sizes | {"encoder": 0}
        assert all(any(word in name for word in vision) for name in server.worker("E").encoder.tower.model.state_dict())
        assert (server.worker("E").engine, server.worker("D").encoder) == (None, None)


@pytest.mark.parametrize("pattern", ["E/P/D", "EP/D"])
def test_decode_never_recomputes_the_prompt(pattern, servers, monkeypatch):
    server, seen = servers[pattern], []
    runner = server.worker("D").engine.runner
    forward = runner.forward
    monkeypatch.setattr(
        runner, "forward", lambda chunks: seen.extend((c.start, c.end) for c in chunks) or forward(chunks)
    )
    length = server.ask([blotches(50), "New"], ignore_eos=True)["usage"]["prompt_tokens"]
    assert seen == [(index, index + 1) for index in range(length, length + 7)]
    assert server.metrics()["mmref_prefill_tokens_total", "D0"] == 0


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 1, "seed": 7, "n": 3},
        {"temperature": 0.8, "seed": -1, "top_p": 0.9, "top_k": 40, "min_p": 0.01},
        {"presence_penalty": 1.5, "frequency_penalty": 0.5, "repetition_penalty": 1.3},
    ],
)
def test_sampling_is_the_same_in_every_pattern(sampling, servers):
    answers = [server.ask(TALK, max_tokens=24, ignore_eos=True, **sampling)["choices"] for server in servers.values()]
    tokens = [[choice["token_ids"] for choice in choices] for choices in answers]
    assert tokens == tokens[:1] * 4
    assert len({tuple(each) for each in tokens[0]}) == sampling.get("n", 1)
    assert servers["EPD"].tokens(TALK, max_tokens=24, ignore_eos=True) not in tokens[0]


def test_the_repetition_penalty_matches_transformers(server, oracle):
    expected = oracle("qwen2_5_vl").expect(TALK, max_tokens=24, generation={"repetition_penalty": 1.7})
    expected.check(server.ask(TALK, max_tokens=24, repetition_penalty=1.7))


def test_an_answer_that_ends_at_its_first_token(server, oracle):
    def outcome(**fields):
        answer = server.ask(TALK, **fields)
        choice = answer["choices"][0]
        return choice["message"]["content"], choice["finish_reason"], answer["usage"]["completion_tokens"]

    tokenizer = oracle("qwen2_5_vl").processor.tokenizer
    letter, end = {tokenizer.convert_tokens_to_ids("x"): 100}, {tokenizer.eos_token_id: 100}
    assert outcome(logit_bias=end) == ("", "stop", 1)
    assert outcome(logit_bias=end, ignore_eos=True, max_tokens=3) == ("", "length", 3)
    assert outcome(logit_bias=letter, stop="x") == ("", "stop", 1)
    assert outcome(logit_bias=letter, stop="xx") == ("", "stop", 2)
    assert outcome(logit_bias=letter, stop_token_ids=list(letter)) == ("", "stop", 1)
    assert outcome(logit_bias=letter, max_tokens=1) == ("x", "length", 1)


def test_a_generated_placeholder_is_plain_text(server, oracle):
    image_id = oracle("qwen2_5_vl").model.config.image_token_id
    assert server.tokens(TALK, logit_bias={image_id: 100}) == [image_id] * 8


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
@pytest.mark.parametrize(("model_type", "typed"), [("qwen2_5_vl", "<|image_pad|>"), ("smolvlm", "<image> <video>")])
def test_a_typed_placeholder_stays_text(role, model_type, typed, tiny, oracle):
    reference = oracle(model_type)
    tokenizer, image_id = reference.processor.tokenizer, reference.model.config.image_token_id
    with ThreadedServer(tiny(model_type)) as server:
        plain = server.ask(TALK)["prompt_token_ids"]
        text = f"see {typed}<end>"
        prompt = server.ask(messages=[{"role": role, "content": text}, *turns(TALK)])["prompt_token_ids"]
    assert prompt.count(image_id) == plain.count(image_id)
    assert text in tokenizer.decode(prompt, skip_special_tokens=True)


def test_items_keep_their_order_over_two_encoders_when_one_is_slow_and_one_is_cached(tiny, oracle):
    talk = [blotches(1), Clip([blotches(seed) for seed in range(2, 6)]), blotches(9), "In order?"]
    with ThreadedServer(tiny("qwen2_5_vl"), "2E/1P/1D") as server:
        server.ask([blotches(9), "Remember this"])
        workers = [each.worker for each in server.deployment.supervisor.workers[:2]]
        for worker in workers:

            def slowly(item, encode=worker.encoder.tower.encode):
                if item.modality == "image":
                    wait_until(lambda: sum(len(w.encoder.cache._entries) for w in workers) == 2)
                return encode(item)

            worker.encoder.tower.encode = slowly
        answer = server.ask(talk)
    oracle("qwen2_5_vl").expect(talk).check(answer)
    encodes = [span for span in answer["timings"]["timeline"] if span["stage"] == "encode"]
    assert {span["worker"] for span in encodes} == {"E0", "E1"}
    assert sorted(span["details"]["cached"] for span in encodes) == [False, False, True]


@pytest.mark.parametrize("rows", [-1, 1])
def test_a_wrong_number_of_rows_fails_only_its_own_request(rows, tiny, oracle):
    with ThreadedServer(tiny("llava"), "E/PD") as server:
        server.ask([blotches(1), "A"])
        (embedding,) = server.worker("E").encoder.cache._entries.values()
        right = embedding.tensors["mm_embeddings"]
        embedding.tensors["mm_embeddings"] = torch.cat([right, right])[: len(right) + rows]
        bad, good = at_once(lambda seed: server.post([blotches(seed), "A"]), [1, 2])
        assert f"places for 36 rows of embeddings, and {36 + rows} were given" in bad.text
        oracle("llava").expect([blotches(2), "A"]).check(good.json())
        server.wait_until_idle()


def test_running_out_of_memory_on_one_request_fails_only_that_one(server, oracle, monkeypatch):
    runner = server.worker("D").engine.runner
    forward, batches = runner.forward, []

    def hungry(chunks):
        batches.append(len(chunks))
        if any(chunk.sequence.sampling.seed == 13 and chunk.sequence.generated > 100 for chunk in chunks):
            raise torch.OutOfMemoryError("out of memory")
        return forward(chunks)

    monkeypatch.setattr(runner, "forward", hungry)
    bad, good = at_once(lambda seed: server.post(TALK, seed=seed, max_tokens=17 * seed, ignore_eos=True), [13, 12])
    assert (bad.status_code, max(batches)) == (500, 2)
    oracle("qwen2_5_vl").expect(TALK, max_tokens=204, generation={"eos_token_id": None}).check(good.json())


def test_warmup_passes_every_stage_and_leaves_no_trace(tiny, monkeypatch):
    from mmref.server.transport.shared_memory import SharedMemory

    offered, offer = [], SharedMemory.offer
    monkeypatch.setattr(SharedMemory, "offer", lambda self, tensors: offered.extend(tensors) or offer(self, tensors))
    for model_type in ("idefics3", "qwen2_audio"):
        with ThreadedServer(tiny(model_type), "2E/1P/1D") as server:
            server.wait_until_idle()
            assert not any(value for name, value in server.metrics().items() if "created" not in str(name))
            assert not any(server.worker(stage).engine.scheduler.table.page_of for stage in "PD")
    assert [name.removeprefix("packed_") for name in offered] == ["mm_embeddings", "kv"] * 4
