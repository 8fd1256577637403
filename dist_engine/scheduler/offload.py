"""The scheduler's use of the store, as the step loop sees it."""

from collections import Counter
from collections.abc import Callable

from dist_engine.cache.kv_cache import KVCacheManager
from dist_engine.config.store import Tier
from dist_engine.protocol import Output, StoreLoad
from dist_engine.scheduler.loads import Loader
from dist_engine.scheduler.queues import RequestQueues
from dist_engine.scheduler.request import Status
from dist_engine.scheduler.saves import Saver
from dist_engine.step import StoreCopy
from dist_engine.store.client import StoreClient
from dist_engine.store.messages import Clear, Flush


class Offload:
    def __init__(self, store: StoreClient, queues: RequestQueues, cache: KVCacheManager) -> None:
        self.store = store
        self._queues = queues
        self.loader = Loader(store, queues, cache, max_pinned_tokens=cache.max_tokens)
        self.saver = Saver(store, cache, len(store.entry_bytes))
        self._saved_outputs: list[Output] = []

    def poll(self, timeout: float) -> None:
        """Take the stores' answers and the ranks' reports, waiting up to `timeout` seconds for the first."""
        self.store.poll(timeout)
        self.loader.expire_loads()

    def begin_step(self) -> list[StoreCopy]:
        """Look up the waiting requests, and return the saves that the step is to start."""
        self.saver.flush()
        self.loader.look_up_waiting()
        return self.saver.take_copies()

    def before_abort(self, request_id: int) -> None:
        waiting = self._queues.waiting.by_id.get(request_id)
        running = self._queues.running.by_id.get(request_id)
        if waiting:
            self.loader.forget([waiting])
        elif running and running.status is not Status.LOADING:
            self.saver.offer(running, has_finished=True)  # a stop string ends a reply this way

    def hand_over(self, last_output: Output) -> None:
        """Keep a request's last output until another server can find its cache. `take_outputs` then returns it."""
        last_output.stores = self.store.peer_addresses
        self.saver.when_saved(lambda: self._saved_outputs.append(last_output))

    def take_outputs(self) -> list[Output]:
        outputs = self._saved_outputs
        self._saved_outputs = []
        return outputs

    def clear(self, on_done: Callable[[], None]) -> None:
        """Empty every tier of this replica's hosts."""
        self.loader.forget(self._queues.waiting)
        self.store.ask(Clear(self.store.next_number()), lambda _: on_done())

    def flush(self, on_done: Callable[[], None]) -> None:
        """Call back once the disks have all that is committed, or once that has taken too long."""
        self.saver.when_saved(lambda: self.store.ask(Flush(self.store.next_number()), lambda _: on_done()))

    @property
    def load(self) -> StoreLoad:
        copy_failures: Counter[Tier] = Counter({"cpu": self.loader.num_failures + self.saver.num_failures})
        return StoreLoad(
            is_awaited=self.loader.is_waiting,
            num_holds=self.store.num_holds,
            usage=self.store.usage,
            hit_tokens=dict(self.loader.hit_tokens),
            failures=dict(self.store.read_failures + copy_failures),
            saved_bytes=self._bytes_of(self.saver.saved_entries),
            loaded_bytes=self._bytes_of(self.loader.loaded_entries),
        )

    def _bytes_of(self, counts: Counter[int]) -> int:
        return sum(count * self.store.entry_bytes[group] for group, count in counts.items())
