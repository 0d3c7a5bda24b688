"""Choosing the fastest runner that suits a model and its device."""

import logging
from typing import Any

import torch

from mmref.server.engine.paged import PagedRunner
from mmref.server.engine.runner import Runner
from mmref.server.engine.trial import PAGES, passes_trial
from mmref.server.engine.unpaged import UnpagedRunner
from mmref.server.kernels import cpu
from mmref.server.settings import Settings

logger = logging.getLogger(__name__)


def choose_runner(model: Any, paged: bool, pages: int, settings: Settings) -> Runner:
    if not paged:
        return UnpagedRunner(model)
    plain = PagedRunner(model, len(PAGES))
    axes = len(model._prepare_position_ids_for_generation(torch.tensor([[0]]), {}))
    try:
        room = max(pages, len(PAGES))
        fast = _fast_runner(model, plain, room, settings.max_running, axes) if settings.fast_paths else None
        if fast and passes_trial(fast, plain, axes):
            fast.drop_stock_weights()
            return fast
    except Exception as error:  # such as Triton finding no C compiler; the plain runner needs nothing
        logger.warning("not using the decoder's fast path: %s: %s", type(error).__name__, error)
    fast = None  # frees its pool
    return PagedRunner(model, pages)


def _fast_runner(model: Any, plain: PagedRunner, pages: int, max_batch: int, axes: int) -> PagedRunner | None:
    """Triton and Numba are slow to import, so each is imported only where it can run."""
    if plain.device.type == "cuda":
        from mmref.server.engine.graphed import GraphedRunner

        return GraphedRunner(model, pages, max_batch, axes)
    if cpu.suits(plain.head.weight):
        from mmref.server.engine.fused import FusedRunner
        from mmref.server.kernels.cpu.stack import DECODERS, covered_parts

        if parts := covered_parts(plain.decoder.layers, plain.decoder.config, DECODERS):
            return FusedRunner(model, pages, parts)
    return None
