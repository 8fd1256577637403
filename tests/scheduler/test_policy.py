"""Priorities, short prompts beside long ones, and the order of admission, against the stand-in worker."""

import os
import random
from collections import defaultdict, deque
from itertools import count

import pytest

from dist_engine.protocol import NewRequest, Prompt, Sampling
from dist_engine.scheduler.policy import MAX_OVERTAKES, ChunkLimit
from dist_engine.scheduler.scheduler import Scheduler
from tests.scheduler.test_speculation import speculator
from tests.support.stand_in_worker import SIZE, Worker, alone, layout_of

FULL = layout_of([None], [1])
WINDOW = layout_of([6], [1])
HYBRID = layout_of([None], [1, 1])
LAYOUTS = [FULL, WINDOW, HYBRID, layout_of([None, 5], [1, 5]), layout_of([None, 6], [2, 1, 5])]


class Replica:
    """A scheduler and a worker that finish each step before the next. Requests are numbered as they are added."""

    def __init__(self, layout=FULL, slabs=500, rows=8, budget=16, **settings):
        self.scheduler = Scheduler(layout, slabs, rows, budget, **settings)
        self.worker = Worker(layout, slabs)
        self.wanted = []
        self.tokens = defaultdict(list)
        self.cached_tokens = {}
        self.admitted = []
        self.finished = []
        self._new_tokens = count(10)
        self._id_in_row = {}

    def text(self, length):
        """Tokens that no other text has."""
        return [next(self._new_tokens) for _ in range(length)]

    def add(self, prompt, max_tokens=1, priority=0):
        prompt = self.text(prompt) if isinstance(prompt, int) else prompt
        request_id = len(self.wanted)
        self.wanted.append(alone(prompt, max_tokens, stop=None))
        self.scheduler.add(new_request(request_id, prompt, priority, Sampling(max_tokens=max_tokens)))
        return request_id

    def step(self):
        """Return how many tokens each request computes."""
        step = self.scheduler.schedule()
        self.admitted += self.scheduler.admitted_ids
        self._id_in_row.update(zip((new.row for new in step.admitted), self.scheduler.admitted_ids, strict=True))
        result = self.worker.run(step)
        for output in self.scheduler.finish(result) if step.requests else ():
            self.cached_tokens.setdefault(output.request_id, output.cached_tokens)
            self.tokens[output.request_id] += output.tokens
            if output.finish_reason:
                assert self.tokens[output.request_id] == self.wanted[output.request_id]
                self.finished.append(output.request_id)
        return {self._id_in_row[request.row]: request.num_tokens for request in step.requests}

    def run(self):
        steps = []
        while self.scheduler.has_requests:
            steps.append(self.step())
            assert len(steps) < 2000
        return steps

    @property
    def preemptions(self):
        return self.scheduler.load.preemptions


def new_request(request_id, tokens, priority, sampling):
    prompt = Prompt.of(tokens)
    prompt.priority = priority
    return NewRequest(request_id, prompt, sampling)


def test_requests_run_by_priority_and_then_by_arrival():
    replica = Replica(rows=1)
    for priority in (2, -(2**63), 2**63 - 1, 0, 2, 0):
        replica.add(3, priority=priority)
    replica.run()
    assert replica.finished == [1, 3, 5, 0, 4, 2]


def test_an_urgent_request_takes_the_row_of_the_least_urgent_and_newest():
    replica = Replica(rows=3)
    oldest, victim, newest = (replica.add(3, max_tokens=20, priority=priority) for priority in (5, 5, 1))
    replica.step()
    urgent = replica.add(3, max_tokens=2)
    assert replica.step() == {urgent: 3, newest: 1, oldest: 1}
    replica.run()
    assert replica.preemptions == 1 and replica.finished[-1] == victim


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_urgent_request_takes_the_blocks_of_a_less_urgent_one_and_an_equal_one_waits(layout):
    for priority, first_to_finish in ((-1, 1), (0, 0)):
        replica = Replica(layout, slabs=layout.slabs_for(40, 40), budget=40)
        replica.add(30, max_tokens=10)
        replica.step()
        replica.add(39, priority=priority)
        replica.run()
        assert replica.finished[0] == first_to_finish
        assert replica.preemptions == first_to_finish


def test_nobody_is_preempted_for_a_request_that_would_still_not_fit_and_nobody_less_urgent_passes_it():
    replica = Replica(slabs=14, budget=64)
    replica.add(33, max_tokens=3)
    replica.add(5, max_tokens=3, priority=1)
    replica.step()
    urgent = replica.add(40)
    late = replica.add(1, priority=1)
    replica.run()
    assert replica.preemptions == 0 and replica.admitted[2:] == [urgent, late]


def test_an_urgent_prompt_gets_the_step_before_a_less_urgent_one_that_has_begun():
    replica = Replica()
    background = replica.add(60, priority=1)
    replica.step()
    urgent = replica.add(20)
    assert replica.run()[:2] == [{urgent: 16}, {urgent: 4, background: 12}]


def test_an_urgent_request_does_not_wait_for_the_snapshot_of_a_less_urgent_one():
    replica = Replica(HYBRID)
    prompt = replica.text(100)
    replica.add(prompt, priority=1)
    replica.step()
    urgent = replica.add(prompt)
    assert list(replica.step()) == [urgent]


def test_a_preempted_prompt_does_not_report_its_own_blocks_as_a_cache_hit():
    replica = Replica(rows=1)
    background = replica.add(60, priority=1)
    replica.step()
    replica.add(3)
    steps = replica.run()
    assert sum(step.get(background, 0) for step in steps) == 60 - 16
    assert replica.cached_tokens[background] == 0


def test_a_short_prompt_joins_the_next_step_and_keeps_decoding_beside_long_ones():
    replica = Replica()
    long = replica.add(100)
    replica.add(100)
    assert replica.step() == {long: 16}
    short = replica.add(5, max_tokens=3)
    assert replica.run()[:4] == [{short: 5, long: 11}, {short: 1, long: 15}, {short: 1, long: 15}, {long: 16}]


def test_a_prompt_of_several_steps_shares_them_with_a_far_longer_one_and_a_short_one_passes_both():
    replica = Replica()
    long = replica.add(200)
    replica.step()
    medium = replica.add(20)
    assert replica.step() == {medium: 8, long: 8}
    short = replica.add(3)
    assert replica.run()[:3] == [{short: 3, medium: 5, long: 8}, {medium: 7, long: 9}, {long: 16}]


@pytest.mark.parametrize("layout", [FULL, WINDOW, HYBRID])
def test_a_short_turn_after_a_long_cached_history_counts_as_short(layout):
    replica = Replica(layout, budget=32)
    history = replica.text(200)
    replica.add(history)
    replica.run()
    replica.add(200)
    replica.step()
    turn = replica.add(history + replica.text(3))
    assert turn in replica.step()


def test_a_turn_counts_as_short_when_only_its_historys_last_window_is_cached():
    replica = Replica(WINDOW, slabs=24, budget=16)
    history = replica.text(200)
    replica.add(history)
    replica.run()
    replica.add(200)
    replica.step()
    turn = replica.add(history + replica.text(3))
    assert replica.step()[turn] == 3


def test_looking_for_cached_prefixes_does_not_hash_a_new_prompt_before_its_turn():
    replica = Replica()
    replica.add(400)
    later = replica.add(400)
    replica.step()
    assert len(replica.scheduler._queues.waiting.by_id[later].keys.known) == 1


def test_a_flood_of_short_prompts_leaves_a_long_one_half_of_each_step():
    replica = Replica(rows=20)
    long = replica.add(96)
    replica.step()
    for _ in range(200):
        replica.add(2)
    assert [step[long] for step in replica.run()[:10]] == [8] * 10


def test_short_prompts_go_on_passing_once_a_long_one_that_waits_is_due():
    replica = Replica(slabs=2000)
    first = replica.add(1200)
    second = replica.add(1200)
    for _ in range(MAX_OVERTAKES + 20):
        replica.add(3)
        replica.step()
    assert second in replica.admitted and first not in replica.finished
    assert len(replica.finished) == MAX_OVERTAKES + 20


@pytest.mark.parametrize(
    ("limit", "wanted"),
    [
        (ChunkLimit(6), [{0: 6, 1: 6}, {0: 4, 1: 6}, *[{1: 6}] * 4]),
        (ChunkLimit(6, adaptive=True), [{0: 8, 1: 8}, {0: 2, 1: 8}, {1: 16}, {1: 4}]),
    ],
)
def test_the_threshold_limits_each_prompts_tokens_in_a_step(limit, wanted):
    replica = Replica(chunk_limit=limit)
    replica.add(10)
    replica.add(36)
    assert replica.run() == wanted


@pytest.mark.parametrize("threshold", [0, 2 * SIZE])
def test_a_long_prompt_that_several_requests_share_is_computed_once(threshold):
    replica = Replica(budget=32, chunk_limit=ChunkLimit(threshold))
    prompt = replica.text(200)
    for _ in range(4):
        replica.add(prompt)
    assert sum(sum(step.values()) for step in replica.run()) == 200 + 3 * SIZE


def conversation_hits(layout, slabs):
    """Six conversations take a second turn together. Returns their order of admission, and who hit its history."""
    replica = Replica(layout, slabs, rows=2, budget=32)
    histories = [replica.text(80) for _ in range(6)]
    for history in histories:
        replica.add(history)
        replica.run()
    turns = [replica.add(history + replica.text(20)) for history in histories]
    replica.run()
    order = [turns.index(request_id) for request_id in replica.admitted[6:]]
    return order, [turns.index(turn) for turn in turns if replica.cached_tokens[turn] >= 64]


@pytest.mark.parametrize("layout", [FULL, HYBRID])
def test_when_the_cache_is_short_the_requests_whose_prefix_is_still_cached_go_first(layout):
    order, hits = conversation_hits(layout, slabs=48)
    assert set(order[:2]) == {4, 5} <= set(hits)


def test_when_the_cache_is_ample_a_cached_prefix_is_no_reason_to_go_first():
    replica = Replica(rows=1)
    history = replica.text(80)
    replica.add(history)
    replica.run()
    replica.add(30)
    replica.add(history + replica.text(30))
    replica.run()
    assert replica.admitted == [0, 1, 2]


@pytest.mark.parametrize("new_tokens", [2, 12], ids=["short prompts", "cached prefixes"])
def test_a_request_that_needs_the_whole_cache_is_overtaken_only_so_often(new_tokens):
    replica = Replica(slabs=30, rows=3)
    history = replica.text(40)
    replica.add(history)
    replica.run()
    large = replica.add(119)
    for _ in range(600):
        if replica.scheduler.load.waiting < 5:
            replica.add(history + replica.text(new_tokens), max_tokens=3)
        replica.step()
    assert large in replica.finished
    assert replica.admitted.index(large) == 1 + MAX_OVERTAKES


def test_short_requests_that_take_the_room_of_a_long_prompts_window_do_not_starve_it():
    replica = Replica(WINDOW, slabs=WINDOW.slabs_for(200, 16) + 1)
    long = replica.add(200)
    for _ in range(60):
        replica.step()
        replica.add(3, max_tokens=9)
    assert long in replica.finished and replica.admitted.count(long) == 1


@pytest.mark.parametrize("seed", range(20_000 if os.environ.get("FULL_SWEEP") else 400)[::100])
def test_no_order_of_priorities_chunks_drafts_stages_late_masks_and_aborts_changes_an_output(seed):
    for case in range(seed, seed + 100):
        run_random_case(random.Random(case))


def run_random_case(rng):
    """Drive the scheduler as the step loop does. The worker fails on any read of a block that holds other tokens."""
    layout = rng.choice(LAYOUTS)
    budget = rng.choice([3, 9, 16])
    stages = rng.choice([1, 1, 3])
    threshold = rng.choice([0, 0, 1, 5])
    method = rng.choice([None, "mtp", "ngram"])
    slabs = layout.slabs_for(64, budget) + rng.choice([0, 2, 9, 100])
    scheduler = Scheduler(
        layout,
        slabs,
        max_running=rng.randint(1, 5),
        token_budget=budget,
        enough_tokens=rng.choice([None, 6]),
        stages=stages,
        speculator=method and speculator(method, stages, max_len=64, fixed=((1, 2, 3), (3, 3, 0), (4, 5, 2))),
        chunk_limit=ChunkLimit(threshold),
    )
    worker = Worker(layout, slabs)
    prompts = [[]]
    wanted = []
    outputs = defaultdict(list)
    aborted = set()
    queued = deque()
    in_flight = []
    paused = []

    def finish():
        for output in scheduler.finish(in_flight.pop()) if in_flight else ():
            outputs[output.request_id] += output.tokens
        scheduler.resume(paused)
        paused.clear()

    for _ in range(5000):
        while len(wanted) < 12 and rng.random() < 0.3:
            prompt = rng.choice(prompts)[: rng.randint(0, 30)] + rng.choices(range(3), k=rng.choice([1, 3, 8, 22]))
            sampling = Sampling(max_tokens=rng.randint(1, 12), grammar=rng.choice([None, "any"]))
            scheduler.add(new_request(len(wanted), prompt, rng.choice([0, 0, 1, -1]), sampling))
            wanted.append(alone(prompt, sampling.max_tokens, stop=None))
            prompts.append(prompt)
        if wanted and rng.random() < 0.02:
            request_id = rng.randrange(len(wanted))
            aborted.add(request_id)
            scheduler.abort([request_id])
        step = scheduler.schedule()
        assert sum(step.counts) <= budget and all(step.counts)
        assert all(request.num_tokens - request.num_drafts <= (threshold or budget) for request in step.requests)
        # A victim that was in the step would have left its row there.
        assert sorted(step.rows) == sorted({running.row for running in scheduler._queues.running} & set(step.rows))
        if not step.is_empty:
            queued.append(step)
        while queued and not queued[0].requests:
            worker.update(queued.popleft())
        if sum(bool(earlier.requests) for earlier in queued) >= (stages if step.requests else 1):
            launched = queued.popleft()
            result = worker.run(launched)
            finish()
            if rng.random() < 0.1:
                paused += [request.id for request in scheduler.masked_requests()[:2]]
                scheduler.pause(paused)
            in_flight.append(result)
            if launched.verifying or launched.drafting or stages > 1:
                finish()
        elif not step.requests:
            finish()
        if len(wanted) == 12 and not (scheduler.has_requests or queued or in_flight):
            break
    scheduler.schedule()
    for request_id, tokens in enumerate(wanted):
        assert outputs[request_id] == (tokens[: len(outputs[request_id])] if request_id in aborted else tokens)
    assert not scheduler.has_requests and scheduler.load.kv_cache_usage == 0
