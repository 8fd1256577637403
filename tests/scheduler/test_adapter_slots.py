"""Requests whose adapters outnumber the slots."""

import random

from dist_engine.protocol import Sampling
from dist_engine.scheduler.policy import MAX_OVERTAKES
from dist_engine.step import NO_SLOT
from tests.scheduler.test_policy import Replica, new_request
from tests.support.stand_in_worker import alone


class ReplicaWithSlots(Replica):
    """Checks that every request is computed with its own adapter in its slot."""

    def __init__(self, **settings):
        super().__init__(**settings)
        self.adapters = []  # by request
        self.filled = []
        self._in_slot = {NO_SLOT: ""}
        self._slot_of_row = {}
        self._run = self.worker.run
        self.worker.run = self._check_and_run

    def add_with(self, adapter, length=3, max_tokens=1, priority=0):
        prompt = self.text(length)
        request = new_request(len(self.wanted), prompt, priority, Sampling(max_tokens=max_tokens))
        request.prompt.adapter = adapter
        self.adapters.append(adapter)
        self.wanted.append(alone(prompt, max_tokens, stop=None))
        self.scheduler.add(request)
        return request.request_id

    def _check_and_run(self, step):
        self.filled += [fill.digest for fill in step.adapters]
        self._in_slot |= {fill.slot: fill.digest for fill in step.adapters}
        self._slot_of_row |= {admission.row: admission.adapter_slot for admission in step.admitted}
        for row in step.rows:
            assert self._in_slot[self._slot_of_row[row]] == self.adapters[self._id_in_row[row]]
        return self._run(step)


def test_the_least_recently_used_adapter_gives_up_its_slot():
    replica = ReplicaWithSlots(max_loras=2)
    for adapter in "abacab":
        replica.add_with(adapter)
        replica.run()
    assert replica.filled == list("abcb")


def test_a_request_that_waits_for_a_slot_holds_up_no_other():
    replica = ReplicaWithSlots(max_loras=1)
    for adapter, max_tokens in (("a", 9), ("b", 1), ("", 1), ("a", 1)):
        replica.add_with(adapter, max_tokens=max_tokens)
    replica.run()
    assert replica.finished == [2, 3, 0, 1]


def test_a_busy_adapter_cannot_keep_its_slot_for_ever():
    replica = ReplicaWithSlots(max_loras=1)
    replica.add_with("a", max_tokens=3)
    waiting = replica.add_with("b")
    for _ in range(MAX_OVERTAKES + 10):
        replica.add_with("a", max_tokens=3)
        replica.step()
    assert waiting in replica.finished


def test_an_urgent_request_preempts_only_the_users_of_one_slot():
    replica = ReplicaWithSlots(max_loras=2)
    for adapter, priority in (("a", 0), ("a", 5), ("b", 5), ("b", 5), ("", 5)):
        replica.add_with(adapter, max_tokens=20, priority=priority)
    replica.step()
    urgent = replica.add_with("c", priority=1)
    replica.step()
    assert replica.finished == [urgent] and replica.preemptions == 2
    replica.run()


def test_every_request_ends_with_its_own_adapter_under_preemption():
    rng = random.Random(0)
    replica = ReplicaWithSlots(max_loras=3, slabs=24)
    for _ in range(200):
        replica.add_with(rng.choice(["", *"abcdef"]), rng.randint(1, 30), rng.randint(1, 20), rng.randrange(3))
        replica.step()
    replica.run()
    assert len(replica.finished) == 200 and replica.preemptions > 0
