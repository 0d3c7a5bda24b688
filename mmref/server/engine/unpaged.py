"""The fallback for layers that pages cannot hold: a stock transformers cache for each request, run one by one."""

import torch
from torch import Tensor
from transformers import DynamicCache

from mmref.server.engine.request import Request
from mmref.server.engine.runner import Runner
from mmref.server.engine.scheduler import Chunk


class UnpagedRunner(Runner):
    """The page table still counts this runner's tokens, which bounds its memory."""

    reuses_prefixes = False  # recurrent state cannot be cut back to a prefix

    def forward(self, chunks: list[Chunk[Request]]) -> Tensor:
        hidden = []
        for chunk in chunks:
            request = chunk.sequence
            if chunk.start == 0:
                request.stock_cache = DynamicCache(config=self.decoder.config)
            output = self.decoder(**self.inputs([chunk]), cache=request.stock_cache, use_cache=True)
            hidden.append(output.last_hidden_state[0, -1])
        logits: Tensor = self.head(torch.stack(hidden))
        return logits

    def read(self, chunk: Chunk[Request]) -> dict[str, Tensor]:
        """Flatten the cache into named tensors. A layer holds tensors, counts and flags, some of them in dicts."""
        cache, chunk.sequence.stock_cache = chunk.sequence.stock_cache, None
        state = {}
        for number, layer in enumerate(cache.layers):
            for name, attribute in vars(layer).items():
                for key, value in attribute.items() if isinstance(attribute, dict) else [("", attribute)]:
                    if isinstance(value, Tensor | int):
                        kind = "tensor" if isinstance(value, Tensor) else "plain"
                        state[f"{number}/{name}/{key}/{kind}"] = torch.as_tensor(value)
        return state

    def write(self, chunk: Chunk[Request], kv: dict[str, Tensor]) -> None:
        cache = chunk.sequence.stock_cache = DynamicCache(config=self.decoder.config)
        for path, tensor in kv.items():
            number, name, key, kind = path.split("/")
            layer = cache.layers[int(number)]
            layer.device, layer.dtype = self.device, self.head.weight.dtype
            value = tensor.to(self.device, copy=True) if kind == "tensor" else tensor.item()
            if key:
                getattr(layer, name)[int(key)] = value
            else:
                setattr(layer, name, value)
