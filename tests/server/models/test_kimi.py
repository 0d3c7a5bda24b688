"""Kimi K3's media pads, on real requests. transformers has no K3, so tiny checkpoints carry its config fields."""

import json
import shutil
from contextlib import closing

import pytest

from mmref.errors import UserError
from mmref.maintain.testbed.media import Clip, blotches
from mmref.maintain.testbed.reference import Reference
from tests.support.threaded import ThreadedServer

ONE, TWO = [blotches(1), "What?"], ["Compare", blotches(1), " with ", blotches(2), "."]
# What the checkpoint's template writes for an image, a pad token to write instead, and the text that replaces it.
# As in K3, each pad is the very token that the image's embeddings later replace.
GEMMA = "<start_of_image>", "<image_soft_token>", "An image: <start_of_image>"
QWEN = "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>", "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.fixture
def checkpoint(tiny, oracle, tmp_path_factory):
    def checkpoint(model_type, written, k3=True, **fields):
        """A copy whose template writes `written` for an image."""
        original, pad, text = GEMMA if model_type == "gemma3" else QWEN
        folder = shutil.copytree(tiny(model_type), tmp_path_factory.mktemp("k3") / "model")
        template, config = folder / "chat_template.jinja", folder / "config.json"
        template.write_text(template.read_text().replace(original, written))
        pad_id = oracle(model_type).processor.tokenizer.convert_tokens_to_ids(pad)
        own = {"media_placeholder_token_id": pad_id} | ({"image_placeholder": text} if k3 else {})
        config.write_text(json.dumps(json.loads(config.read_text()) | own | fields))
        return folder

    return checkpoint


@pytest.mark.parametrize(("model_type", "pattern", "forms"), [("gemma3", "E/P/D", GEMMA), ("qwen2_5_vl", "EPD", QWEN)])
def test_pads_give_the_answer_of_a_template_that_writes_the_placeholder(model_type, pattern, forms, checkpoint):
    _, pad, text = forms
    native = Reference(checkpoint(model_type, text, k3=False))
    videos = [[Clip([blotches(3), blotches(4)]), "What?"]] if model_type == "qwen2_5_vl" else []
    with ThreadedServer(checkpoint(model_type, pad), pattern) as server:
        for talk in (ONE, TWO, ["Only text."], *videos):
            native.expect(talk).check(server.ask(talk))


def test_a_prompt_that_has_no_pads_is_left_as_it_is(checkpoint, oracle):
    with ThreadedServer(checkpoint("gemma3", GEMMA[0])) as server:
        oracle("gemma3").expect(TWO).check(server.ask(TWO))


def test_a_pad_that_a_user_types_stays_text(checkpoint, oracle):
    tokenizer, typed = oracle("gemma3").processor.tokenizer, f"Is {GEMMA[1]} a tag?"
    with ThreadedServer(checkpoint("gemma3", GEMMA[1])) as server:
        plain, prompt = (server.ask([blotches(1), text])["prompt_token_ids"] for text in ("What?", typed))
    assert typed in tokenizer.decode(prompt)
    assert prompt.count(tokenizer.image_token_id) == plain.count(tokenizer.image_token_id) > 0


def test_a_mismatch_is_refused_with_both_counts(checkpoint):
    first_only = "{% if loop.first %}" + GEMMA[1] + "{% endif %}"
    with ThreadedServer(checkpoint("gemma3", first_only)) as server:
        assert "1 media pads for 2 images" in server.refusal([blotches(1), blotches(2), "What?"])
        assert server.tokens(ONE)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        *(({"media_placeholder_token_id": pad}, "media_placeholder_token_id") for pad in (None, True, "9", 10**6)),
        *(({"image_placeholder": text}, "image_placeholder") for text in (None, "", GEMMA[0] * 2)),
        ({"k3": False}, "has places for 0 media items"),  # the pad's id is not enough to turn the swap on
    ],
    ids=str,
)
def test_a_faulty_config_stops_the_server_with_the_cause(fields, cause, checkpoint):
    server = ThreadedServer(checkpoint("gemma3", GEMMA[1], **fields))
    with closing(server), pytest.raises(UserError, match=cause), server:
        pass
