"""A worker for the scheduler's tests, with one memory for all cache groups, in which any wrong block shows."""

from hypothesis import strategies as st

from dist_engine.cache.layout import CacheLayout, fit_slab
from dist_engine.cache.retention import Full, State, Window
from dist_engine.parallel.layout import TokenLayout
from dist_engine.protocol import Prompt
from dist_engine.step import MoveState, RollBackState, SetBlocks, StepResult, ZeroBlocks, ZeroSlabs

SIZE, BUDGET, LONGEST, STOP = 4, 9, 30, 4


def layout_of(windows, block_sizes, size=SIZE):
    """A group for each window, where None is full attention. Any further block size is that of recurrent states."""
    retentions = [Window(window) if window else Full() for window in windows]
    retentions += [State()] * (len(block_sizes) - len(windows))
    return CacheLayout(TokenLayout(size), tuple(retentions), fit_slab(block_sizes))


def following(tokens):
    return hash(tuple(tokens)) % 5


def operations(step, kind):
    return [operation for operation in step.operations if isinstance(operation, kind)]


class Worker:
    """A cache entry is the tokens that led to it. A slab that is not zeroed remembers which group wrote to it."""

    def __init__(self, layout, slabs):
        self.layout, self.slabs, self.tokens, self.tables, self.cache, self.writers = layout, slabs, {}, {}, {}, {}
        self.states = {}
        self.windows = [getattr(retention, "size", None) for retention in layout.retentions if retention != State()]

    def run(self, step):
        self.update(step)
        spans = list(zip(step.rows, step.starts, step.counts, strict=True))
        for group, window in enumerate(self.windows):
            for row, start, count in spans:
                self.write(group, row, start, start + count)
            for row, start, count in spans:
                self.read(group, row, max(start - (window or start + 1) + 1, 0), start + count)
        if State() in self.layout.retentions:
            self.advance_states(step, spans)
        tokens = [self.sample(each.row, each.start, each.num_tokens, each.drafts or []) for each in step.sampled]
        return StepResult(tokens, drafts=[self.draft(request.row, step.draft_length) for request in step.drafting])

    def update(self, step):
        for new in step.admitted:
            self.tokens[new.row], self.tables[new.row] = Prompt(new.tokens).token_ids().tolist(), {}
        for request in step.verifying:
            self.tokens[request.row][request.start + 1 :] = request.drafts
        for rollback in operations(step, RollBackState):
            del self.cache[rollback.group, rollback.block][-rollback.num_rejected :]
        for run in operations(step, SetBlocks):
            for place, block in enumerate(memoryview(run.blocks).cast("i"), start=run.first):
                self.tables[run.row][run.group, place] = block
        for zeroing in operations(step, ZeroSlabs):
            for slab in zeroing.slabs:
                self.writers.pop(slab, None)
                self.cache = {key: value for key, value in self.cache.items() if self.slab_of(*key) != slab}
        for zeroing in operations(step, ZeroBlocks):
            for block in zeroing.blocks:
                self.cache.pop((zeroing.group, block), None)

    def slab_of(self, group, block):
        return block // self.layout.blocks_per_slab[group]

    def write(self, group, row, start, stop):
        for position in range(start, stop):
            block = self.tables[row][group, position // SIZE]
            assert 0 < self.slab_of(group, block) <= self.slabs
            assert self.writers.setdefault(self.slab_of(group, block), group) == group, "not zeroed for this group"
            self.cache.setdefault((group, block), {})[position % SIZE] = row, self.tokens[row][: position + 1]

    def read(self, group, row, start, stop):
        for position in range(start, stop):
            block = self.tables[row][group, position // SIZE]
            assert block, "read after its release"
            assert self.cache[group, block][position % SIZE][1] == self.tokens[row][: position + 1]
        tail = [writer for offset, (writer, _) in self.cache[group, block].items() if offset > (stop - 1) % SIZE]
        assert set(tail) <= {row}, "another request's keys lie in the last block's tail"

    def advance_states(self, step, spans):
        group = len(self.windows)
        moves = {move.row: [move.source, move.target] for move in operations(step, MoveState)}
        blocks = [moves.get(row) or [self.states[row]] * 2 for row, _, _ in spans]
        for (row, start, count), (source, target) in zip(spans, blocks, strict=True):
            assert sum(target in pair for pair in blocks) == 1, "requests run side by side, so this is a race"
            assert (self.cache[group, source] if source else []) == self.tokens[row][:start]
            assert 0 < self.slab_of(group, target) <= self.slabs
            assert self.writers.setdefault(self.slab_of(group, target), group) == group, "not zeroed for this group"
            self.cache[group, target], self.states[row] = self.tokens[row][: start + count], target

    def draft(self, row, length):
        """Right about two times in three. Like a drafter, it writes to the positions of its drafts."""
        tokens = list(self.tokens[row])
        for _ in range(length):
            for group in range(len(self.windows)):
                block = self.tables[row][group, (len(tokens) - 1) // SIZE]
                assert block and self.writers.setdefault(self.slab_of(group, block), group) == group
            tokens.append(following(tokens) if hash((*tokens, 0)) % 3 else 9)
        return tokens[-length:]

    def sample(self, row, start, count, drafts):
        known = self.tokens[row] = self.tokens[row][: start + count - len(drafts)]
        for accepted, draft in enumerate([*drafts, None]):
            known.append(following(known))
            if known[-1] != draft:
                return known[-accepted - 1 :]


def alone(prompt, most, stop=STOP):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + most and tokens[len(prompt) :][-1:] != [stop]:
        tokens.append(following(tokens))
    return tokens[len(prompt) :]


REQUESTS = st.tuples(st.integers(0, 12), st.lists(st.integers(0, 1), min_size=1, max_size=6), st.integers(1, 12))


def run_to_the_end(scheduler, worker):
    """Every output, and the most of the cache that was in use."""
    outputs, usage = [], 0
    while scheduler.has_requests:
        step = scheduler.schedule()
        usage = max(usage, scheduler.load.kv_cache_usage)
        outputs += scheduler.finish(worker.run(step)) if step.rows else []
    return outputs, usage
