"""The coordinator's side of running requests. It sees only token ids, so its clients can be other processes."""

import random
import threading
from collections import Counter
from collections.abc import Callable
from functools import partial

from msgspec import Struct, structs

from dist_engine.coordinator.coordinator import Coordinator
from dist_engine.coordinator.requests import Siblings, TrackedRequest
from dist_engine.engine.adapters import AdapterRegistry
from dist_engine.engine.tickets import Rejection
from dist_engine.protocol import Adapter, NewRequest, Prompt, Sampling


class Submission(Struct):
    """One prompt and its choices. To the coordinator, each choice is a request."""

    ids: list[int]  # of the choices. Of two requests, the older has the lower id.
    prompt: Prompt
    sampling: Sampling
    seed: int | None  # the first choice's, if the caller gave one
    rejection: Rejection | None  # of its `kv_transfer_params`
    adapter: Adapter | None = None  # by default, that which the prompt names


class Start(Struct, tag=True):
    """Start choices. If a prompt needs log-probabilities, its first choice computes them, and the others wait."""

    submissions: list[Submission]
    replica: int | None


class StartWaiting(Struct, tag=True):
    ids: list[int]


class End(Struct, tag=True):
    """End choices early. `reason` is what the metrics count them under."""

    ids: list[int]
    reason: str


ToStarter = Start | StartWaiting | End


class RequestStarter:
    """Gives each choice its seed, and hands it to the coordinator. Thread-safe.

    An engine has one, so its seeds do not depend on which process has prepared a request.
    """

    def __init__(self, coordinator: Coordinator, seed: int | None, adapters: AdapterRegistry | None = None) -> None:
        self.transfer_rejections: Counter[Rejection] = Counter()  # of prompts
        self._coordinator = coordinator
        self._adapters = adapters
        self._seeds = random.Random(seed)
        self._waiting: dict[int, TrackedRequest] = {}  # by id
        # Held so that an end reaches the coordinator after the requests that it names. The garbage collector can end
        # a stream in the middle of any call, so it is re-entrant.
        self._lock = threading.RLock()

    def handle(self, message: ToStarter, on_accepted: Callable[[int], None]) -> None:
        """`on_accepted` gets the first id of a `Start`, on the coordinator's thread, once a replica has queued it."""
        with self._lock:
            match message:
                case Start():
                    self._start(message, on_accepted)
                case StartWaiting(ids):
                    self._coordinator.submit(self._take_waiting(ids))
                case End(ids, reason):
                    self._take_waiting(ids)
                    self._coordinator.end(ids, reason)

    def _start(self, start: Start, on_accepted: Callable[[int], None]) -> None:
        starting = []
        for submission in start.submissions:
            first, *others = self._new_choices(submission, start.replica)
            starting.append(first)
            if submission.sampling.prompt_logprobs is None:
                starting += others
            else:
                self._waiting |= {tracked.request.request_id: tracked for tracked in others}
            if submission.rejection:
                self.transfer_rejections[submission.rejection] += 1
        if starting:
            starting[0].on_accepted = partial(on_accepted, starting[0].request.request_id)
            self._coordinator.submit(starting)

    def _new_choices(self, submission: Submission, replica: int | None) -> list[TrackedRequest]:
        siblings = Siblings(len(submission.ids))
        prompt = submission.prompt
        adapter = submission.adapter
        if self._adapters and not adapter:
            adapter = self._adapters.find(prompt.adapter_name)
        if adapter:
            prompt = structs.replace(prompt, adapter=adapter.digest)
        choices = []
        for index, request_id in enumerate(submission.ids):
            seed = self._seeds.getrandbits(64) if submission.seed is None else (submission.seed + index) % 2**64
            prompt_logprobs = submission.sampling.prompt_logprobs if index == 0 else None
            sampling = structs.replace(submission.sampling, seed=seed, prompt_logprobs=prompt_logprobs)
            choices.append(TrackedRequest(NewRequest(request_id, prompt, sampling), replica, siblings, adapter))
        return choices

    def _take_waiting(self, ids: list[int]) -> list[TrackedRequest]:
        return [self._waiting.pop(request_id) for request_id in ids if request_id in self._waiting]
