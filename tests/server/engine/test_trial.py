"""The start-up check of a fast path, with faults planted in a real model."""

import copy
from functools import cache
from unittest.mock import patch

import pytest
import torch

from mmref.maintain.testbed.server import SMOLVLM
from mmref.server.engine import trial
from mmref.server.engine.paged import PagedRunner
from mmref.server.engine.trial import passes_trial
from mmref.server.kernels.paged_attention import PagedBatch
from mmref.server.models.checkpoint import Checkpoint
from mmref.server.models.download import find_checkpoint
from mmref.server.models.loading import load_model


@pytest.fixture(scope="module")
def models():
    """A stock runner in bfloat16, and its weights in float32, which like the kernels round less than it does."""
    narrow = load_model(Checkpoint(find_checkpoint(SMOLVLM)), {"language"}, torch.device("cpu"), torch.bfloat16)
    wide = copy.deepcopy(narrow).float()
    with patch.object(trial, "_run", cache(trial._run)):  # the stock runner's part is the same every time, and slow
        yield PagedRunner(narrow, 3), wide


def faulty(model, attend):
    class Batch(PagedBatch):
        layer = -1

        def attend(self, *arguments):
            self.layer += 1
            return attend(self, lambda: PagedBatch.attend(self, *arguments))

    runner = PagedRunner(model, 3)
    runner.batch = lambda segments: Batch(runner.pool, segments)
    return runner


def pages_in_order(batch, attend):
    batch.slots = [slots.sort().values for slots in batch.slots]
    return attend()


FAULTS = {
    "no attention in 25 layers": lambda batch, attend: attend() * (batch.layer < 5),
    "no attention in one layer": lambda batch, attend: attend() * (batch.layer != 15),
    "no attention in the last layer": lambda batch, attend: attend() * (batch.layer != 29),
    "attention a fifth too weak": lambda batch, attend: attend() * 0.8,
    "only decode is wrong": lambda batch, attend: attend() * (batch.layer != 15 or len(batch.new_slots) > 1),
    "the page table is ignored": pages_in_order,
}


def test_rounding_alone_passes(models):
    stock, wide = models
    assert passes_trial(PagedRunner(wide, 3), stock, 1)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_attention_fails_in_bfloat16(fault, models):
    stock, wide = models
    assert not passes_trial(faulty(wide, FAULTS[fault]), stock, 1)


@pytest.mark.parametrize("factor", [10, 1.1])
def test_a_wrong_rope_base_fails_in_bfloat16(factor, models):
    stock, wide = models
    rope = (fast := PagedRunner(copy.deepcopy(wide), 3)).decoder.rotary_emb
    rope.inv_freq /= factor ** torch.linspace(0, 1, len(rope.inv_freq) + 1)[:-1]
    assert not passes_trial(fast, stock, 1)
