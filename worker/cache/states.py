"""The engine's recurrent states. Those that no job holds serve as checkpoints."""

from collections.abc import Iterable

from bonsaiq.worker.cache.entry import Checkpoint, Entry, Memory
from bonsaiq.worker.cache.pages import PoolExhausted

# Most requests go on from a prompt's last checkpoint or from the reply's. Earlier ones serve edits, which are rarer.
CHANCE_OF_AN_EDIT = 1 / 8


class StatePool:
    """Jobs use the states below `job_states`, which alone have logs for drafts. Checkpoints use any."""

    def __init__(self, memory: Memory, job_states: int, extra_states: int) -> None:
        self._memory = memory
        self._job_states = job_states
        self._free = set(range(job_states + extra_states))
        self._clock = 0.0
        self.checkpoints: dict[int, Checkpoint] = {}
        self.evictions = 0
        # The checkpoint that the job which opened last will begin with.
        self.wanted: Checkpoint | None = None
        self._newest: Entry | None = None

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        """A state for a job."""
        if not self._free or min(self._free) >= self._job_states:
            self._vacate_job_state()
        state = min(self._free)
        self._free.remove(state)
        return state

    def give_back(self, state: int) -> None:
        self._free.add(state)

    def save(self, entry: Entry, state: int) -> None:
        """Checkpoint a job's state where it stands, unless jobs hold every state."""
        if entry.computed in entry.checkpoints or not (self._free or self._evict()):
            return
        # The extra states go first, since a checkpoint in a job's state may have to move out again.
        spare = min(self._free, key=lambda index: (index < self._job_states, index))
        self._free.remove(spare)
        self._keep(entry, spare, state)

    def retire(self, entry: Entry, state: int) -> None:
        """An ended job's state becomes its last checkpoint, with no copy."""
        self._newest = entry
        if entry.computed in entry.checkpoints:
            self.give_back(state)
        else:
            self._keep(entry, state, state)

    def touch(self, checkpoint: Checkpoint) -> None:
        checkpoint.used_at = self._clock

    def share(self, entry: Entry, checkpoints: Iterable[Checkpoint]) -> None:
        for checkpoint in checkpoints:
            if entry.checkpoints.setdefault(checkpoint.position, checkpoint) is checkpoint:
                checkpoint.holders.add(entry)

    def hand_over(self, earlier_turn: Entry, entry: Entry) -> None:
        """Two turns of one conversation count as one holder."""
        for checkpoint in [held for held in earlier_turn.checkpoints.values() if entry in held.holders]:
            self._release(earlier_turn, checkpoint)

    def release_after(self, entry: Entry, position: int) -> None:
        for checkpoint in [held for held in entry.checkpoints.values() if held.position > position]:
            self._release(entry, checkpoint)

    def _keep(self, entry: Entry, state: int, source: int) -> None:
        self._memory.copy_state(state, source, entry.computed)
        self.checkpoints[state] = Checkpoint(state, entry.computed, self._clock)
        self.share(entry, [self.checkpoints[state]])

    def _release(self, entry: Entry, checkpoint: Checkpoint) -> None:
        del entry.checkpoints[checkpoint.position]
        checkpoint.holders.remove(entry)
        if not checkpoint.holders:
            del self.checkpoints[checkpoint.state]
            self._free.add(checkpoint.state)

    def _vacate_job_state(self) -> None:
        if all(state >= self._job_states for state in self.checkpoints):
            raise PoolExhausted(f"all {self._job_states} recurrent states are in use")
        if not self._free:
            self._evict()
        if (spare := min(self._free)) >= self._job_states:
            checkpoint = self.checkpoints.pop(min(self.checkpoints))
            self._memory.copy_state(spare, checkpoint.state, checkpoint.position)
            self._free ^= {spare, checkpoint.state}
            checkpoint.state = spare
            self.checkpoints[spare] = checkpoint

    def _evict(self) -> bool:
        if not self.checkpoints:
            return False
        # A short chat is worth less than long old ones, and would never get as far as its second turn.
        newest = self._newest.checkpoints if self._newest else {}
        ends = (self._newest.prompt_length, self._newest.computed) if self._newest else ()
        spared = [newest.get(max((at for at in newest if at <= end), default=0)) for end in ends]
        victim = min(self.checkpoints.values(), key=lambda held: (held is self.wanted, held in spared, _worth(held)))
        self._clock = max(self._clock, _worth(victim))
        for entry in list(victim.holders):
            self._release(entry, victim)
        self.evictions += 1
        return True


def _worth(checkpoint: Checkpoint) -> float:
    return checkpoint.used_at + sum(_cost_of_losing(checkpoint, entry) * entry.weight for entry in checkpoint.holders)


def _cost_of_losing(checkpoint: Checkpoint, entry: Entry) -> float:
    position, prompts_last = checkpoint.position, entry.checkpoint_before(entry.prompt_length)
    if position == prompts_last:
        # It stands for the whole conversation: the ones before it will go first, unless other entries need them.
        kept = (other.position for other in entry.checkpoints.values() if len(other.holders) > 1)
        return position - max((other for other in kept if other < position), default=0)
    tokens = position - entry.checkpoint_before(position - 1)
    return tokens * CHANCE_OF_AN_EDIT if position < prompts_last and len(checkpoint.holders) == 1 else tokens
