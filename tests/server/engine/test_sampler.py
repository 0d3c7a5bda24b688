from collections import Counter

import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st

from mmref.server.engine.request import Request
from mmref.server.engine.sampler import _penalise, _truncate, sample
from mmref.server.messages import Sampling


def request(tokens=(0,), prompt_length=1, **sampling):
    return Request(list(tokens), prompt_length, sampling=Sampling(**sampling), position_offsets=[0])


@given(
    st.integers(0, 999),
    st.sampled_from([0, 1, 5, 300, 5000]),
    st.sampled_from([0.01, 0.5, 0.9, 1.0]),
    st.sampled_from([0, 0.05, 1]),
)
def test_truncation_keeps_what_transformers_keeps(seed, top_k, top_p, min_p):
    logits = torch.randn(1, 1000, generator=torch.Generator().manual_seed(seed), dtype=torch.float64) * (1 + seed % 4)
    warpers = [tf.TopKLogitsWarper(top_k or 1000), tf.TopPLogitsWarper(top_p), tf.MinPLogitsWarper(min_p)]
    kept = _truncate(logits[0].softmax(-1), Sampling(top_k=top_k, top_p=top_p, min_p=min_p)) > 0
    assert torch.equal(kept, tf.LogitsProcessorList(warpers)(None, logits)[0].isfinite())


def test_tokens_are_drawn_in_proportion():
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4]).log() / 2
    drawn = Counter(sample(logits[None], [request(seed=seed, temperature=0.5)])[0][0] for seed in range(4000))
    assert [drawn[token] / 4000 for token in range(4)] == pytest.approx([0.1, 0.2, 0.3, 0.4], abs=0.025)


def test_each_step_of_one_seed_draws_afresh():
    assert len({sample(torch.zeros(1, 1000), [request([0] * length)])[0][0] for length in range(1, 21)}) > 15


def test_penalties_count_the_answer_and_only_repetition_counts_the_prompt():
    logits, tokens = torch.tensor([2.0, -2.0, 2.0, 2.0]), [0, 1, 1, 2]
    assert _penalise(logits, request(tokens, repetition_penalty=2)).tolist() == [1, -4, 1, 2]
    assert _penalise(logits, request(tokens, presence_penalty=0.5, frequency_penalty=1)).tolist() == [2, -4.5, 0.5, 2]
    assert _penalise(logits, request(tokens, logit_bias={3: -100})).tolist() == [2, -2, 2, -98]
    assert logits.tolist() == [2, -2, 2, 2]


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_numbers_are_an_error_and_not_a_token(temperature):
    with pytest.raises(FloatingPointError):
        sample(torch.tensor([[1.0, float("nan")]]), [request(temperature=temperature)])
