"""Embeddings by `mm_hash`, within a budget of bytes."""

from collections import OrderedDict

from mmref.server.models.embedding import Embedding


class EmbeddingCache:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.nbytes = 0
        self._entries: OrderedDict[str, Embedding] = OrderedDict()  # least recently used first

    def get(self, mm_hash: str) -> Embedding | None:
        if mm_hash in self._entries:
            self._entries.move_to_end(mm_hash)
        return self._entries.get(mm_hash)

    def put(self, mm_hash: str, embedding: Embedding) -> None:
        if mm_hash in self._entries or embedding.nbytes > self.capacity:
            return
        self._entries[mm_hash] = embedding
        self.nbytes += embedding.nbytes
        while self.nbytes > self.capacity:
            self.nbytes -= self._entries.popitem(last=False)[1].nbytes
