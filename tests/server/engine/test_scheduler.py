"""The scheduler and page table, driven by a toy model whose "KV" for a token is the whole prefix that it has seen."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from mmref.limits import PAGE_SIZE
from mmref.server.engine.pages import PageTable, Sequence
from mmref.server.engine.scheduler import Scheduler


def truth(sequence, index):
    mm_hashes = tuple(mm_hash for page, mm_hash in sorted(sequence.mm_hashes.items()) if page <= index // PAGE_SIZE)
    return mm_hashes, tuple(sequence.tokens[: index + 1])


class Toy:
    def __init__(self, pages=8, chunk=32, max_running=8):
        self.scheduler = Scheduler(PageTable(pages), chunk, max_running)
        self.pool, self.swapped, self.remaining = {}, {}, {}

    def add(self, tokens, generate=1, mm_hashes=None, blocks=(), prefilled=False):
        sequence = Sequence(list(tokens), len(tokens), mm_hashes or {}, list(blocks))
        if prefilled:
            sequence.computed = len(tokens)
            sequence.tokens.append(0)
            self.swapped[sequence] = [truth(sequence, index) for index in range(len(tokens))]
        self.remaining[sequence] = generate
        self.scheduler.add(sequence)
        return sequence

    def cancel(self, sequence):
        self.scheduler.remove(sequence)
        del self.remaining[sequence]

    def step(self):
        def slots(chunk, start):
            return [(index, (chunk.pages[index // PAGE_SIZE], index % PAGE_SIZE)) for index in range(start, chunk.end)]

        step = self.scheduler.schedule()
        for chunk in step.swap_out:
            self.swapped[chunk.sequence] = [self.pool[slot] for _, slot in slots(chunk, 0)]
        for chunk in step.swap_in:
            self.pool |= {slot: self.swapped[chunk.sequence][index] for index, slot in slots(chunk, chunk.start)}
        for chunk in step.compute:
            self.pool |= {slot: truth(chunk.sequence, index) for index, slot in slots(chunk, chunk.start)}
        for chunk in step.compute:
            sequence = chunk.sequence
            assert all(self.pool[slot] == truth(sequence, index) for index, slot in slots(chunk, 0))
            assert not any(block.start < chunk.end < block.stop for block in sequence.blocks)
            self.scheduler.complete(chunk)
            if chunk.end == len(sequence.tokens):
                sequence.tokens.append(len(sequence.tokens) % 2)
                self.remaining[sequence] -= 1
                if not self.remaining[sequence]:
                    self.cancel(sequence)
        self.audit()
        return step

    def audit(self):
        table = self.scheduler.table
        users = Counter(page for sequence in self.remaining for page in sequence.pages)
        assert table.users == [users[page] for page in range(table.size)]
        assert sorted([*users, *table.blank, *table.idle]) == list(range(table.size))
        assert len(self.scheduler.running) <= self.scheduler.max_running

    def finish(self):
        steps = []
        while self.remaining:
            steps.append(self.step())
            assert steps[-1], "work is waiting, and nothing was scheduled"
        assert self.scheduler.table.in_use == 0
        return steps


arrivals = st.fixed_dictionaries(
    {
        "tokens": st.builds(
            lambda same, rest: [7] * same + rest,
            st.integers(0, 40),
            st.lists(st.integers(0, 1), min_size=1, max_size=20),
        ),
        "generate": st.integers(1, 34),
        "mm_hashes": st.sampled_from([{}, {0: b"cat"}, {0: b"dog"}]),
        "prefilled": st.booleans(),
    }
)


@settings(max_examples=150)
@given(st.integers(6, 14), st.integers(1, 64), st.integers(1, 6), st.lists(arrivals | st.integers(0, 12), max_size=24))
def test_every_sequence_finishes_and_only_ever_sees_its_own_kv(pages, chunk, max_running, events):
    toy = Toy(pages, chunk, max_running)
    for event in events:
        if isinstance(event, dict):
            toy.add(**event)
        elif event < 2 and toy.remaining:
            toy.cancel(list(toy.remaining)[-event])
        else:
            for _ in range(event):
                step = toy.step()
                prompts = [each for each in step.compute if each.start < each.sequence.prompt_length]
                assert sum(each.end - each.start for each in prompts) <= chunk
    toy.finish()


def test_a_stream_gets_a_token_in_every_step_of_a_long_prefill():
    toy = Toy(pages=20, chunk=16)
    stream = toy.add([1], generate=20)
    toy.step()
    toy.add(range(160))
    assert all(toy.step().compute[0].sequence is stream for _ in range(10))


def test_identical_prompts_that_arrive_together_are_computed_once():
    toy = Toy(chunk=1000)
    sequences = [toy.add(range(50)) for _ in range(3)]
    toy.finish()
    assert [sequence.cached for sequence in sequences] == [0, 48, 48]


def test_the_same_tokens_with_another_image_share_only_the_pages_before_it():
    toy = Toy()
    sequences = []
    for mm_hash in (b"cat", b"dog", b"cat"):
        sequences.append(toy.add(range(50), mm_hashes={1: mm_hash}))
        toy.finish()
    assert [sequence.cached for sequence in sequences] == [0, 16, 48]


def test_the_newest_sequence_is_swapped_out_and_never_recomputed():
    toy = Toy(pages=4)
    _, newest = toy.add([1] * 30, generate=30), toy.add([2] * 30, generate=30)
    steps = toy.finish()
    assert [chunk.sequence for step in steps for chunk in step.swap_out] == [newest]
    assert sum(chunk.end - chunk.start for step in steps for chunk in step.compute) == 2 * 59


def test_a_chunk_never_ends_inside_a_bidirectional_block():
    toy = Toy(chunk=7)
    toy.add(range(40), blocks=[range(5, 25)])
    assert [step.compute[0].end for step in toy.finish()] == [25, 32, 39, 40]
