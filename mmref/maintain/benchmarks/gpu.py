"""Times mmref beside transformers' `generate` on a GPU, on random weights of Qwen2.5-VL-7B's shape."""

import argparse
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as tf
from PIL import Image

from mmref.maintain.testbed.checkpoints import write_checkpoint
from mmref.maintain.testbed.media import blotches
from mmref.maintain.testbed.reference import Reference
from mmref.maintain.testbed.server import Server, at_once

Question = tuple[tuple[Image.Image, str], int]  # an image and words, and how many tokens to generate

TEXT = {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
}
VISION = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584}
STREAM_TOKENS = 128


def write_model(folder: Path, device: str, tiny: bool) -> None:
    """The tiny checkpoint's tokenizer and processor, with large weights in place of its own."""
    config = tf.AutoConfig.from_pretrained(write_checkpoint("qwen2_5_vl", folder))
    if not tiny:
        ids = {name: value for name, value in vars(config).items() if name.endswith("_token_id")}
        config = tf.Qwen2_5_VLConfig(text_config=TEXT, vision_config=VISION, **ids)
        (folder / "model.safetensors").unlink()
        with torch.device(device):
            tf.AutoModelForMultimodalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)


def workload(seed: int, count: int) -> list[Question]:
    rng = random.Random(seed)
    talks = [(blotches(seed * 100 + n, (196, 168)), "word " * rng.randint(10, 200)) for n in range(count)]
    return [(talk, STREAM_TOKENS if count == 1 else rng.randint(16, 256)) for talk in talks]


def rate(run: Callable[[list[Question]], None], count: int) -> float:
    """Tokens a second, after a run of the same size that is not timed."""
    run(workload(0, count))
    requests, start = workload(count, count), time.perf_counter()
    run(requests)
    return sum(tokens for _, tokens in requests) / (time.perf_counter() - start)


def time_transformers(folder: Path, device: str) -> tuple[list[float], int]:
    reference = Reference(folder, device, torch.bfloat16)
    processor, model = reference.processor, reference.model

    def run(requests: list[Question]) -> None:
        """One padded batch, which runs until its longest answer ends."""
        chats = [
            [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
            for (_, text), _ in requests
        ]
        texts = processor.apply_chat_template(chats, add_generation_prompt=True)
        images, longest = [image for (image, _), _ in requests], max(tokens for _, tokens in requests)
        inputs = processor(text=texts, images=images, padding=True, padding_side="left", return_tensors="pt")
        model.generate(**inputs.to(device), max_new_tokens=longest, do_sample=False, eos_token_id=None).cpu()

    streamed = sum(
        weight.nbytes for part in (model.get_decoder().layers, model.lm_head) for weight in part.parameters()
    )
    return [rate(run, count) for count in (1, 32)], streamed


def bandwidth(device: str) -> float:
    """Bytes a second, reading 1 GiB."""
    data, times = torch.ones(1 << 28, device=device), []
    for _ in range(5):
        start = time.perf_counter()
        data.sum().item()
        times.append(time.perf_counter() - start)
    return data.nbytes / min(times)


def time_mmref(folder: Path, device: str) -> tuple[list[float], float]:
    answers: list[list[Any]] = []

    def ask(request: Question) -> Any:
        return server.ask(request[0], max_tokens=request[1], ignore_eos=True, logprobs=False, top_logprobs=0)

    with Server.serve(folder, "--device", device, "--dtype", "bfloat16") as server:
        rates = [rate(lambda requests: answers.append(at_once(ask, requests)), count) for count in (1, 32)]
    return rates, answers[1][0]["timings"]["decode_ms"] / 1000 / (STREAM_TOKENS - 1)


def main() -> None:
    parser = argparse.ArgumentParser("python -m mmref.maintain.benchmarks.gpu", description=__doc__)
    parser.add_argument("--device", default="cuda")
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as name:
        write_model(folder := Path(name), device, tiny=device == "cpu")
        (stock, streamed), limit = time_transformers(folder, device), bandwidth(device)
        torch.cuda.empty_cache()
        ours, step_seconds = time_mmref(folder, device)
    print(
        "On a CPU, with a tiny model: this only shows that the script runs."
        if device == "cpu"
        else torch.cuda.get_device_name()
    )
    for label, mine, theirs in zip(("one stream", "32 requests of mixed length"), ours, stock, strict=True):
        print(f"{label}: {mine:,.0f} tokens/s against {theirs:,.0f} for generate, {mine / theirs:.1f}× (goal 2×)")
    share = streamed / step_seconds / limit
    print(f"decode reads weights at {share:.0%} of the measured {limit / 1e9:,.0f} GB/s (goal 70%)")


if __name__ == "__main__":
    main()
