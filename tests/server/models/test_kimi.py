import sys
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmref.server.models.kimi import KimiPads, splice

ONE, TWO = {"image": "a"}, {"image": ["a", "b"]}


def pads(encoding=(7, 8), unified=None, **config):
    fields = {"model_type": "kimi_k3", "media_placeholder_token_id": 9, "image_placeholder": "<|image|>"} | config
    return KimiPads(SimpleNamespace(**fields), Mock(**{"encode.return_value": encoding}), unified)


@pytest.mark.parametrize(
    ("tokens", "media", "config", "result"),
    [
        ([1, 9, 2], ONE, {}, [1, 7, 8, 2]),
        ([9, 5, 9], TWO, {}, [7, 8, 5, 7, 8]),
        ([9, 9], {"image": ("a", "b")}, {}, [7, 8, 7, 8]),
        ([1, 9, 2], {"vision_chunk": "a"}, {"use_unified_vision_chunk": True}, [1, 7, 8, 2]),
        ([1, 9, 2], {"vision_chunk": ["a"]}, {"unified": True}, [1, 7, 8, 2]),
        ([1, 9, 2], ONE, {"use_unified_vision_chunk": True, "unified": False}, [1, 7, 8, 2]),
        ([9, 9], TWO, {"encoding": [9, 9]}, [9, 9, 9, 9]),
    ],
)
def test_pads_are_replaced(tokens, media, config, result):
    before = list(tokens)
    assert pads(**config).expand(tokens, media) == result
    assert tokens == before


@pytest.mark.parametrize(
    ("tokens", "media", "config"),
    [
        ([1, 9, 2], ONE, {"use_unified_vision_chunk": True}),
        ([1, 9, 2], {"vision_chunk": "a"}, {}),
        ([1, 7, 8, 2], TWO, {}),
        ([1, 2], ONE, {}),
        ([1, 9, 2], ONE, {"model_type": "qwen3_vl"}),
        ([1, 9, 2], ONE, {"model_type": "kimi_k31"}),
        *[
            ([1, 9, 2], media, {"image_placeholder": ""})
            for media in (None, {}, {"image": None}, {"image": []}, {"video": "a"})
        ],
    ],
)
def test_other_prompts_come_back_as_the_same_object(tokens, media, config):
    assert pads(**config).expand(tokens, media) is tokens


@pytest.mark.parametrize(
    ("tokens", "media", "counts"), [([9], TWO, "1 .* 2"), ([9, 9], ONE, "2 .* 1"), ([7, 8, 9], TWO, "1 .* 2")]
)
def test_a_mismatch_names_both_counts(tokens, media, counts):
    with pytest.raises(ValueError, match=counts):
        pads().expand(tokens, media)


@pytest.mark.parametrize("tokens", [[9], [1]])
@pytest.mark.parametrize(
    "fault",
    [
        *({"media_placeholder_token_id": pad} for pad in (None, True, "9")),
        {"image_placeholder": ""},
        {"encoding": []},
        {"encoding": ["x"]},
    ],
)
def test_invalid_metadata_is_an_error_every_time(tokens, fault):
    expander = pads(**fault)
    for _ in range(2):
        with pytest.raises(ValueError, match="placeholder"):
            expander.expand(tokens, ONE)


def test_a_missing_config_or_a_failing_tokenizer_is_tried_again():
    good, expander = pads(), KimiPads(None, None)
    assert expander.expand([9], ONE) == [9]
    expander.config = SimpleNamespace()
    assert expander.expand([9], ONE) == [9]
    expander.config = good.config
    for tokenizer, error in [(None, RuntimeError), (Mock(**{"encode.side_effect": OSError}), OSError)] * 2:
        expander.tokenizer = tokenizer
        with pytest.raises(error):
            expander.expand([9], ONE)
    expander.tokenizer = good.tokenizer
    assert expander.expand([9], ONE) == expander.expand([9], ONE) == [7, 8]
    good.tokenizer.encode.assert_called_once_with("<|image|>", add_special_tokens=False)


def test_another_model_is_remembered_and_its_tokenizer_left_alone():
    expander = pads(model_type="qwen3_vl")
    expander.expand([9], ONE)
    expander.config.model_type = "kimi_k3"
    assert expander.expand([9], ONE) == [9]
    expander.tokenizer.encode.assert_not_called()


def test_a_long_prompt_takes_no_python_step_for_each_token():
    tokens, lines, expander = [1] * 49_999 + [9, 9] + [1] * 49_999, [], pads()

    expander.expand([9], ONE)  # reads the mapping

    def trace(*_):
        lines.append(1)
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    result = expander.expand(tokens, TWO)
    sys.settrace(previous)
    assert len(result) == 100_002
    assert len(lines) < 100


@given(st.lists(st.integers(0, 3)), st.lists(st.integers(0, 3)))
def test_splice_equals_the_obvious_loop(tokens, replacement):
    assert splice(tokens, 0, replacement) == [new for token in tokens for new in ([token] if token else replacement)]
