"""The few numbers about a model from which its memory and its arithmetic follow."""

from msgspec import Struct

from mmref.families import FAMILIES
from mmref.limits import PAGE_SIZE, pages_for


class TowerShape(Struct, frozen=True):
    parameters: int  # of the whole encoder, projector included
    layer_parameters: int  # those that every patch passes through; the rest see each row
    layers: int
    width: int
    windowed_layers: int = 0
    window: int = 0  # in patches


class Experts(Struct, frozen=True):
    parameters: int = 0
    count: int = 1
    active: int = 1
    width: int = 0


class Shape(Struct, frozen=True):
    model_type: str
    tower: TowerShape
    parameters: int  # of the language model
    table_parameters: int  # its embedding table and head, which FP8 checkpoints leave alone
    head_parameters: int
    experts: Experts
    mlp_width: int  # of dense layers and shared experts; 0 if there are none
    width: int
    feature_width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    context: int
    windowed_layers: int = 0
    window: int = 0
    recurrent_layers: int = 0
    state_numbers: tuple[int, int] = (0, 0)  # in each recurrent layer: in the model's dtype, and in float32
    itemsize: int = 2
    fp8_block: int = 0  # the side of the blocks that share a scale; 1 if there are no blocks, and 0 if not FP8

    @property
    def encoder_bytes(self) -> int:
        return self.tower.parameters * self.itemsize

    @property
    def layer_itemsize(self) -> int:
        return 1 if self.fp8_block else self.itemsize

    @property
    def language_bytes(self) -> int:
        return self.table_parameters * self.itemsize + (self.parameters - self.table_parameters) * self.layer_itemsize

    @property
    def dense_parameters(self) -> int:
        return self.parameters - self.table_parameters - self.experts.parameters

    @property
    def active_parameters(self) -> float:
        """Those in the layers that one token passes through."""
        return self.dense_parameters + self.experts.parameters * self.experts.active / self.experts.count

    @property
    def embedding_bytes_per_token(self) -> int:
        return self.feature_width * self.itemsize

    @property
    def kv_bytes_per_token(self) -> int:
        return 2 * (self.layers - self.recurrent_layers) * self.kv_heads * self.head_size * self.itemsize

    def kv_bytes(self, tokens: int, as_mmref: bool = False) -> int:
        """Of one sequence, recurrent state included. mmref's pages are whole, and keep what has left a window."""
        if as_mmref and FAMILIES[self.model_type].paged:
            return pages_for(tokens) * PAGE_SIZE * self.kv_bytes_per_token
        state = self.recurrent_layers * (self.state_numbers[0] * self.itemsize + self.state_numbers[1] * 4)
        return state + 2 * self._keys(tokens) * self.kv_heads * self.head_size * self.itemsize

    def attention_flops(self, start: int, end: int) -> float:
        """Of the tokens from `start` up to `end`, which on average attend to those before the middle."""
        return 4 * self.heads * self.head_size * (end - start) * self._keys((start + end) // 2)

    def _keys(self, tokens: int) -> int:
        """How many keys a next token attends to, summed over the layers."""
        full = self.layers - self.recurrent_layers - self.windowed_layers
        return full * tokens + self.windowed_layers * min(tokens, self.window - 1)
