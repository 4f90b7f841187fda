"""The cache over a stand-in for the engine, whose cells and states record which tokens made them."""

from collections import Counter
from dataclasses import dataclass

from bonsaiq.native.engine import PAGE_TOKENS, Span
from bonsaiq.worker.cache.entry import pages_for
from bonsaiq.worker.cache.handle import CacheHandle
from bonsaiq.worker.cache.memory_tier import MemoryTier
from bonsaiq.worker.cache.prefix_cache import PrefixCache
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

    def step(self, span, tokens, entry):
        """Checks that everything which the span reads is what a cold run would have left, up to any move."""
        digest = hash(entry.tenant)
        for position, token in enumerate(tokens[: span.position]):
            digest = hash((digest, token))
            stored_token, stored_digest = self.cells[_cell(span.pages, position)]
            assert stored_token == token
            assert (stored_digest == digest) == (position < entry.exact)
        if entry.first_moved is not None:
            digest = 0
        if self.recurrent and span.position:
            assert self.states[span.state][::2] == (span.position, tokens[span.position - 1])
            assert entry.first_moved is not None or self.states[span.state][1] == digest
        for position, token in enumerate(span.tokens, span.position):
            digest = hash((digest, token))
            self.cells[_cell(span.pages, position)] = token, digest
        self.states[span.state] = span.position + len(span.tokens), digest, span.tokens[-1]
        self.computed += len(span.tokens)


def _cell(pages, position):
    return pages[position // PAGE_TOKENS], position % PAGE_TOKENS


@dataclass(eq=False)
class Job:
    tokens: list[int]
    handle: CacheHandle

    @property
    def computed(self):
        return self.handle.entry.computed

    @property
    def pending(self):
        return len(self.tokens) - self.computed


class Simulator:
    def __init__(self, *, recurrent, jobs=3, context=2560, checkpoints=16):
        self.memory = TracingMemory(recurrent)
        self.state_count = jobs + checkpoints
        self.tier = MemoryTier(
            self.memory, pages=jobs * pages_for(context), job_states=jobs, extra_states=checkpoints, recurrent=recurrent
        )
        self.cache = PrefixCache(self.tier)

    def start(self, *messages, tenant="ann", **fields):
        prompt = [token for message in messages for token in message]
        boundaries = [sum(map(len, messages[:count])) for count in range(1, len(messages))]
        return Job(prompt, self.cache.open(tenant, generation(prompt, **fields), prompt, boundaries))

    def step(self, jobs, chunk=300):
        self.cache.prepare([job.handle for job in jobs])
        windows = [job.handle.window(len(job.tokens))[:chunk] for job in jobs]
        assert any(windows) or not any(job.pending for job in jobs)
        for job, rows in zip(jobs, windows, strict=True):
            if rows:
                pages = job.handle.pages(rows.stop)
                # A later job may share the start of a page that its owner is still filling, but only to copy it.
                assert all(self.tier.pages.owners[pages[row // PAGE_TOKENS]] == 1 for row in rows)
                span = Span(job.tokens[rows.start : rows.stop], rows.start, pages, job.handle.state, 0)
                self.memory.step(span, job.tokens, job.handle.entry)
                job.handle.commit(job.tokens, rows.stop)

    def run(self, *messages, reply=(), **fields):
        """Returns the closed handle."""
        job = self.start(*messages, **fields)
        for more in ((), reply):
            job.tokens += more
            while job.pending:
                self.step([job])
        job.handle.close()
        self.check()
        return job.handle

    def check(self):
        entries = [*self.tier.running, *self.tier.cached]
        owners = Counter(page for entry in entries for page in entry.pages)
        assert self.tier.pages.owners == [owners[page] for page in range(self.tier.pages.size)]
        assert self.tier.pages.free == self.tier.pages.size - len(owners)
        held = {checkpoint for entry in entries for checkpoint in entry.checkpoints.values()}
        assert held == set(self.tier.states.checkpoints.values())
        for checkpoint in held:
            assert checkpoint.holders == {entry for entry in entries if checkpoint in entry.checkpoints.values()}
            assert self.memory.states[checkpoint.state][0] == checkpoint.position
        assert self.tier.states.free + len(held) + len(self.tier.running) == self.state_count
