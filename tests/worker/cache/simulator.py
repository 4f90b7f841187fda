"""The cache over a stand-in for the engine, whose cells and states record which tokens made them."""

from collections import Counter

from bonsaiq.native.engine import PAGE_TOKENS
from bonsaiq.worker.cache.entry import pages_for
from bonsaiq.worker.cache.store import CacheStore
from bonsaiq.worker.generate.sequence import TokenSequence
from tests.support.runner import generation


class TracingMemory:
    """A cell is (token, digest of all before it). A move spoils the digest, and so every later one.
    A state is (position, digest, the last token that it read)."""

    def __init__(self, recurrent):
        self.recurrent = recurrent
        self.cells = {}
        self.states = {}
        self.computed = 0

    def copy_page(self, to, source):
        self.cells |= {(to, slot): self.cells.get((source, slot)) for slot in range(PAGE_TOKENS)}

    def copy_state(self, to, source, position):
        assert self.states[source][0] == position
        self.states[to] = self.states[source]

    def move_cells(self, to, source, count):
        for i in range(count):
            self.cells[_cell(to.pages, to.position + i)] = self.cells[_cell(source.pages, source.position + i)][0], 0

    def move_state(self, state, position):
        self.states[state] = position, 0, self.recurrent and self.states[state][2]

    def step(self, span, sequence):
        """Checks that everything which the span reads is what a cold run would have left, up to any move."""
        digest = hash(sequence.tenant)
        for position, token in enumerate(sequence.tokens[: span.position]):
            digest = hash((digest, token))
            stored_token, stored_digest = self.cells[_cell(span.pages, position)]
            assert stored_token == token
            assert (stored_digest == digest) == (position < sequence.exact)
        if sequence.first_moved is not None:
            digest = 0
        if self.recurrent and span.position:
            assert self.states[span.state][::2] == (span.position, sequence.tokens[span.position - 1])
            assert sequence.first_moved is not None or self.states[span.state][1] == digest
        for position, token in enumerate(span.tokens, span.position):
            digest = hash((digest, token))
            self.cells[_cell(span.pages, position)] = token, digest
        self.states[span.state] = span.position + len(span.tokens), digest, span.tokens[-1]
        self.computed += len(span.tokens)


def _cell(pages, position):
    return pages[position // PAGE_TOKENS], position % PAGE_TOKENS


class Simulator:
    def __init__(self, *, recurrent, jobs=3, context=2560, checkpoints=16):
        self.memory = TracingMemory(recurrent)
        self.state_count = jobs + checkpoints
        self.store = CacheStore(
            self.memory, pages=jobs * pages_for(context), job_states=jobs, extra_states=checkpoints, recurrent=recurrent
        )

    def start(self, *messages, tenant="ann", **fields):
        prompt = [token for message in messages for token in message]
        boundaries = [sum(map(len, messages[:count])) for count in range(1, len(messages))]
        return TokenSequence(self.store, tenant, generation(prompt, **fields), prompt, boundaries)

    def step(self, in_slots, chunk=300):
        readable = TokenSequence.readable_tokens(in_slots)
        assert any(readable) or not any(sequence.pending for sequence in in_slots)
        for sequence, rows in zip(in_slots, readable, strict=True):
            if rows:
                span = sequence.next_span(min(rows, chunk), wants_logits=True)
                written = {span.pages[(span.position + i) // PAGE_TOKENS] for i in range(len(span.tokens))}
                # A later job may share the start of a page that its owner is still filling, but only to copy it.
                assert all(self.store.pages.owners[page] == 1 for page in written)
                self.memory.step(span, sequence)
                sequence.computed += len(span.tokens)

    def run(self, *messages, reply=(), **fields):
        sequence = self.start(*messages, **fields)
        for more in ((), reply):
            sequence.tokens += more
            while sequence.pending:
                self.step([sequence])
        sequence.close()
        self.check()
        return sequence

    def check(self):
        entries = [*self.store.running, *self.store.cached]
        owners = Counter(page for entry in entries for page in entry.pages)
        assert self.store.pages.owners == [owners[page] for page in range(self.store.pages.size)]
        assert self.store.pages.free == self.store.pages.size - len(owners)
        held = {checkpoint for entry in entries for checkpoint in entry.checkpoints.values()}
        assert held == set(self.store.states.checkpoints.values())
        for checkpoint in held:
            assert checkpoint.holders == {entry for entry in entries if checkpoint in entry.checkpoints.values()}
            assert self.memory.states[checkpoint.state][0] == checkpoint.position
        assert self.store.states.free + len(held) + len(self.store.running) == self.state_count
