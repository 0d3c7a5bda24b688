"""Precomputed embeddings: written by `mmref embed`, or a user's own, and sent in place of the media."""

import base64
import io

import pytest
import safetensors.torch
import torch
from typer.testing import CliRunner

from mmref.cli import app
from mmref.errors import UserError
from mmref.families import FAMILIES
from mmref.maintain.testbed.media import Clip, blotches, encode_audio, encode_video, saved, tone
from tests.support.threaded import ThreadedServer

IMAGE, CLIP, AUDIO = blotches(1, (200, 90)), Clip([blotches(seed) for seed in range(4)]), tone(440)
FILES = {
    "image": (IMAGE, "a.png", saved(IMAGE)),
    "video": (CLIP, "a.mov", encode_video(CLIP.frames, CLIP.fps)),
    "audio": (AUDIO, "a.wav", encode_audio(AUDIO)),
}


def embed(model, folder, name, data):
    (folder / name).write_bytes(data)
    arguments = ["embed", model, folder / name, "-o", folder / "out.safetensors", "--device", "cpu"]
    assert CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).exit_code == 0
    return (folder / "out.safetensors").read_bytes()


def embeds(data, modality="image"):
    data = safetensors.torch.save(data) if isinstance(data, dict) else data
    return {"type": f"{modality}_embeds", f"{modality}_embeds": base64.b64encode(data).decode()}


def pickled(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("model_type", FAMILIES)
def test_embeddings_give_the_answer_of_their_media_and_skip_the_encoder(model_type, tiny, oracle, tmp_path):
    with ThreadedServer(tiny(model_type), "E/P/D", enable_mm_embeds=True) as server:
        for modality in FAMILIES[model_type].modalities:
            item, name, data = FILES[modality]
            answer = server.ask([embeds(embed(tiny(model_type), tmp_path, name, data), modality), "What?"])
            oracle(model_type).expect([item, "What?"]).check(answer)
        assert server.metrics()["mmref_encodes_total"] == 0


@pytest.mark.parametrize(
    ("model_type", "options", "extras"),
    [
        ("llava", {}, {}),
        ("gemma3", {}, {}),
        ("idefics3", {"do_image_splitting": False}, {}),
        ("idefics3", {}, {"rows": 1, "cols": 2}),
        ("llama4", {"max_patches": 1}, {}),
        ("qwen2_5_vl", {}, {"image_grid_thw": [1, 6, 14]}),
    ],
)
def test_a_users_own_tensor_bare_or_with_extras(model_type, options, extras, tiny, oracle, tmp_path):
    reference = oracle(model_type)
    inputs = reference.inputs([IMAGE, "What?"], **options).to(torch.float32)
    pixels = {name: value for name, value in inputs.items() if name.startswith(("pixel", "image_grid"))}
    rows = torch.cat(
        list(reference.model.base_model.get_image_features(**pixels, return_dict=True).pooler_output)
    ).detach()
    extras = {name: torch.tensor(value) for name, value in extras.items()}
    own = {"mm_embeddings": rows, **extras} if extras else rows
    converted = embed(tiny(model_type), tmp_path, "own.pt", pickled(own))
    with ThreadedServer(tiny(model_type), enable_mm_embeds=True) as server:
        for data in (converted, own if extras else {"any name": rows[None]}):
            reference.generate(inputs, 8).check(server.ask([embeds(data), "What?"]))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_bad_embeddings_are_refused_with_the_cause_and_nothing_is_unpickled(tiny, tmp_path):
    rows, grid = torch.ones(4, 64), torch.tensor([1, 4, 4])
    good = {"mm_embeddings": rows, "image_grid_thw": grid}
    faults = {
        "not a safetensors file": pickled(Trap(tmp_path / "ran")),
        "needs image_grid_thw": {"x": rows},
        "shape [rows, 64], not torch.float32 [4, 65]": good | {"mm_embeddings": torch.ones(4, 65)},
        "not torch.int64": good | {"mm_embeddings": rows.long()},
        "not finite": good | {"mm_embeddings": rows / 0},
        "does not give the 3 rows": good | {"mm_embeddings": rows[:3]},
        "no use for ['other']": good | {"other": torch.ones(1)},
        "one named mm_embeddings": {"a": rows, "b": grid},
        "model_type 'llava'": embed(tiny("llava"), tmp_path, "a.png", saved(IMAGE)),
    }
    with ThreadedServer(tiny("qwen2_5_vl"), enable_mm_embeds=True) as server:
        for cause, data in faults.items():
            message = server.refusal(["Look", embeds(data)])
            assert message.startswith("messages[0].content[1]: ") and cause in message
        server.ask([embeds(good)])
    with ThreadedServer(tiny("qwen2_5_vl")) as server:
        assert "--enable-mm-embeds" in server.refusal([embeds(good)])
    with pytest.raises(UserError, match="neither a tensor nor a dict"):
        embed(tiny("llava"), tmp_path, "trap.pt", pickled(Trap(tmp_path / "ran")))
    assert not (tmp_path / "ran").exists()


def test_a_file_in_format_1_still_opens(tiny):
    metadata = {"mmref_format": "1", "model_type": "llava", "modality": "image", "expansion": "<image>" * 3}
    with ThreadedServer(tiny("llava"), enable_mm_embeds=True) as server:
        stored = safetensors.torch.save({"mm_embeddings": torch.ones(3, 64)}, metadata)
        assert server.tokens([embeds(stored)]) == server.tokens([embeds({"x": torch.ones(3, 64)})])
        newer = safetensors.torch.save({"mm_embeddings": torch.ones(3, 64)}, metadata | {"mmref_format": "3"})
        assert "mmref_format '3'" in server.refusal([embeds(newer)])
