"""The page table: which pages of the KV pool are in use, and which hold a prefix worth keeping. No tensors."""

import hashlib
from array import array
from collections import OrderedDict
from dataclasses import dataclass, field

from mmref.limits import PAGE_SIZE, pages_for


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    prompt_length: int
    # All images have the same token ids, so an item's `mm_hash` goes into the key of the page where the item starts.
    # Each key includes the one before it, so the later pages differ too.
    mm_hashes: dict[int, bytes] = field(default_factory=dict)
    blocks: list[range] = field(default_factory=list)  # runs of tokens that attend to each other in both directions
    cacheable: bool = True

    computed: int = 0  # how many tokens have KV, in pages or swapped out
    cached: int = 0  # how many of those were found in the prefix cache
    pages: list[int] = field(default_factory=list)
    published: int = 0  # how many of its pages have been offered to the prefix cache
    _keys: list[bytes] = field(default_factory=list)

    def key(self, page: int) -> bytes:
        """A hash of everything that a full page's KV depends on."""
        for index in range(len(self._keys), page + 1):
            tokens = array("q", self.tokens[index * PAGE_SIZE : (index + 1) * PAGE_SIZE]).tobytes()
            previous = self._keys[-1] if self._keys else bytes(32)
            self._keys.append(hashlib.sha256(previous + tokens + self.mm_hashes.get(index, b"")).digest())
        return self._keys[page]


class PageTable:
    def __init__(self, size: int) -> None:
        self.size = size
        self.users = [0] * size
        self.blank = list(reversed(range(size)))  # a stack, so that memory that is never needed is never touched
        self.idle: OrderedDict[int, None] = OrderedDict()  # cached pages that nobody uses, oldest first
        self.page_of: dict[bytes, int] = {}
        self.key_of: dict[int, bytes] = {}

    @property
    def in_use(self) -> int:
        return self.size - len(self.blank) - len(self.idle)

    def match(self, sequence: Sequence, tokens: int) -> list[int]:
        """The cached pages that the sequence starts with, within its first `tokens` tokens."""
        found: list[int] = []
        while sequence.cacheable and len(found) < tokens // PAGE_SIZE and sequence.key(len(found)) in self.page_of:
            found.append(self.page_of[sequence.key(len(found))])
        return found

    def extend(self, sequence: Sequence, shared: list[int]) -> bool:
        """Give the sequence the `shared` pages, then fresh ones for the rest of its tokens. All or nothing."""
        fresh = pages_for(len(sequence.tokens)) - len(sequence.pages) - len(shared)
        if fresh + sum(page in self.idle for page in shared) > self.size - self.in_use:
            return False
        for page in shared:
            self.idle.pop(page, None)
        for page in shared + [self._take() for _ in range(fresh)]:
            self.users[page] += 1
            sequence.pages.append(page)
        return True

    def _take(self) -> int:
        if self.blank:
            return self.blank.pop()
        page, _ = self.idle.popitem(last=False)
        del self.page_of[self.key_of.pop(page)]
        return page

    def publish(self, sequence: Sequence) -> None:
        """Let later sequences find the pages that this one has filled."""
        full = sequence.computed // PAGE_SIZE if sequence.cacheable else 0
        for index in range(sequence.published, full):
            if (key := sequence.key(index)) not in self.page_of:
                self.page_of[key], self.key_of[sequence.pages[index]] = sequence.pages[index], key
        sequence.published = full

    def release(self, sequence: Sequence) -> None:
        for page in reversed(sequence.pages):  # the tail is evicted first: it is useless without the head
            self.users[page] -= 1
            if self.users[page]:
                continue
            if page in self.key_of:
                self.idle[page] = None
            else:
                self.blank.append(page)
        sequence.pages, sequence.published = [], 0  # a new list, since a running step may still read the old one
