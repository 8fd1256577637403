"""Against a stand-in worker whose every token depends on all that its blocks hold, so a wrong block shows."""

from hypothesis import given, settings
from hypothesis import strategies as st

from dist_engine.parallel.layout import TokenLayout
from dist_engine.protocol import NewRequest, Sampling, StepResult
from dist_engine.scheduler.scheduler import Scheduler

SIZE, BUDGET = 4, 9


def following(tokens):
    return hash(tuple(tokens)) % 5


class Worker:
    def __init__(self):
        self.tokens, self.tables, self.cache = {}, {}, {}

    def run(self, plan):
        self.tokens |= {new.row: list(new.tokens) for new in plan.admitted}
        self.tables |= {(row, place): block for row, place, block in plan.new_blocks}
        spans = list(zip(plan.rows, plan.starts, plan.counts, strict=True))
        for row, start, count in spans:
            self.cache |= {self.slot(row, n): self.tokens[row][n] for n in range(start, start + count)}
        for row, start, count in (spans[index] for index in plan.sampled):
            self.tokens[row].append(following([self.cache[self.slot(row, n)] for n in range(start + count)]))
        return StepResult([self.tokens[plan.rows[index]][-1] for index in plan.sampled])

    def slot(self, row, position):
        return self.tables[row, position // SIZE], position % SIZE


def alone(prompt, most):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + most and tokens[len(prompt) :][-1:] != [4]:
        tokens.append(following(tokens))
    return tokens[len(prompt) :]


REQUESTS = st.tuples(st.integers(0, 12), st.lists(st.integers(0, 1), min_size=1, max_size=6), st.integers(1, 12))


@settings(max_examples=300)
@given(
    st.lists(REQUESTS, min_size=1, max_size=12),
    st.integers(8, 14),
    st.dictionaries(st.integers(0, 30), st.integers(0, 11)),
)
def test_overlap_sharing_preemption_and_aborts_change_no_other_output(requests, blocks, aborts):
    scheduler, worker = Scheduler(TokenLayout(SIZE), blocks, max_running=5, token_budget=BUDGET), Worker()
    prompts = [[1] * shared + tail for shared, tail, _ in requests]
    outputs, in_flight = [[] for _ in requests], None
    for step in range(1000):
        if step < len(requests):
            scheduler.add(
                NewRequest(step, prompts[step], Sampling(max_tokens=requests[step][2], stop_ids=frozenset([4])))
            )
        scheduler.abort([aborts[step]] if step in aborts else [])
        plan = scheduler.schedule()
        assert sum(plan.counts) <= BUDGET and all(plan.counts)
        launched = worker.run(plan) if plan.rows else None
        for output in scheduler.finish(in_flight) if in_flight else ():
            outputs[output.request_id] += output.tokens
        in_flight = launched
        if step >= len(requests) and not (scheduler.has_requests or in_flight):
            break
    for index, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
        wanted = alone(prompt, requests[index][2])
        assert output == (wanted[: len(output)] if index in aborts.values() else wanted)
    assert not scheduler.has_requests and scheduler.load.kv_cache_usage == 0


def test_a_step_with_enough_tokens_admits_no_more_but_a_long_prompt_gets_the_whole_budget():
    scheduler = Scheduler(TokenLayout(SIZE), 100, max_running=9, token_budget=50, enough_tokens=20)
    for request_id, length in enumerate([8, 8, 8, 60, 8]):
        scheduler.add(NewRequest(request_id, [request_id] * length, Sampling(max_tokens=9)))
    assert [scheduler.schedule().counts for _ in range(3)] == [[8, 8, 8], [1, 1, 1, 47], [1, 1, 1, 13, 8]]
