"""An indexer that has only the events predicts the scheduler's hits, whatever has happened to its cache."""

import hashlib
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack, structs

from dist_engine.kv_events.source import EventSource
from dist_engine.protocol import NOT_FINITE, NewRequest, Prompt, Sampling
from dist_engine.scheduler.scheduler import Scheduler
from dist_engine.step import StepResult
from tests.support.indexer import Indexer
from tests.support.stand_in_worker import BUDGET, SIZE, Worker, layout_of

# Each has the groups' windows and block sizes, and what an indexer must be told.
MODELS = {
    "full": ((None,), (1,), {}),
    "two full groups": ((None, None), (3, 1), {}),
    "only a window": ((6,), (1,), {"window": 6}),
    "a window before full attention": ((6, None), (2, 1), {"num_groups": 2}),
    "states": ((None,), (1, 2), {"num_groups": 2}),
}
LONGEST = 44
# Few distinct blocks, so that prompts share prefixes and branch anywhere.
PROMPTS = st.lists(st.sampled_from([[0] * SIZE, [0] * SIZE, [1] * SIZE]), min_size=1, max_size=8).map(
    lambda blocks: [token for block in blocks for token in block] + [2]
)
ACTIONS = st.one_of(
    st.tuples(st.just("add"), PROMPTS, st.integers(1, 10)),
    st.tuples(st.just("add"), PROMPTS, st.integers(1, 10)),
    st.tuples(st.just("steps"), st.integers(1, 6)),
    st.tuples(st.sampled_from(["abort", "overflow", "reset"])),
)


class Replica:
    def __init__(self, model, spare_slabs=100, **scheduler):
        windows, block_sizes, told = MODELS[model]
        layout = layout_of(windows, block_sizes)
        slabs = layout.slabs_for(LONGEST, BUDGET) + spare_slabs
        self.scheduler = Scheduler(layout, slabs, max_running=4, token_budget=BUDGET, **scheduler)
        self.source = EventSource(layout, self.scheduler.cache_groups)
        self.worker = Worker(layout, slabs)
        self.indexer = Indexer(**told)
        self.ids, self.last_id, self.events = count(), 0, []

    def add(self, tokens, max_tokens=1, **prompt):
        self.last_id = next(self.ids)
        sampling = Sampling(max_tokens=max_tokens)
        self.scheduler.add(NewRequest(self.last_id, structs.replace(Prompt.of(tokens), **prompt), sampling))

    def step(self, overflows=False):
        step, outputs = self.scheduler.schedule(), []
        if step.rows:
            result = self.worker.run(step)
            outputs = self.scheduler.finish(StepResult([[NOT_FINITE]] * len(result.tokens)) if overflows else result)
        self.read_events()
        return outputs

    def read_events(self):
        events = msgpack.decode(self.source.take() or b"\x90")
        self.events += events
        self.indexer.apply(events)
        assert self.indexer.num_dropped == 0

    def steps(self, number):
        for _ in range(number):
            self.step()

    def abort(self):
        self.scheduler.abort([self.last_id])

    def overflow(self):
        self.step(overflows=True)

    def reset(self):
        self.scheduler.reset_prefix_cache()
        self.source.on_reset()

    def drain(self):
        outputs = self.step()
        while self.scheduler.has_requests:
            outputs += self.step()
        return outputs

    def run(self, tokens, max_tokens=1, **prompt):
        """Run a request alone, and return its `cached_tokens`."""
        self.add(tokens, max_tokens, **prompt)
        return self.drain()[0].cached_tokens

    def hit(self, tokens):
        """Return where the scheduler starts a request, and abort it. None if it gets no step."""
        self.add(tokens)
        step = self.scheduler.schedule()
        if step.rows:
            self.scheduler.finish(self.worker.run(step))
        self.abort()
        self.read_events()
        return step.starts[0] if step.rows else None


@pytest.mark.parametrize("model", MODELS)
@settings(max_examples=100)
@given(st.integers(0, 12), st.lists(ACTIONS, min_size=8, max_size=30), st.lists(PROMPTS, max_size=3))
def test_the_indexer_predicts_every_hit(model, spare_slabs, actions, others):
    replica = Replica(model, spare_slabs)
    for name, *arguments in actions:
        getattr(replica, name)(*arguments)
    replica.drain()
    earlier = [action[1] for action in actions if action[0] == "add"]
    for prompt in [*reversed(earlier), *others]:
        predicted = replica.indexer.cached_tokens(prompt)
        assert replica.hit(prompt) in (predicted, None)


def test_the_events_of_one_prompt():
    replica = Replica("full")
    replica.run([1, 2, 3, 4, 5, 6, 7, 8, 9])
    cleared, stored = replica.events
    assert cleared == {"type": "AllBlocksCleared"}
    assert len(stored.pop("block_hashes")) == 2
    assert stored == {
        "type": "BlockStored",
        "parent_block_hash": None,
        "token_ids": [1, 2, 3, 4, 5, 6, 7, 8],
        "block_size": 4,
        "lora_id": None,
        "medium": "GPU",
        "lora_name": None,
    }


def test_a_turn_announces_only_its_new_tokens():
    replica = Replica("full")
    history = list(range(32))
    replica.run([*history, 0])
    replica.run([*history, 7, 7, 7, 7, 7])
    assert replica.indexer.num_tokens_read == 36


def test_a_request_that_runs_through_a_reset_leaves_no_orphan():
    replica = Replica("full")
    prompt = list(range(33))
    replica.add(prompt)
    replica.steps(2)
    replica.reset()
    replica.drain()
    assert replica.indexer.cached_tokens(prompt) == 0
    replica.run(prompt[:17])  # which brings back the four blocks that the later ones follow
    assert replica.indexer.cached_tokens(prompt) == 32 == replica.run(prompt)


def test_a_cache_salt_names_the_first_block():
    replica = Replica("full")
    prompt = list(range(30))
    replica.run(prompt, salt=b"digest", cache_salt="tenant")
    assert replica.events[1]["extra_keys"] == [["tenant"], None]
    assert replica.indexer.cached_tokens(prompt) == 0
    assert replica.indexer.cached_tokens(prompt, "tenant") == 28


def test_hashes_cannot_confirm_a_guess_at_an_api_key():
    def first_hash(salt):
        replica = Replica("full")
        replica.run([1, 2, 3, 4, 5], salt=salt)
        return replica.events[1]["block_hashes"][0]

    digest = hashlib.sha256(b"secret").digest()
    assert first_hash(digest) != first_hash(digest)
    assert first_hash(b"") == first_hash(b"")  # Dynamo expects replicas to agree


def test_the_two_sets_of_long_rope_factors_have_their_own_hashes():
    replica = Replica("full", long_rope_after=12)
    replica.run(list(range(9)))
    replica.run(list(range(17)))
    assert len(replica.indexer.held["GPU", 0]) == 2 + 4
