import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mmref.tools.endpoint import Reply, ReplyChoice, ReplyToken
from mmref.tools.verify.answers import Answer, gap, identical, tolerance


def answer(*positions, text=None):
    """Each position maps tokens to logprobs, and its first token is the one chosen."""
    tops = [[ReplyToken(*item) for item in position.items()] for position in positions]
    tokens = [ReplyToken(top[0].token, top[0].logprob, top) for top in tops]
    return Answer("", {}, Reply([ReplyChoice("".join(t.token for t in tokens) if text is None else text, tokens)]))


START = {"A": -0.1, "The": -2.5}


def test_a_near_tie_is_not_a_divergence():
    baseline = answer(START, {" cat": -0.69, " dog": -0.75}, {".": -0.1, "!": -3})
    tie = answer(START, {" dog": -0.66, " cat": -0.78}, {" runs": -0.1, " is": -3})
    real = answer(START, {" dog": -0.05, " cat": -3.1})
    assert gap(baseline, tie).fork == gap(baseline, real).fork == 1
    assert gap(baseline, tie).size == pytest.approx(0.12)
    assert gap(baseline, tie).size < tolerance(0.1) < gap(baseline, real).size


def test_the_same_tokens_can_hide_a_divergence():
    found = gap(answer({"A": -0.1, "B": -2.5}), answer({"A": -0.6, "C": -1.0, "D": -6.0}))
    assert (found.fork, found.margin) == (None, 0)
    assert found.drift == pytest.approx((0.5 + 3.5 + 1.5 + 0) / 4)


def test_an_end_that_one_server_leaves_out_is_judged_by_the_other_side():
    short = answer(START)
    assert gap(short, answer(START, {".": -0.6, "</s>": -0.7})).size == pytest.approx(0.1)
    assert gap(short, answer(START, {".": -0.1, "</s>": -4.1})).size == pytest.approx(4)
    assert identical(short, answer(START, {"</s>": -0.1, ".": -3}, text="A"))


def test_text_that_its_tokens_do_not_spell_is_infinitely_far():
    assert gap(answer(START), answer(START, text="AA")).size == math.inf


def test_without_rivals_there_is_no_distance():
    assert gap(answer({"A": -1}), answer({"A": -1})) is None
    assert not identical(answer(text="A"), answer(text="A"))


answers = st.lists(
    st.dictionaries(st.sampled_from("abcd"), st.floats(max_value=0), min_size=2), min_size=1, max_size=4
).map(lambda positions: answer(*positions))


@given(answers, answers)
def test_distance_is_symmetric_and_zero_from_itself(one, other):
    assert gap(one, other).size == pytest.approx(gap(other, one).size)
    assert gap(one, other).size >= 0
    assert identical(one, one)


def test_two_samples_from_beyond_the_same_list_have_not_drifted():
    listed = [ReplyToken(*item) for item in START.items()]
    one, other = (
        Answer("", {}, Reply([ReplyChoice(text, [ReplyToken(text, low, listed)])]))
        for text, low in [("x", -6), ("y", -9)]
    )
    assert gap(one, other).drift == 0
