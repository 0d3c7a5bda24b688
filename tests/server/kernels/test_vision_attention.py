import pytest
import torch

from mmref.errors import UserError
from mmref.maintain.testbed.media import blotches
from mmref.server.kernels.vision_attention import Packing, packed_attention, vision_backend
from tests.support.threaded import ThreadedServer

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        (None, "sdpa"),
        ("sdpa", "sdpa"),
        ("eager", "eager"),
        ("flash_attention_2", "triton"),
        ("flash_attention_3", "triton"),
    ],
)
def test_names_map_to_backends(name, backend):
    assert vision_backend(name, CUDA) == backend


@pytest.mark.parametrize(
    ("name", "cause"), [("flex_attention", "unknown .* use one of sdpa"), ("flash_attention_2", "needs a GPU")]
)
def test_other_names_are_a_clear_error(name, cause):
    with pytest.raises(UserError, match=cause):
        vision_backend(name, CPU)


@pytest.mark.parametrize("backend", ["sdpa", "eager"])
@pytest.mark.parametrize("boundaries", [[0, 4, 10, 13], [0, 5, 10, 15, 17], [0, 9]])
def test_patches_attend_only_within_their_own_image(backend, boundaries):
    packing = Packing.of(torch.tensor(boundaries))
    query, key, value = torch.randn(3, boundaries[-1], 2, 8, generator=torch.Generator().manual_seed(0))
    image = torch.repeat_interleave(torch.tensor(packing.lengths))
    scores = torch.einsum("qhd,khd->hqk", query, key).masked_fill(image[:, None] != image, -torch.inf) * 0.3
    expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1), value)
    torch.testing.assert_close(packed_attention(query, key, value, packing, 0.3, backend), expected)


def test_the_longest_segment():
    packing = Packing.of(torch.tensor([0, 4, 10, 13]))
    assert (packing.lengths, packing.max_seqlen) == ([4, 6, 3], 6)


def test_boundaries_are_read_once_a_batch_and_not_once_a_layer(tiny, oracle, monkeypatch):
    made, of = [], Packing.of
    with ThreadedServer(tiny("qwen2_vl"), vision_attention="eager") as server:
        monkeypatch.setattr(Packing, "of", lambda boundaries: made.append(boundaries) or of(boundaries))
        oracle("qwen2_vl").expect([blotches(1), "A"]).check(server.ask([blotches(1), "A"]))
    assert len(made) == 1
