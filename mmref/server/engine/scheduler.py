"""Decides what each step computes: a token for every running stream, and a bounded chunk of prompts. No tensors."""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from mmref.limits import PAGE_SIZE, pages_for
from mmref.server.engine.pages import PageTable, Sequence

S = TypeVar("S", bound=Sequence)


@dataclass(frozen=True)
class Chunk(Generic[S]):
    """The tokens of a sequence from `start` up to `end`, and its pages at the time."""

    sequence: S
    start: int
    end: int
    pages: list[int]


@dataclass(frozen=True)
class Step(Generic[S]):
    """One step's work. The engine carries out the three lists in this order."""

    swap_out: list[Chunk[S]] = field(default_factory=list)
    swap_in: list[Chunk[S]] = field(default_factory=list)
    compute: list[Chunk[S]] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.swap_out or self.compute)


class Scheduler(Generic[S]):
    """First come, first served.

    When pages run out, the newest sequence is swapped out. It cannot be recomputed instead, because a decode worker
    has no embeddings. A sequence that arrives from a prefill worker is simply one that starts out swapped.
    """

    def __init__(self, table: PageTable, prefill_chunk: int, max_running: int) -> None:
        self.table = table
        self.prefill_chunk = prefill_chunk
        self.max_running = max_running
        self.waiting: deque[S] = deque()
        self.running: list[S] = []

    def add(self, sequence: S) -> None:
        self.waiting.append(sequence)

    def park(self, sequence: S) -> None:
        """Stop scheduling a sequence, but leave it its pages."""
        for queue in (self.running, self.waiting):
            if sequence in queue:
                queue.remove(sequence)

    def remove(self, sequence: S) -> None:
        self.park(sequence)
        self.table.release(sequence)

    def schedule(self) -> Step[S]:
        step: Step[S] = Step()
        budget = self.prefill_chunk
        for sequence in list(self.running):
            while sequence.pages and not self.table.extend(sequence, []):
                self._preempt(self.running[-1], step)
            if sequence.pages:
                budget -= self._advance(sequence, budget, step)
        while self.waiting and budget > 0 and len(self.running) < self.max_running and not step.swap_out:
            if not self._admit(self.waiting[0], step):
                break
            self.running.append(self.waiting.popleft())
            budget -= self._advance(self.running[-1], budget, step)
        return step

    def complete(self, chunk: Chunk[S]) -> None:
        chunk.sequence.computed = chunk.end
        self.table.publish(chunk.sequence)

    def _advance(self, sequence: S, budget: int, step: Step[S]) -> int:
        """Add the sequence's next chunk to the step, and return how much of the budget that takes."""
        start, end = sequence.computed, len(sequence.tokens)
        decoding = start >= sequence.prompt_length and end == start + 1
        if not decoding:
            if budget <= 0:
                return 0
            end = min(end, start + budget)
            end = next((block.stop for block in sequence.blocks if end - 1 in block), end)
        step.compute.append(Chunk(sequence, start, end, sequence.pages))
        return 0 if decoding else end - start

    def _admit(self, sequence: S, step: Step[S]) -> bool:
        # The last token is always computed, because its logits are needed.
        reusable = sequence.computed or len(sequence.tokens) - 1
        shared = self.table.match(sequence, reusable)
        if self._about_to_be_cached(sequence, len(shared), reusable, step) or not self.table.extend(sequence, shared):
            return False
        if sequence.computed:
            step.swap_in.append(Chunk(sequence, len(shared) * PAGE_SIZE, sequence.computed, sequence.pages))
        else:
            sequence.computed = sequence.cached = len(shared) * PAGE_SIZE
        return True

    def _about_to_be_cached(self, sequence: S, page: int, reusable: int, step: Step[S]) -> bool:
        """Whether this step fills the first page that the sequence lacks. Waiting one step then saves the work."""
        return (
            sequence.cacheable
            and page < reusable // PAGE_SIZE
            and any(
                chunk.sequence.cacheable
                and chunk.sequence.published <= page < chunk.end // PAGE_SIZE
                and chunk.sequence.key(page) == sequence.key(page)
                for chunk in step.compute
            )
        )

    def _preempt(self, sequence: S, step: Step[S]) -> None:
        step.swap_out.append(Chunk(sequence, 0, sequence.computed, sequence.pages[: pages_for(sequence.computed)]))
        self.remove(sequence)
        self.waiting.appendleft(sequence)
